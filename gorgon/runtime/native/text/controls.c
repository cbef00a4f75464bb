/* Control tokens in text, and the characters beyond Unicode that stand in for them. */
#include "template.h"

bool gt_has_mask(GtSpan text) {
    for (size_t position = 0; position < text.size;)
        if (gt_next(text, &position) - GT_FIRST_MASK < GT_MAX_CONTROLS) return true;
    return false;
}

uint32_t gt_next_control(const GorgonText *text, GtSpan input, size_t *position) {
    uint32_t row = gt_longest_prefix(text, GT_CONTROLS, gt_slice(input, *position, input.size));
    if (row == GT_NONE)
        gt_next(input, position);
    else
        *position += gt_control_text(text, row).size;
    return row;
}

void gt_swap_controls(const GorgonText *text, GtTask *task, GtSpan input, uint32_t first_stand_in, GtBuffer *output) {
    for (size_t position = 0; position < input.size && !task->failed;) {
        size_t start = position, after = position;
        uint32_t row = gt_next_control(text, input, &position);
        if (row != GT_NONE)
            gt_append_character(task, output, first_stand_in + row);
        else if ((row = gt_next(input, &after) - GT_FIRST_MASK) < gt_rows(text, GT_CONTROLS))
            gt_append(task, output, gt_control_text(text, row));
        else
            gt_append(task, output, gt_slice(input, start, position));
    }
}
