/* Walks a chat format's tree. A scope is an array of every variable, and an inner scope starts as a copy. */
#include <stdlib.h>
#include <string.h>

#include "template.h"

typedef enum { CARRY_ON, BREAK_LOOP, CONTINUE_LOOP } Flow;

static GtValue evaluate(GtRenderer *renderer, uint32_t row, GtValue *scope);
static Flow execute(GtRenderer *renderer, uint32_t row, GtValue *scope, GtBuffer *output);

static size_t scope_bytes(const GtRenderer *renderer) {
    return renderer->text->settings.variable_count * sizeof(GtValue);
}

/* Returns a copy of the scope, which the caller frees, or NULL after a failure. */
static GtValue *inner_scope(GtRenderer *renderer, const GtValue *outer) {
    if (!gt_spend(renderer->task, renderer->text->settings.variable_count)) return NULL;
    GtValue *scope = malloc(scope_bytes(renderer));
    if (scope) return memcpy(scope, outer, scope_bytes(renderer));
    gt_out_of_memory(renderer->task);
    return NULL;
}

/* Enters a node, within the limits on depth and work. The caller leaves it by lowering the depth. */
static bool descend(GtRenderer *renderer) {
    if (renderer->depth >= GT_MAX_DEPTH) gt_unsupported(renderer, "nesting this deep");
    if (!gt_spend(renderer->task, 1)) return false;
    renderer->depth++;
    return true;
}

/* Steps along a chain, and gives the row of the item that it passes. */
static uint32_t next_item(const GtRenderer *renderer, uint32_t *chain) {
    GtNode link = gt_node(renderer->text, *chain);
    *chain = link.second;
    return link.first;
}

static GtValue collect(GtRenderer *renderer, uint32_t chain, uint32_t kind, GtValue *scope) {
    size_t count = 0;
    for (uint32_t rest = chain; rest; next_item(renderer, &rest)) count++;
    GtValue items = gt_new_items(renderer, kind == GT_KIND_LIST ? GT_KIND_LIST : GT_KIND_DICT, count);
    for (uint32_t index = 0; index < items.size; index++) {
        items.items[index] = evaluate(renderer, next_item(renderer, &chain), scope);
    }
    if (kind != GT_KIND_NAMESPACE) return items;
    GtValue holder = gt_new_items(renderer, GT_KIND_NAMESPACE, 1);
    if (holder.size) holder.items[0] = items;
    return holder;
}

static GtValue select_items(GtRenderer *renderer, GtNode node, GtValue *scope) {
    GtValue list = gt_as_list(renderer, evaluate(renderer, node.first, scope));
    GtValue shadowed = scope[node.value];
    GtValue selected = gt_new_items(renderer, GT_KIND_LIST, list.size);
    selected.size = 0;
    for (uint32_t index = 0; index < list.size && !renderer->task->failed; index++) {
        scope[node.value] = list.items[index];
        if (gt_is_true(evaluate(renderer, node.second, scope))) {
            selected.items[selected.size++] = evaluate(renderer, node.third, scope);
        }
    }
    scope[node.value] = shadowed;
    return selected;
}

/* Returns what the body writes, as a string. It frees the scope. */
static GtValue capture(GtRenderer *renderer, uint32_t body, GtValue *scope) {
    GtBuffer output = {0};
    if (scope && execute(renderer, body, scope, &output) != CARRY_ON) {
        gt_unsupported(renderer, "break or continue inside a block");
    }
    free(scope);
    return gt_keep_string(renderer, &output);
}

static GtValue call(GtRenderer *renderer, GtNode node, GtValue *scope) {
    GtValue macro = evaluate(renderer, node.first, scope);
    if (macro.kind != GT_KIND_MACRO) return gt_unsupported(renderer, "a call to something other than a macro");
    GtValue *inner = inner_scope(renderer, renderer->globals);
    for (uint32_t chain = node.second; chain && !renderer->task->failed;) {
        GtNode parameter = gt_node(renderer->text, next_item(renderer, &chain));
        if (parameter.operation == GT_OP_SET) inner[parameter.value] = evaluate(renderer, parameter.first, scope);
    }
    return capture(renderer, (uint32_t)macro.integer, inner);
}

static GtValue evaluate_node(GtRenderer *renderer, GtNode node, GtValue *scope) {
    switch (node.operation) {
    case GT_OP_VARIABLE: return scope[node.value];
    case GT_OP_COLLECT: return collect(renderer, node.first, node.value, scope);
    case GT_OP_SELECT: return select_items(renderer, node, scope);
    case GT_OP_CAPTURE: return capture(renderer, node.first, inner_scope(renderer, scope));
    case GT_OP_MACRO: return (GtValue){.kind = GT_KIND_MACRO, .integer = node.first};
    case GT_OP_CALL: return call(renderer, node, scope);
    default: break;
    }
    GtValue first = evaluate(renderer, node.first, scope);
    switch (node.operation) {
    case GT_OP_AND: return gt_is_true(first) ? evaluate(renderer, node.second, scope) : first;
    case GT_OP_OR: return gt_is_true(first) ? first : evaluate(renderer, node.second, scope);
    case GT_OP_CHOOSE: return evaluate(renderer, gt_is_true(first) ? node.second : node.third, scope);
    default: break;
    }
    GtValue second = evaluate(renderer, node.second, scope);
    GtValue third = evaluate(renderer, node.third, scope);
    return renderer->task->failed ? GT_UNDEFINED : gt_apply(renderer, node, first, second, third);
}

static GtValue evaluate(GtRenderer *renderer, uint32_t row, GtValue *scope) {
    if (row == 0) return (GtValue){.kind = GT_KIND_NONE};
    if (!descend(renderer)) return GT_UNDEFINED;
    GtValue value = evaluate_node(renderer, gt_node(renderer->text, row), scope);
    renderer->depth--;
    return value;
}

static Flow loop(GtRenderer *renderer, GtNode node, GtValue *scope, GtBuffer *output) {
    GtValue list = gt_as_list(renderer, evaluate(renderer, node.first, scope));
    Flow flow = CARRY_ON;
    bool finished_a_pass = false; /* Jinja runs the else part unless some pass reaches the body's end */
    for (uint32_t index = 0; index < list.size && flow != BREAK_LOOP; index++) {
        GtValue *inner = inner_scope(renderer, scope);
        if (!inner) break;
        inner[GT_VARIABLE_LOOP_ITEMS] = list;
        inner[GT_VARIABLE_LOOP_INDEX] = gt_integer(renderer, index);
        inner[node.value] = list.items[index];
        flow = execute(renderer, node.second, inner, output);
        finished_a_pass |= flow == CARRY_ON;
        free(inner);
    }
    if (finished_a_pass || !node.third) return CARRY_ON;
    GtValue *inner = inner_scope(renderer, scope);
    if (!inner) return CARRY_ON;
    flow = execute(renderer, node.third, inner, output);
    free(inner);
    return flow;
}

static Flow execute_node(GtRenderer *renderer, uint32_t row, GtValue *scope, GtBuffer *output) {
    GtNode node = gt_node(renderer->text, row);
    Flow flow = CARRY_ON;
    switch (node.operation) {
    case GT_OP_CHAIN:
        while (row && flow == CARRY_ON && gt_spend(renderer->task, 1)) {
            flow = execute(renderer, next_item(renderer, &row), scope, output);
        }
        return flow;
    case GT_OP_IF:
        return execute(renderer, gt_is_true(evaluate(renderer, node.first, scope)) ? node.second : node.third, scope,
                       output);
    case GT_OP_FOR: return loop(renderer, node, scope, output);
    case GT_OP_BREAK: return BREAK_LOOP;
    case GT_OP_CONTINUE: return CONTINUE_LOOP;
    case GT_OP_WRITE: gt_write(renderer, evaluate(renderer, node.first, scope), output); break;
    case GT_OP_SET: scope[node.value] = evaluate(renderer, node.first, scope); break;
    default: evaluate_node(renderer, node, scope);
    }
    return CARRY_ON;
}

static Flow execute(GtRenderer *renderer, uint32_t row, GtValue *scope, GtBuffer *output) {
    if (row == 0 || !descend(renderer)) return CARRY_ON;
    Flow flow = execute_node(renderer, row, scope, output);
    renderer->depth--;
    return flow;
}

void gt_render(GtRenderer *renderer, GtValue messages, GtBuffer *output) {
    GtValue globals = gt_new_items(renderer, GT_KIND_LIST, renderer->text->settings.variable_count);
    if (renderer->task->failed) return;
    renderer->globals = globals.items;
    renderer->globals[GT_VARIABLE_MESSAGES] = messages;
    execute(renderer, gt_rows(renderer->text, GT_NODES) - 1, renderer->globals, output);
}
