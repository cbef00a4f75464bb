#include "tensors.h"

#include <stdlib.h>
#include <string.h>

#include "../platform/platform.h"
#include "error.h"

static size_t reserved_bytes(const Tensors *tensors, const TensorSpec *spec) {
    return (size_t)(tensors->blocks[spec->role] * spec->bytes) + 1; /* never empty */
}

static const TensorSpec *find_state(const Manifest *manifest, const char *name) {
    for (size_t index = 0; index < manifest->tensor_count; index++) {
        const TensorSpec *spec = &manifest->tensors[index];
        if (spec->role == ROLE_STATE && !strcmp(spec->name, name)) return spec;
    }
    return NULL;
}

/* A width that the limits leave open is set by the first tensor that has it, and the others must agree. */
static bool has_shape(const TensorSpec *spec, const StateBinding *binding, StateWidths *widths) {
    if (spec->shape->size != binding->rank) return false;
    const StateExtent *extent = binding->shape;
    JSON_EACH(item, spec->shape) {
        size_t found = (size_t)item->number;
        size_t wanted = extent->fixed;
        if (!wanted) {
            size_t *width = (size_t *)((char *)widths + extent->width);
            if (!*width) *width = found;
            wanted = *width;
        }
        if (!found || found != wanted) return false;
        extent++;
    }
    return true;
}

/* Returns the name of the first tensor that is not as the schema describes it, or NULL. */
static const char *bind_state(Tensors *tensors) {
    const Manifest *manifest = tensors->manifest;
    State *state = &tensors->state;
    *state = (State){.widths = gorgon_state_widths(&manifest->limits)};
    for (size_t index = 0; index < STATE_TENSORS; index++) {
        const StateBinding *binding = &gorgon_state_bindings[index];
        if (binding->capability && !gorgon_has_capability(manifest, binding->capability)) continue;
        const TensorSpec *spec = find_state(manifest, binding->name);
        if (!spec || spec->dtype != gorgon_find_dtype(binding->dtype)) return binding->name;
        if (!has_shape(spec, binding, &state->widths)) return binding->name;
        memcpy((char *)state + binding->pointer, &tensors->table[spec - manifest->tensors], sizeof(void *));
    }
    return state->widths.logprobs < MAX_TOP_LOGPROBS ? "top_tokens" : NULL;
}

gorgon_status gorgon_tensors_open(const Manifest *manifest, const char *manifest_path, const void *const *weights,
                                  const uint64_t blocks[ROLES], Tensors *tensors) {
    tensors->manifest = manifest;
    memcpy(tensors->blocks, blocks, sizeof tensors->blocks);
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

static char *block_start(const Tensors *tensors, size_t index, size_t block) {
    return (char *)tensors->table[index] + block * tensors->manifest->tensors[index].bytes;
}

gorgon_status gorgon_tensors_commit(const Tensors *tensors, Role role, size_t first, size_t count) {
    for (size_t index = 0; index < tensors->manifest->tensor_count; index++) {
        const TensorSpec *spec = &tensors->manifest->tensors[index];
        if (spec->role == role && !gorgon_commit(block_start(tensors, index, first), count * spec->bytes)) {
            return gorgon_out_of_memory();
        }
    }
    return GORGON_OK;
}

void gorgon_tensors_discard(const Tensors *tensors, Role role, size_t first, size_t count) {
    for (size_t index = 0; index < tensors->manifest->tensor_count; index++) {
        const TensorSpec *spec = &tensors->manifest->tensors[index];
        if (spec->role == role) gorgon_discard(block_start(tensors, index, first), count * spec->bytes);
    }
}

void gorgon_tensors_copy(const Tensors *tensors, Role role, size_t source, size_t target) {
    for (size_t index = 0; index < tensors->manifest->tensor_count; index++) {
        const TensorSpec *spec = &tensors->manifest->tensors[index];
        if (spec->role == role) {
            memcpy(block_start(tensors, index, target), block_start(tensors, index, source), spec->bytes);
        }
    }
}
