#include "memory_plan.h"

#include <math.h>

#include "error.h"

/* Sizes are doubles here, so that no manifest can overflow them. */
typedef struct {
    const Limits *limits;
    double page, window_page, recurrent;
} UnitBytes;

static int32_t ring_pages(const UnitBytes *unit, int32_t context) {
    const Limits *limits = unit->limits;
    if (!unit->window_page) return 0;
    int32_t window = limits->window < context ? limits->window : context;
    int32_t ring = gorgon_pages_for(limits, window + limits->rows) + 1, whole = gorgon_pages_for(limits, context);
    return ring < whole ? ring : whole;
}

static double fixed_bytes(const UnitBytes *unit, int32_t context) {
    return ring_pages(unit, context) * unit->window_page + RECURRENT_UNITS * unit->recurrent;
}

static double session_bytes(const UnitBytes *unit, int32_t context) {
    return gorgon_pages_for(unit->limits, context) * unit->page + fixed_bytes(unit, context);
}

static int32_t longest_context(const UnitBytes *unit, double room) {
    int32_t fits = 1, too_long = unit->limits->context + 1;
    while (too_long - fits > 1) {
        int32_t middle = fits + (too_long - fits) / 2;
        *(session_bytes(unit, middle) <= room ? &fits : &too_long) = middle;
    }
    return fits;
}

/* Float state is logits and hidden states. The integer state is small, and mostly untouched. */
static double workspace_bytes(const Manifest *manifest) {
    uint64_t bytes = gorgon_role_bytes(manifest, ROLE_ARENA);
    for (size_t index = 0; index < manifest->tensor_count; index++) {
        const TensorSpec *spec = &manifest->tensors[index];
        if (spec->role == ROLE_STATE && spec->dtype == gorgon_find_dtype("float32")) bytes += spec->bytes;
    }
    return (double)bytes;
}

static double megabytes(double bytes) { return ceil(bytes / 1e6); }

gorgon_status gorgon_plan_memory(const Manifest *manifest, int32_t context, uint64_t available, MemoryPlan *plan) {
    const Limits *limits = &manifest->limits;
    if (context > limits->context) {
        return gorgon_fail(GORGON_ERROR_ARGUMENT, "context_size is %d, but the model has %d; ask for no more", context,
                           limits->context);
    }
    UnitBytes unit = {limits, (double)gorgon_role_bytes(manifest, ROLE_PAGES),
                      (double)gorgon_role_bytes(manifest, ROLE_WINDOW_PAGES),
                      (double)gorgon_role_bytes(manifest, ROLE_RECURRENT)};
    double weights = (double)gorgon_role_bytes(manifest, ROLE_WEIGHT), workspace = workspace_bytes(manifest);
    double room = fmin((double)available, 0x1p48) - weights - workspace;
    double needed = session_bytes(&unit, context ? context : 1);
    if (needed > room) {
        return gorgon_fail(GORGON_ERROR_RESOURCES,
                           "the model needs %.0f MB (weights %.0f + workspace %.0f + state %.0f) and %.0f MB are "
                           "available; raise max_memory, shorten the context or use q4",
                           megabytes(weights) + megabytes(workspace) + megabytes(needed), megabytes(weights),
                           megabytes(workspace), megabytes(needed), floor((double)available / 1e6));
    }
    if (!context) context = longest_context(&unit, room);
    double fixed = fixed_bytes(&unit, context), shortest = fixed + gorgon_pages_for(limits, 1) * unit.page;
    int32_t sessions = (int32_t)fmin(limits->sequences, room / fmax(shortest, 1));
    double pages = fmin((double)sessions * gorgon_pages_for(limits, context), fmin(room / fmax(unit.page, 1), 0x1p30));
    *plan = (MemoryPlan){
        .context = context,
        .sessions = sessions,
        .ring = ring_pages(&unit, context),
        .units = {[ROLE_STATE] = 1, [ROLE_ARENA] = 1, [ROLE_PAGES] = unit.page ? (uint64_t)pages : 0},
        .room = (uint64_t)room,
        .page_bytes = (uint64_t)unit.page,
        .fixed_bytes = (uint64_t)fixed,
        .recurrent = unit.recurrent > 0,
    };
    plan->units[ROLE_WINDOW_PAGES] = (uint64_t)sessions * (uint64_t)plan->ring;
    plan->units[ROLE_RECURRENT] = (uint64_t)sessions * RECURRENT_UNITS;
    return GORGON_OK;
}
