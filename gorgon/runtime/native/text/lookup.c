/* Searches in a table's sorted rows. */
#include "table.h"

uint32_t gt_lower_bound(const GorgonText *text, GtSectionName name, uint32_t low, uint32_t high, int column,
                        uint32_t key) {
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (gt_row(text, name, middle)[column] < key) low = middle + 1;
        else high = middle;
    }
    return low;
}

uint32_t gt_look_up(const GorgonText *text, GtSectionName name, uint32_t key) {
    uint32_t rows = gt_rows(text, name);
    uint32_t row = gt_lower_bound(text, name, 0, rows, 0, key);
    return row < rows && gt_row(text, name, row)[0] == key ? gt_row(text, name, row)[1] : GT_NONE;
}

/* A class is a sorted list of boundaries, so a character is in it if an odd number of them are no greater. */
bool gt_in_class(const GorgonText *text, uint32_t class_index, uint32_t character) {
    const uint32_t *bounds = gt_row(text, GT_CLASSES, class_index);
    uint32_t first = bounds[0];
    uint32_t count = bounds[1];
    uint32_t after = gt_lower_bound(text, GT_BOUNDARIES, first, first + count, 0, character + 1);
    return (after - first) % 2 == 1;
}

/* Among texts that agree before `depth`, returns the first whose byte there is at least `byte`. */
static uint32_t first_with_byte(const GorgonText *text, GtSectionName name, uint32_t low, uint32_t high, size_t depth,
                                int byte) {
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        GtSpan key = gt_string(text, gt_row(text, name, middle)[0]);
        if (key.size <= depth || (uint8_t)key.bytes[depth] < byte) low = middle + 1;
        else high = middle;
    }
    return low;
}

uint32_t gt_longest_prefix(const GorgonText *text, GtSectionName name, GtSpan input) {
    uint32_t low = 0;
    uint32_t high = gt_rows(text, name);
    uint32_t longest = GT_NONE;
    for (size_t depth = 0; depth < input.size; depth++) {
        int byte = (uint8_t)input.bytes[depth];
        low = first_with_byte(text, name, low, high, depth, byte);
        high = first_with_byte(text, name, low, high, depth, byte + 1);
        if (low == high) break;
        if (gt_string(text, gt_row(text, name, low)[0]).size == depth + 1) longest = low;
    }
    return longest;
}
