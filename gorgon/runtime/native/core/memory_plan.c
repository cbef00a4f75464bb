#include "memory_plan.h"

#include <math.h>

#include "error.h"

static const double MAX_ROOM = 0x1p48;  /* bytes; no address space is larger */
static const double MAX_PAGES = 0x1p30; /* so that a page's number fits in an int32 */
/* Of a limited address space, this much is left to threads' stacks and heaps and to the app, but a quarter at most. */
static const double ADDRESS_MARGIN = 0x1p30;

/* The size of one block of each pooled role. Sizes are doubles here, so that no manifest can overflow them. */
typedef struct {
    const Limits *limits;
    double page;
    double window_page;
    double recurrent;
} BlockBytes;

/* Returns the pages of a session's ring: enough for the sliding window and a whole step, wherever they start. */
static int32_t ring_pages(const BlockBytes *block, int32_t context) {
    const Limits *limits = block->limits;
    if (!block->window_page) return 0;
    int32_t window = limits->window < context ? limits->window : context;
    int32_t ring = gorgon_pages_for(limits, window + limits->rows) + 1;
    int32_t whole = gorgon_pages_for(limits, context);
    return ring < whole ? ring : whole;
}

static double fixed_bytes(const BlockBytes *block, int32_t context) {
    return ring_pages(block, context) * block->window_page + RECURRENT_BLOCKS * block->recurrent;
}

static double session_bytes(const BlockBytes *block, int32_t context) {
    return gorgon_pages_for(block->limits, context) * block->page + fixed_bytes(block, context);
}

/* Finds by bisection the longest context of which one session fits. */
static int32_t longest_context(const BlockBytes *block, double room) {
    int32_t fits = 1;
    int32_t too_long = block->limits->context + 1;
    while (too_long - fits > 1) {
        int32_t middle = fits + (too_long - fits) / 2;
        if (session_bytes(block, middle) <= room) {
            fits = middle;
        } else {
            too_long = middle;
        }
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

gorgon_status gorgon_plan_memory(const Manifest *manifest, int32_t context, uint64_t available, uint64_t address_space,
                                 MemoryPlan *plan) {
    const Limits *limits = &manifest->limits;
    if (context > limits->context) {
        return gorgon_fail(GORGON_ERROR_ARGUMENT, "context_size is %d, but the model has %d; ask for no more", context,
                           limits->context);
    }
    BlockBytes block = {
        .limits = limits,
        .page = (double)gorgon_role_bytes(manifest, ROLE_PAGES),
        .window_page = (double)gorgon_role_bytes(manifest, ROLE_WINDOW_PAGES),
        .recurrent = (double)gorgon_role_bytes(manifest, ROLE_RECURRENT),
    };
    double weights = (double)gorgon_role_bytes(manifest, ROLE_WEIGHT);
    double workspace = workspace_bytes(manifest);
    double reservable = (double)address_space - fmin(ADDRESS_MARGIN, (double)address_space / 4);
    double budget = fmin((double)available, reservable);
    double room = fmin(budget, MAX_ROOM) - weights - workspace;
    double needed = session_bytes(&block, context ? context : 1);
    if (needed > room) {
        return gorgon_fail(GORGON_ERROR_RESOURCES,
                           "the model needs %.0f MB (weights %.0f + workspace %.0f + state %.0f) and %.0f MB are "
                           "available; raise %s, shorten the context or use q4",
                           megabytes(weights) + megabytes(workspace) + megabytes(needed), megabytes(weights),
                           megabytes(workspace), megabytes(needed), floor(budget / 1e6),
                           reservable < (double)available ? "the limit of `ulimit -v` or -d" : "max_memory");
    }
    if (!context) context = longest_context(&block, room);
    double fixed = fixed_bytes(&block, context);
    /* Beyond one whole session, further pages and further sessions' fixed blocks each reserve at most a quarter of the
     * address space that is left, so that another model can still be opened. */
    double whole_session = session_bytes(&block, context);
    double share = (reservable - weights - workspace - whole_session) / 4;
    room = fmin(room, whole_session + share);
    double least_session_bytes = fixed + gorgon_pages_for(limits, 1) * block.page;
    double affordable_sessions = fmin(room / fmax(least_session_bytes, 1), 1 + share / fmax(fixed, 1));
    int32_t sessions = (int32_t)fmin(limits->sequences, affordable_sessions);
    double useful_pages = (double)sessions * gorgon_pages_for(limits, context);
    double affordable_pages = fmin((room - fixed) / fmax(block.page, 1), MAX_PAGES);
    double pages = fmin(useful_pages, affordable_pages);
    *plan = (MemoryPlan){
        .context = context,
        .sessions = sessions,
        .ring = ring_pages(&block, context),
        .blocks = {[ROLE_STATE] = 1, [ROLE_ARENA] = 1, [ROLE_PAGES] = block.page ? (uint64_t)pages : 0},
        .room = (uint64_t)room,
        .page_bytes = (uint64_t)block.page,
        .fixed_bytes = (uint64_t)fixed,
        .recurrent = block.recurrent > 0,
    };
    plan->blocks[ROLE_WINDOW_PAGES] = (uint64_t)sessions * (uint64_t)plan->ring;
    plan->blocks[ROLE_RECURRENT] = (uint64_t)sessions * RECURRENT_BLOCKS;
    return GORGON_OK;
}
