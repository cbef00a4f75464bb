/* Control tokens in text, and the characters beyond Unicode that stand in for them. */
#include "template.h"

bool gt_has_mask(GtSpan text) {
    for (size_t position = 0; position < text.size;) {
        uint32_t character = gt_next(text, &position);
        if (character >= GT_FIRST_MASK && character < GT_FIRST_ALIAS) return true;
    }
    return false;
}

uint32_t gt_next_control(const GorgonText *text, GtSpan input, size_t *position) {
    uint32_t row = gt_longest_prefix(text, GT_CONTROLS, gt_slice(input, *position, input.size));
    if (row == GT_NONE) gt_next(input, position);
    else *position += gt_control_text(text, row).size;
    return row;
}

void gt_swap_controls(const GorgonText *text, GtTask *task, GtSpan input, uint32_t first_stand_in, GtBuffer *output) {
    for (size_t position = 0; position < input.size && !task->failed;) {
        size_t start = position;
        size_t after = position;
        uint32_t row = gt_next_control(text, input, &position);
        if (row != GT_NONE) {
            gt_append_character(task, output, first_stand_in + row);
            continue;
        }
        uint32_t masked_row = gt_next(input, &after) - GT_FIRST_MASK; /* wraps around for an ordinary character */
        bool is_mask = masked_row < gt_rows(text, GT_CONTROLS);
        gt_append(task, output, is_mask ? gt_control_text(text, masked_row) : gt_slice(input, start, position));
    }
}
