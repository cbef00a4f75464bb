/* A chat format's values: their memory, conversions and equality. */
#include <stdlib.h>
#include <string.h>

#include "template.h"

enum { COMPARED_BYTES_PER_WORK = 16 }; /* memcmp is that much cheaper than the rest of what a budget pays for */

GtValue gt_unsupported(GtRenderer *renderer, const char *feature) {
    gt_fail(renderer->task,
            "the chat format cannot render this chat: it needs %s; change the messages, or send raw text", feature);
    return GT_UNDEFINED;
}

/* Takes over the buffer until gt_release_values, or frees it after a failure. */
static bool keep(GtRenderer *renderer, GtBuffer *buffer) {
    char **slot = gt_grow(renderer->task, &renderer->allocations, sizeof *slot);
    if (slot) *slot = buffer->bytes;
    else free(buffer->bytes);
    return slot != NULL;
}

void gt_release_values(GtRenderer *renderer) {
    char **pointers = (void *)renderer->allocations.bytes;
    for (size_t index = 0; index < renderer->allocations.size / sizeof *pointers; index++) free(pointers[index]);
    free(pointers);
}

GtValue gt_new_items(GtRenderer *renderer, GtKind kind, size_t count) {
    GtBuffer buffer = {0};
    if (count > INT32_MAX / sizeof(GtValue)) gt_out_of_memory(renderer->task);
    GtValue *items = gt_grow(renderer->task, &buffer, count * sizeof *items);
    if (!keep(renderer, &buffer)) return GT_UNDEFINED;
    memset(items, 0, buffer.size);
    return (GtValue){.kind = kind, .size = (uint32_t)count, .items = items};
}

GtValue gt_keep_string(GtRenderer *renderer, GtBuffer *buffer) {
    return keep(renderer, buffer) ? gt_text_value(gt_contents(buffer)) : GT_UNDEFINED;
}

GtValue gt_integer(GtRenderer *renderer, int64_t integer) {
    if (integer < INT32_MIN || integer > INT32_MAX) return gt_unsupported(renderer, "integers beyond 32 bits");
    return (GtValue){.kind = GT_KIND_INTEGER, .integer = integer};
}

int64_t gt_as_integer(GtRenderer *renderer, GtValue value) {
    if (gt_is_number(value)) return value.integer;
    gt_unsupported(renderer, "arithmetic on something other than integers");
    return 0;
}

GtSpan gt_as_string(GtRenderer *renderer, GtValue value) {
    if (value.kind == GT_KIND_STRING) return (GtSpan){value.bytes, value.size};
    gt_unsupported(renderer, "a string operation on something other than a string");
    return (GtSpan){"", 0};
}

GtValue gt_as_list(GtRenderer *renderer, GtValue value) {
    switch (value.kind) {
    case GT_KIND_LIST: return value;
    case GT_KIND_UNDEFINED: return gt_new_items(renderer, GT_KIND_LIST, 0);
    case GT_KIND_STRING: return gt_characters(renderer, gt_as_string(renderer, value));
    default: return gt_unsupported(renderer, "a loop over something other than a list or string");
    }
}

bool gt_is_true(GtValue value) {
    switch (value.kind) {
    case GT_KIND_UNDEFINED:
    case GT_KIND_NONE:
    case GT_KIND_FALSE: return false;
    case GT_KIND_INTEGER: return value.integer != 0;
    case GT_KIND_STRING:
    case GT_KIND_LIST:
    case GT_KIND_DICT: return value.size > 0;
    default: return true;
    }
}

static bool same_items(GtRenderer *renderer, GtValue left, GtValue right) {
    for (uint32_t index = 0; index < left.size; index++) {
        if (left.kind == GT_KIND_DICT && index % 2 == 0) continue;
        GtValue *other =
            left.kind == GT_KIND_LIST ? &right.items[index] : gt_field(renderer, right, left.items[index - 1]);
        if (!other || !gt_equal(renderer, left.items[index], *other)) return false;
    }
    return true;
}

bool gt_equal(GtRenderer *renderer, GtValue left, GtValue right) {
    if (renderer->depth >= GT_MAX_DEPTH) gt_unsupported(renderer, "nesting this deep");
    if (!gt_spend(renderer->task, 1)) return false;
    if (gt_is_number(left) && gt_is_number(right)) return left.integer == right.integer;
    if (left.kind != right.kind || left.size != right.size) return false;
    switch (left.kind) {
    case GT_KIND_STRING:
        return gt_spend(renderer->task, left.size / COMPARED_BYTES_PER_WORK) &&
               memcmp(left.bytes, right.bytes, left.size) == 0;
    case GT_KIND_NAMESPACE: return left.items == right.items;
    case GT_KIND_MACRO: return left.integer == right.integer;
    case GT_KIND_LIST:
    case GT_KIND_DICT: break;
    default: return true;
    }
    renderer->depth++;
    bool same = same_items(renderer, left, right);
    renderer->depth--;
    return same;
}

GtValue *gt_field(GtRenderer *renderer, GtValue container, GtValue key) {
    GtValue dict = container.kind == GT_KIND_NAMESPACE ? container.items[0] : container;
    if (key.kind == GT_KIND_LIST || key.kind == GT_KIND_DICT) gt_unsupported(renderer, "a list or dict as a key");
    for (uint32_t index = 0; index + 1 < dict.size; index += 2) {
        if (gt_equal(renderer, dict.items[index], key)) return &dict.items[index + 1];
    }
    return NULL;
}

void gt_set_field(GtRenderer *renderer, GtValue container, GtValue key, GtValue value) {
    if (container.kind != GT_KIND_NAMESPACE) {
        gt_unsupported(renderer, "an assignment to a field outside a namespace");
        return;
    }
    GtValue *field = gt_field(renderer, container, key);
    GtValue old = container.items[0];
    if (field) {
        *field = value;
        return;
    }
    GtValue grown = gt_new_items(renderer, GT_KIND_DICT, old.size + 2);
    if (renderer->task->failed) return;
    memcpy(grown.items, old.items, old.size * sizeof(GtValue));
    grown.items[old.size] = key;
    grown.items[old.size + 1] = value;
    container.items[0] = grown;
}
