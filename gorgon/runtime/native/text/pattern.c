/* A backtracking matcher for split patterns. Only single characters repeat, so depth depends on the pattern alone. */
#include "encoder.h"

enum { MAX_DEPTH = 64 };

typedef struct {
    const GorgonText *text;
    GtTask *task;
    GtSpan input;
} Matcher;

/* Steps past the next character if it is in the class. */
static bool take(const Matcher *matcher, uint32_t class_index, size_t *position) {
    size_t after = *position;
    if (after == matcher->input.size || !gt_in_class(matcher->text, class_index, gt_next(matcher->input, &after))) {
        return false;
    }
    *position = after;
    return true;
}

/* Runs the pattern from `row`. Returns where its match ends, or GT_NOWHERE. */
static size_t match(const Matcher *matcher, uint32_t row, size_t position, int depth) {
    if (depth > MAX_DEPTH) {
        gt_fail(matcher->task, "the tokenizer's pattern is nested too deeply; package the model again");
    }
    while (gt_spend(matcher->task, 1)) {
        GtStep step = gt_step(matcher->text, row++);
        size_t start = position;
        size_t end;
        uint32_t count = 0;
        switch (step.kind) {
        case GT_STEP_REPEAT:
            while (count < step.most && take(matcher, step.operand, &position)) count++;
            if (!gt_spend(matcher->task, count) || count < step.fewest) return GT_NOWHERE;
            for (; count > step.fewest && position > start; count--) {
                end = match(matcher, row, position, depth + 1);
                if (end != GT_NOWHERE) return end;
                gt_previous(matcher->input, &position);
            }
            break;
        case GT_STEP_NOT_AHEAD:
            if (take(matcher, step.operand, &position)) return GT_NOWHERE;
            break;
        case GT_STEP_FORK:
            end = match(matcher, row, position, depth + 1);
            if (end != GT_NOWHERE) return end;
            row = step.operand;
            break;
        case GT_STEP_JUMP: row = step.operand; break;
        default: return position;
        }
    }
    return GT_NOWHERE;
}

size_t gt_match(const GorgonText *text, GtTask *task, uint32_t pattern, GtSpan input, size_t position) {
    return match(&(Matcher){text, task, input}, pattern, position, 0);
}
