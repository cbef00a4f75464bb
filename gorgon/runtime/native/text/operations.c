/* The operations of a chat format that depend only on their children's values. */
#include <stdio.h>
#include <string.h>

#include "template.h"

enum { MAX_RANGE = 100000 };                  /* the limit of Jinja's sandbox */
enum { STRIP_LEFT = 1, STRIP_RIGHT = 2 };     /* the value of GT_OP_STRIP */
enum { CAPITAL_FIRST = 1, CAPITAL_REST = 2 }; /* the value of GT_OP_CASE */

static GtValue unsupported_feature(GtRenderer *renderer, GtSpan name) {
    char feature[GT_MAX_QUOTED + 1];
    snprintf(feature, sizeof feature, "%.*s", gt_quoted_size(name), name.bytes);
    return gt_unsupported(renderer, feature);
}

static GtValue reject(GtRenderer *renderer, GtSpan reason) {
    gt_fail(renderer->task, "the model's chat template rejected the chat: %.*s; change the messages, or send raw text",
            gt_quoted_size(reason), reason.bytes);
    return GT_UNDEFINED;
}

static GtValue constant(uint32_t kind) {
    if (kind == GT_KIND_TRUE || kind == GT_KIND_FALSE) return gt_boolean(kind == GT_KIND_TRUE);
    return (GtValue){.kind = kind == GT_KIND_NONE ? GT_KIND_NONE : GT_KIND_UNDEFINED};
}

static GtValue literal(GtRenderer *renderer, GtSpan text) {
    if (!renderer->aliasing) return gt_text_value(text);
    GtBuffer aliased = {0};
    gt_swap_controls(renderer->text, renderer->task, text, GT_FIRST_ALIAS, &aliased);
    return gt_keep_string(renderer, &aliased);
}

static bool contains(GtRenderer *renderer, GtValue container, GtValue item) {
    if (container.kind == GT_KIND_STRING) {
        return gt_find(renderer->task, gt_as_string(renderer, container), gt_as_string(renderer, item), 0) !=
               GT_NOWHERE;
    }
    if (container.kind == GT_KIND_DICT) return gt_field(renderer, container, item) != NULL;
    GtValue list = gt_as_list(renderer, container);
    for (uint32_t index = 0; index < list.size; index++) {
        if (gt_equal(renderer, list.items[index], item)) return true;
    }
    return false;
}

static GtValue as_text(GtRenderer *renderer, GtValue value) {
    if (value.kind == GT_KIND_STRING) return value;
    GtBuffer text = {0};
    gt_write(renderer, value, &text);
    return gt_keep_string(renderer, &text);
}

static GtValue add(GtRenderer *renderer, GtValue left, GtValue right) {
    if (left.kind == GT_KIND_STRING) {
        GtBuffer sum = {0};
        gt_append(renderer->task, &sum, gt_as_string(renderer, left));
        gt_append(renderer->task, &sum, gt_as_string(renderer, right));
        return gt_keep_string(renderer, &sum);
    }
    if (left.kind != GT_KIND_LIST || right.kind != GT_KIND_LIST) {
        return gt_integer(renderer, gt_as_integer(renderer, left) + gt_as_integer(renderer, right));
    }
    GtValue sum = gt_new_items(renderer, GT_KIND_LIST, (size_t)left.size + right.size);
    for (uint32_t index = 0; index < sum.size; index++) {
        sum.items[index] = index < left.size ? left.items[index] : right.items[index - left.size];
    }
    return sum;
}

static GtValue calculate(GtRenderer *renderer, uint32_t operation, int64_t left, int64_t right) {
    if (operation == GT_OP_LESS) return gt_boolean(left < right);
    if (operation == GT_OP_SUBTRACT) return gt_integer(renderer, left - right);
    if (operation == GT_OP_MULTIPLY) return gt_integer(renderer, left * right);
    if (right == 0) return gt_unsupported(renderer, "a division by zero");
    int64_t rounded_down = left / right; /* C rounds towards zero, and Python down */
    if (left % right != 0 && (left < 0) != (right < 0)) rounded_down--;
    return gt_integer(renderer, operation == GT_OP_DIVIDE ? rounded_down : left - rounded_down * right);
}

static GtValue item(GtRenderer *renderer, GtValue container, GtValue key, bool may_be_method) {
    if (container.kind == GT_KIND_UNDEFINED) return gt_unsupported(renderer, "a part of something undefined");
    if (container.kind == GT_KIND_MACRO) return gt_unsupported(renderer, "a part of a macro");
    if (container.kind == GT_KIND_DICT || container.kind == GT_KIND_NAMESPACE) {
        GtValue *field = gt_field(renderer, container, key);
        if (field) return *field;
    } else if ((container.kind == GT_KIND_LIST || container.kind == GT_KIND_STRING) && gt_is_number(key)) {
        GtValue list = gt_as_list(renderer, container);
        int64_t index = key.integer < 0 ? key.integer + list.size : key.integer;
        if (index >= 0 && index < list.size) return list.items[index];
    }
    return may_be_method && key.kind == GT_KIND_STRING ? gt_unsupported(renderer, "a method as a value") : GT_UNDEFINED;
}

static GtValue get(GtRenderer *renderer, GtValue dict, GtValue key, GtValue fallback) {
    if (dict.kind != GT_KIND_DICT) return gt_unsupported(renderer, "get() on something other than a dict");
    GtValue *field = gt_field(renderer, dict, key);
    return field ? *field : fallback;
}

static GtValue range(GtRenderer *renderer, int64_t start, int64_t stop, int64_t step, int64_t limit) {
    if (step == 0) return gt_unsupported(renderer, "a step of zero");
    int64_t count = (stop - start + step + (step > 0 ? -1 : 1)) / step;
    if (count > limit) return gt_unsupported(renderer, "a range this long");
    GtValue list = gt_new_items(renderer, GT_KIND_LIST, count > 0 ? (size_t)count : 0);
    for (uint32_t index = 0; index < list.size; index++) list.items[index] = gt_integer(renderer, start + index * step);
    return list;
}

/* Resolves a slice's start or stop as Python's slice.indices does. */
static int64_t slice_bound(GtRenderer *renderer, GtValue bound, int64_t size, bool backwards, bool is_start) {
    int64_t lowest = backwards ? -1 : 0;
    int64_t highest = lowest + size;
    if (bound.kind == GT_KIND_NONE) return is_start == backwards ? highest : lowest;
    int64_t index = gt_as_integer(renderer, bound);
    if (index < 0) index += size;
    if (index < lowest) return lowest;
    return index > highest ? highest : index;
}

static GtValue slice(GtRenderer *renderer, GtValue sequence, GtValue bounds, GtValue step_value) {
    if (sequence.kind == GT_KIND_UNDEFINED || bounds.kind != GT_KIND_LIST || bounds.size != 2) {
        return gt_unsupported(renderer, "a part of something undefined");
    }
    GtValue list = gt_as_list(renderer, sequence);
    int64_t step = step_value.kind == GT_KIND_NONE ? 1 : gt_as_integer(renderer, step_value);
    int64_t start = slice_bound(renderer, bounds.items[0], list.size, step < 0, true);
    int64_t stop = slice_bound(renderer, bounds.items[1], list.size, step < 0, false);
    GtValue part = range(renderer, start, stop, step, INT32_MAX);
    for (uint32_t index = 0; index < part.size; index++) part.items[index] = list.items[part.items[index].integer];
    return sequence.kind == GT_KIND_STRING ? gt_join(renderer, part, (GtSpan){"", 0}) : part;
}

static int64_t length(GtRenderer *renderer, GtValue value) {
    if (value.kind == GT_KIND_DICT) return value.size / 2;
    if (value.kind != GT_KIND_STRING) return gt_as_list(renderer, value).size;
    GtSpan text = gt_as_string(renderer, value);
    int64_t count = 0;
    if (gt_spend(renderer->task, text.size)) {
        for (size_t position = 0; position < text.size;) {
            count += gt_next(text, &position) >= GT_FIRST_MASK ? GT_MASK_LENGTH : 1;
        }
    }
    return count;
}

static bool has_affix(GtSpan text, GtSpan affix, bool at_end) {
    if (affix.size > text.size) return false;
    return gt_starts_with(at_end ? gt_slice(text, text.size - affix.size, text.size) : text, affix);
}

static GtValue apply_to_string(GtRenderer *renderer, GtNode node, GtSpan text, GtValue second, GtValue third) {
    switch (node.operation) {
    case GT_OP_RAISE: return reject(renderer, text);
    case GT_OP_STRIP: return gt_strip(renderer, text, second, node.value & STRIP_LEFT, node.value & STRIP_RIGHT);
    case GT_OP_AFFIX: return gt_boolean(has_affix(text, gt_as_string(renderer, second), node.value));
    case GT_OP_SPLIT: return gt_split(renderer, text, gt_as_string(renderer, second), gt_as_integer(renderer, third));
    case GT_OP_CASE: return gt_change_case(renderer, text, node.value & CAPITAL_FIRST, node.value & CAPITAL_REST);
    case GT_OP_DATE: return gt_format_date(renderer, text);
    default: return gt_unsupported(renderer, "a statement as a value");
    }
}

GtValue gt_apply(GtRenderer *renderer, GtNode node, GtValue first, GtValue second, GtValue third) {
    switch (node.operation) {
    case GT_OP_UNSUPPORTED: return unsupported_feature(renderer, gt_string(renderer->text, node.value));
    case GT_OP_CONSTANT: return constant(node.value);
    case GT_OP_INTEGER: return gt_integer(renderer, (int32_t)node.value);
    case GT_OP_STRING: return literal(renderer, gt_string(renderer->text, node.value));
    case GT_OP_IS: return gt_boolean((node.value >> first.kind) & 1);
    case GT_OP_NOT: return gt_boolean(!gt_is_true(first));
    case GT_OP_EQUAL: return gt_boolean(gt_equal(renderer, first, second));
    case GT_OP_IN: return gt_boolean(contains(renderer, second, first));
    case GT_OP_ADD: return add(renderer, first, second);
    case GT_OP_LESS:
    case GT_OP_SUBTRACT:
    case GT_OP_MULTIPLY:
    case GT_OP_DIVIDE:
    case GT_OP_MODULO:
        return calculate(renderer, node.operation, gt_as_integer(renderer, first), gt_as_integer(renderer, second));
    case GT_OP_ITEM: return item(renderer, first, second, node.value);
    case GT_OP_GET: return get(renderer, first, second, third);
    case GT_OP_SET_FIELD: gt_set_field(renderer, first, second, third); return GT_UNDEFINED;
    case GT_OP_SLICE: return slice(renderer, first, second, third);
    case GT_OP_RANGE:
        return range(renderer, gt_as_integer(renderer, first), gt_as_integer(renderer, second),
                     gt_as_integer(renderer, third), MAX_RANGE);
    case GT_OP_LENGTH: return gt_integer(renderer, length(renderer, first));
    case GT_OP_LIST: return gt_as_list(renderer, first);
    case GT_OP_TEXT: return as_text(renderer, first);
    case GT_OP_JOIN: return gt_join(renderer, gt_as_list(renderer, first), gt_as_string(renderer, second));
    default: return apply_to_string(renderer, node, gt_as_string(renderer, first), second, third);
    }
}
