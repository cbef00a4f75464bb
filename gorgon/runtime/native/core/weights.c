#include "weights.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"

enum { LENGTH_BYTES = 8 };                          /* the file starts with its header's length, little-endian */
enum { MAX_HEADER_BYTES = 100000000 };              /* the format's own limit */
static const int64_t MAX_OFFSET = (int64_t)1 << 52; /* which a double holds exactly */

static gorgon_status damaged(const char *path, const char *reason) {
    return gorgon_fail(GORGON_ERROR_BUNDLE, "%s is not a valid safetensors file: %s; copy it again", path, reason);
}

static gorgon_status cut_short(const char *path, uint64_t size, uint64_t needed) {
    return gorgon_fail(GORGON_ERROR_BUNDLE, "%s is cut short: it has %llu bytes of at least %llu; copy it again", path,
                       (unsigned long long)size, (unsigned long long)needed);
}

static int by_place(const void *first, const void *second) {
    const Weight *a = first;
    const Weight *b = second;
    if (a->data != b->data) return a->data < b->data ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *first, const void *second) {
    return strcmp(((const Weight *)first)->name, ((const Weight *)second)->name);
}

/* `start` is the offset in the file from which the tensors' own offsets count. */
static gorgon_status read_weight(const Json *fields, Mapping file, uint64_t start, const char *path, Weight *weight) {
    const Json *offsets = gorgon_json_get(fields, "data_offsets");
    int64_t begin;
    int64_t end;
    weight->name = fields->key;
    weight->dtype = gorgon_find_dtype(gorgon_json_string(gorgon_json_get(fields, "dtype")));
    weight->shape = gorgon_json_get(fields, "shape");
    bool has_offsets = gorgon_json_is(offsets, JSON_ARRAY) && offsets->size == 2 &&
                       gorgon_json_integer(offsets->first, 0, MAX_OFFSET, &begin) &&
                       gorgon_json_integer(offsets->first->next, begin, MAX_OFFSET, &end);
    bool consistent = has_offsets && gorgon_tensor_bytes(weight->shape, weight->dtype, &weight->bytes) &&
                      (uint64_t)(end - begin) == weight->bytes;
    if (!consistent) return damaged(path, "a tensor's entry is inconsistent");
    if (start + (uint64_t)end > file.size) return cut_short(path, file.size, start + (uint64_t)end);
    weight->data = file.bytes + start + begin;
    return GORGON_OK;
}

static gorgon_status check_layout(Weights *weights, const char *start, const char *end, const char *path) {
    qsort(weights->tensors, weights->count, sizeof(Weight), by_place);
    for (size_t index = 0; index < weights->count; index++) {
        if (weights->tensors[index].data != start) return damaged(path, "its tensors overlap or leave gaps");
        start += weights->tensors[index].bytes;
    }
    return start == end ? GORGON_OK : damaged(path, "bytes follow its last tensor");
}

gorgon_status gorgon_weights_parse(Mapping file, const char *path, Weights *weights) {
    *weights = (Weights){0};
    if (file.size <= LENGTH_BYTES) return cut_short(path, file.size, LENGTH_BYTES + 1);
    uint64_t length = 0;
    for (int index = LENGTH_BYTES - 1; index >= 0; index--) length = (length << 8) | (uint8_t)file.bytes[index];
    if (length > MAX_HEADER_BYTES) return damaged(path, "it has no header");
    uint64_t start = LENGTH_BYTES + length;
    if (start > file.size) return cut_short(path, file.size, start);
    if (!gorgon_json_parse(file.bytes + LENGTH_BYTES, (size_t)length, &weights->header)) {
        return weights->header.out_of_memory ? gorgon_out_of_memory() : damaged(path, "its header is not JSON");
    }
    const Json *root = weights->header.root;
    if (root->kind != JSON_OBJECT) return damaged(path, "its header is not an object");
    weights->tensors = calloc(root->size + 1, sizeof(Weight));
    if (!weights->tensors) return gorgon_out_of_memory();
    JSON_EACH(fields, root) {
        if (!strcmp(fields->key, "__metadata__")) continue;
        TRY(read_weight(fields, file, start, path, &weights->tensors[weights->count++]));
    }
    TRY(check_layout(weights, file.bytes + start, file.bytes + file.size, path));
    qsort(weights->tensors, weights->count, sizeof(Weight), by_name);
    return GORGON_OK;
}

void gorgon_weights_free(Weights *weights) {
    free(weights->tensors);
    gorgon_json_free(&weights->header);
}

const void *gorgon_weights_find(const Weights *weights, const TensorSpec *spec) {
    Weight wanted = {.name = spec->name};
    const Weight *found =
        weights->count ? bsearch(&wanted, weights->tensors, weights->count, sizeof wanted, by_name) : NULL;
    if (!found || found->dtype != spec->dtype || found->shape->size != spec->shape->size) return NULL;
    const Json *needed = spec->shape->first;
    JSON_EACH(extent, found->shape) {
        if (extent->number != needed->number) return NULL;
        needed = needed->next;
    }
    return found->data;
}
