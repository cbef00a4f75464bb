#include "tensors.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "../platform/platform.h"

/* The binder keeps the name of the first tensor that is not as the manifest's limits imply. */
typedef struct {
    const Tensors *tensors;
    const char *fault;
} Binder;

static size_t reserved_bytes(const Tensors *tensors, const TensorSpec *spec) {
    return (size_t)(tensors->units[spec->role] * spec->bytes) + 1; /* never empty */
}

static const TensorSpec *find_state(const Manifest *manifest, const char *name) {
    for (size_t index = 0; index < manifest->tensor_count; index++) {
        const TensorSpec *spec = &manifest->tensors[index];
        if (spec->role == ROLE_STATE && !strcmp(spec->name, name)) return spec;
    }
    return NULL;
}

static void *bind(Binder *binder, const char *name, const char *dtype, size_t elements) {
    const Manifest *manifest = binder->tensors->manifest;
    const TensorSpec *spec = find_state(manifest, name);
    if (spec && spec->dtype == gorgon_find_dtype(dtype) && spec->bytes == elements * spec->dtype->size) {
        return binder->tensors->table[spec - manifest->tensors];
    }
    if (!binder->fault) binder->fault = name;
    return NULL;
}

#define BIND(name, elements) \
    (state->name = bind(&binder, #name, _Generic(*state->name, float: "float32", int32_t: "int32"), elements))

static const char *bind_state(Tensors *tensors) {
    const Limits *limits = &tensors->manifest->limits;
    const TensorSpec *stops = find_state(tensors->manifest, "stop_ids");
    const TensorSpec *top = find_state(tensors->manifest, "top_tokens");
    size_t slots = (size_t)limits->sequences, biases = (size_t)limits->biases;
    size_t accepted = slots * ((size_t)limits->depth + 1);
    State *state = &tensors->state;
    Binder binder = {tensors, NULL};
    state->tokens_width = (size_t)limits->context + 1;
    state->table_width = (size_t)((limits->context + limits->page - 1) / limits->page) + 1;
    state->stops_width = stops ? (size_t)stops->bytes / sizeof(int32_t) / slots : 0;
    state->top_width = top ? (size_t)top->bytes / sizeof(int32_t) / accepted : 0;
    if (state->top_width < MAX_RIVALS) return "top_tokens";

    BIND(tokens, slots * state->tokens_width), BIND(stop_ids, slots * state->stops_width);
    BIND(page_table, slots * state->table_width), BIND(window_table, slots * state->table_width);
    BIND(state_table, slots), BIND(prompt_length, slots), BIND(length_limit, slots), BIND(stop_count, slots);
    BIND(temperature, slots), BIND(top_k, slots), BIND(top_p, slots), BIND(min_p, slots), BIND(seed, slots * 2);
    BIND(repetition_penalty, slots), BIND(presence_penalty, slots), BIND(frequency_penalty, slots);
    BIND(bias_count, slots), BIND(bias_ids, slots * biases), BIND(bias_values, slots * biases);
    BIND(logprob_count, slots);

    BIND(batch_slot, slots), BIND(batch_start, slots), BIND(batch_chain, slots), BIND(batch_outputs, slots);
    BIND(batch_samples, slots), BIND(batch_budget, slots), BIND(batch_draft_start, slots);
    BIND(accepted_count, slots), BIND(accepted_tokens, accepted), BIND(accepted_logprobs, accepted);
    BIND(top_tokens, accepted * state->top_width), BIND(top_logprobs, accepted * state->top_width);

    BIND(token_limit, 1), BIND(context_size, 1), BIND(use_lookup, 1), BIND(beam_width, 1), BIND(proposals, 1);
    BIND(row_count, 1), BIND(output_count, 1), BIND(beam_floor, 1), BIND(node_floor, 1);
    BIND(row_price, (size_t)limits->rows + 1), BIND(beam_mass, 1), BIND(draft_gain, 1);
    return binder.fault;
}

gorgon_status gorgon_tensors_open(const Manifest *manifest, const char *manifest_path, const void *const *weights,
                                  const uint64_t units[ROLES], Tensors *tensors) {
    tensors->manifest = manifest;
    memcpy(tensors->units, units, sizeof tensors->units);
    tensors->table = calloc(manifest->tensor_count, sizeof *tensors->table);
    if (!tensors->table) return gorgon_out_of_memory();
    for (size_t index = 0; index < manifest->tensor_count; index++) {
        const TensorSpec *spec = &manifest->tensors[index];
        tensors->table[index] = spec->role == ROLE_WEIGHT
                                    ? (void *)weights[index]
                                    : gorgon_reserve(reserved_bytes(tensors, spec), spec->role == ROLE_PAGES);
        if (!tensors->table[index]) {
            return gorgon_fail(GORGON_ERROR_RESOURCES, "cannot reserve memory for %s; lower max_memory", spec->name);
        }
    }
    const char *fault = bind_state(tensors);
    if (fault) return gorgon_manifest_damaged(manifest_path, fault);
    TRY(gorgon_tensors_commit(tensors, ROLE_STATE, 0, 1));
    return gorgon_tensors_commit(tensors, ROLE_ARENA, 0, 1);
}

void gorgon_tensors_close(Tensors *tensors) {
    for (size_t index = 0; tensors->table && index < tensors->manifest->tensor_count; index++) {
        const TensorSpec *spec = &tensors->manifest->tensors[index];
        if (spec->role != ROLE_WEIGHT && tensors->table[index]) {
            gorgon_release(tensors->table[index], reserved_bytes(tensors, spec));
        }
    }
    free(tensors->table);
}

static char *unit_start(const Tensors *tensors, size_t index, size_t unit) {
    return (char *)tensors->table[index] + unit * tensors->manifest->tensors[index].bytes;
}

gorgon_status gorgon_tensors_commit(const Tensors *tensors, Role role, size_t first, size_t count) {
    for (size_t index = 0; index < tensors->manifest->tensor_count; index++) {
        const TensorSpec *spec = &tensors->manifest->tensors[index];
        if (spec->role == role && !gorgon_commit(unit_start(tensors, index, first), count * spec->bytes)) {
            return gorgon_out_of_memory();
        }
    }
    return GORGON_OK;
}

void gorgon_tensors_discard(const Tensors *tensors, Role role, size_t first, size_t count) {
    for (size_t index = 0; index < tensors->manifest->tensor_count; index++) {
        const TensorSpec *spec = &tensors->manifest->tensors[index];
        if (spec->role == role) gorgon_discard(unit_start(tensors, index, first), count * spec->bytes);
    }
}

void gorgon_tensors_copy(const Tensors *tensors, Role role, size_t source, size_t target) {
    for (size_t index = 0; index < tensors->manifest->tensor_count; index++) {
        const TensorSpec *spec = &tensors->manifest->tensors[index];
        if (spec->role == role)
            memcpy(unit_start(tensors, index, target), unit_start(tensors, index, source), spec->bytes);
    }
}
