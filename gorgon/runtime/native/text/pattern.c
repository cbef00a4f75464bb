/* A backtracking matcher for split patterns. Only single characters repeat, so depth depends on the pattern alone. */
#include "encoder.h"

enum { MAX_DEPTH = 64 };

typedef struct {
    const GorgonText *text;
    GtTask *task;
    GtSpan input;
} Matcher;

static bool take(const Matcher *matcher, uint32_t class_index, size_t *position) {
    size_t after = *position;
    if (after == matcher->input.size || !gt_in_class(matcher->text, class_index, gt_next(matcher->input, &after)))
        return false;
    *position = after;
    return true;
}

static size_t match(const Matcher *matcher, uint32_t row, size_t position, int depth) {
    if (depth > MAX_DEPTH)
        gt_fail(matcher->task, "the tokenizer's pattern is nested too deeply; package the model again");
    while (gt_spend(matcher->task, 1)) {
        const uint32_t *step = gt_row(matcher->text, GT_PATTERNS, row++);
        size_t start = position, end;
        uint32_t count = 0;
        switch (step[0]) {
        case GT_STEP_REPEAT:
            while (count < step[3] && take(matcher, step[1], &position)) count++;
            if (!gt_spend(matcher->task, count) || count < step[2]) return GT_NOWHERE;
            for (; count > step[2] && position > start; count--) {
                if ((end = match(matcher, row, position, depth + 1)) != GT_NOWHERE) return end;
                gt_previous(matcher->input, &position);
            }
            break;
        case GT_STEP_NOT_AHEAD:
            if (take(matcher, step[1], &position)) return GT_NOWHERE;
            break;
        case GT_STEP_FORK:
            if ((end = match(matcher, row, position, depth + 1)) != GT_NOWHERE) return end;
            row = step[1];
            break;
        case GT_STEP_JUMP: row = step[1]; break;
        default: return position;
        }
    }
    return GT_NOWHERE;
}

size_t gt_match(const GorgonText *text, GtTask *task, uint32_t pattern, GtSpan input, size_t position) {
    return match(&(Matcher){text, task, input}, pattern, position, 0);
}
