/* Failures, growing buffers and UTF-8. */
#ifndef GORGON_TEXT_SUPPORT_H
#define GORGON_TEXT_SUPPORT_H

#include "text.h"

#define GT_NOWHERE SIZE_MAX

typedef GorgonTextSpan GtSpan;

/* One call's state. The first failure sticks and turns later work into nothing, so few results need checking.
 * `budget` bounds the time that a table's patterns and chat format can take. */
typedef struct {
    GorgonTextError *error;
    uint64_t budget;
    bool failed;
} GtTask;

typedef struct {
    char *bytes;
    size_t size;
    size_t capacity;
} GtBuffer;

/* Records the task's first failure. These always return false. */
bool gt_fail(GtTask *task, const char *format, ...);
bool gt_out_of_memory(GtTask *task);

/* Takes `work` from the budget. Returns false if that runs out, or if the task has failed. */
static inline bool gt_spend(GtTask *task, uint64_t work) {
    if (work > task->budget) {
        return gt_fail(task, "the tokenizer or chat format takes too long on this input; send less text");
    }
    task->budget -= work;
    return !task->failed;
}

/* Adds `size` bytes to the buffer and returns them, or NULL. */
void *gt_grow(GtTask *task, GtBuffer *buffer, size_t size);
void gt_append(GtTask *task, GtBuffer *buffer, GtSpan span);
void gt_append_character(GtTask *task, GtBuffer *buffer, uint32_t character);

static inline GtSpan gt_contents(const GtBuffer *buffer) {
    return (GtSpan){buffer->bytes ? buffer->bytes : "", buffer->size};
}

static inline GtSpan gt_slice(GtSpan span, size_t start, size_t end) {
    return (GtSpan){span.bytes + start, end - start};
}

int gt_compare(GtSpan left, GtSpan right);
bool gt_starts_with(GtSpan text, GtSpan prefix);
/* Returns where `needle` first occurs at or after `from`, or GT_NOWHERE. */
size_t gt_find(GtTask *task, GtSpan text, GtSpan needle, size_t from);

/* Reads the character at `*position`, which is before the end, and steps past it. Safe on any bytes. */
uint32_t gt_next(GtSpan text, size_t *position);
/* Reads the character before `*position`, which is after the start, and steps back to it. */
uint32_t gt_previous(GtSpan text, size_t *position);
/* Returns how many of the first bytes are a UTF-8 character, or if `*whole` is false, the start of one. */
size_t gt_scan_character(GtSpan text, bool *whole);
/* Fails unless the caller's `*text` is UTF-8 of a workable size. Makes an empty one safe to point into. */
bool gt_accept_text(GtTask *task, GtSpan *text, const char *what);

#endif
