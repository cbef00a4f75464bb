/* Unicode's normalisation form C: decompose, order the combining marks, compose. */
#include <stdlib.h>

#include "encoder.h"

enum { ASCII_END = 0x80 }; /* no character below this decomposes or combines */

typedef struct {
    uint32_t character;
    uint32_t rank;     /* of its combining class; 0 for a starter */
    uint32_t position; /* makes the sort stable */
} Unit;

static void add_unit(const GorgonText *text, GtTask *task, GtBuffer *units, uint32_t character) {
    uint32_t rank = character < ASCII_END ? GT_NONE : gt_look_up(text, GT_COMBINING, character);
    Unit *unit = gt_grow(task, units, sizeof *unit);
    if (unit) *unit = (Unit){character, rank == GT_NONE ? 0 : rank, (uint32_t)units->size};
}

static void decompose(const GorgonText *text, GtTask *task, GtSpan input, GtBuffer *units) {
    for (size_t position = 0; position < input.size && !task->failed;) {
        uint32_t character = gt_next(input, &position);
        uint32_t string = character < ASCII_END ? GT_NONE : gt_look_up(text, GT_DECOMPOSITIONS, character);
        if (string == GT_NONE) {
            add_unit(text, task, units, character);
            continue;
        }
        GtSpan parts = gt_string(text, string);
        for (size_t part = 0; part < parts.size;) add_unit(text, task, units, gt_next(parts, &part));
    }
}

static int compare_marks(const void *left_unit, const void *right_unit) {
    const Unit *left = left_unit;
    const Unit *right = right_unit;
    if (left->rank != right->rank) return left->rank < right->rank ? -1 : 1;
    return (left->position > right->position) - (left->position < right->position);
}

static void order_marks(Unit *units, size_t count) {
    for (size_t start = 0; start < count;) {
        size_t end = start;
        while (end < count && units[end].rank) end++;
        if (end - start > 1) qsort(units + start, end - start, sizeof *units, compare_marks);
        start = end + 1;
    }
}

static uint32_t composite(const GorgonText *text, uint32_t first, uint32_t second) {
    if (second < ASCII_END) return GT_NONE;
    uint32_t rows = gt_rows(text, GT_COMPOSITIONS);
    uint32_t low = gt_lower_bound(text, GT_COMPOSITIONS, 0, rows, 0, first);
    uint32_t high = gt_lower_bound(text, GT_COMPOSITIONS, low, rows, 0, first + 1);
    uint32_t row = gt_lower_bound(text, GT_COMPOSITIONS, low, high, 1, second);
    if (row == high || gt_row(text, GT_COMPOSITIONS, row)[1] != second) return GT_NONE;
    return gt_row(text, GT_COMPOSITIONS, row)[2];
}

/* Composes in place, and returns how many units remain. */
static size_t compose(const GorgonText *text, Unit *units, size_t count) {
    size_t kept = 0;
    Unit *starter = NULL;
    for (size_t index = 0; index < count; index++) {
        Unit unit = units[index];
        bool reaches = starter && (starter == &units[kept - 1] || units[kept - 1].rank < unit.rank);
        uint32_t composed = reaches ? composite(text, starter->character, unit.character) : GT_NONE;
        if (composed != GT_NONE) {
            starter->character = composed;
            continue;
        }
        if (unit.rank == 0) starter = &units[kept];
        units[kept++] = unit;
    }
    return kept;
}

void gt_normalize_nfc(const GorgonText *text, GtTask *task, GtSpan input, GtBuffer *output) {
    GtBuffer buffer = {0};
    decompose(text, task, input, &buffer);
    Unit *units = (void *)buffer.bytes;
    size_t count = buffer.size / sizeof *units;
    order_marks(units, count);
    count = compose(text, units, count);
    for (size_t index = 0; index < count; index++) gt_append_character(task, output, units[index].character);
    free(buffer.bytes);
}
