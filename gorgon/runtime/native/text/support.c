#include "support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TEXT_BYTES = 1 << 28, MAX_BUFFER_BYTES = INT32_MAX, SMALLEST_CAPACITY = 64 };

/* A message may quote a template's words, and may have been cut inside a character. */
static void make_one_line(char *message) {
    size_t size = strlen(message);
    for (size_t position = 0; position < size;) {
        bool whole;
        size_t length = gt_scan_character((GtSpan){message + position, size - position}, &whole);
        if (!whole || (uint8_t)message[position] < ' ') {
            message[position] = ' ';
            length = 1;
        }
        position += length;
    }
}

bool gt_fail(GtTask *task, const char *format, ...) {
    if (!task->failed && task->error) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(task->error->message, sizeof task->error->message, format, arguments);
        va_end(arguments);
        make_one_line(task->error->message);
    }
    task->failed = true;
    return false;
}

bool gt_out_of_memory(GtTask *task) {
    return gt_fail(task, "not enough memory to handle the text; free some, or send less text");
}

void *gt_grow(GtTask *task, GtBuffer *buffer, size_t size) {
    if (!gt_spend(task, size)) return NULL;
    if (!buffer->bytes || size > buffer->capacity - buffer->size) {
        bool fits = size <= MAX_BUFFER_BYTES - buffer->size;
        size_t capacity = buffer->size + size + buffer->size / 2 + SMALLEST_CAPACITY;
        if (capacity > MAX_BUFFER_BYTES) capacity = MAX_BUFFER_BYTES;
        char *bytes = fits ? realloc(buffer->bytes, capacity) : NULL;
        if (!bytes) {
            gt_out_of_memory(task);
            return NULL;
        }
        buffer->bytes = bytes;
        buffer->capacity = capacity;
    }
    buffer->size += size;
    return buffer->bytes + buffer->size - size;
}

void gt_append(GtTask *task, GtBuffer *buffer, GtSpan span) {
    char *end = gt_grow(task, buffer, span.size);
    if (end) memcpy(end, span.bytes, span.size);
}

void gt_append_character(GtTask *task, GtBuffer *buffer, uint32_t character) {
    static const uint8_t LEAD[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t size = 1;
    if (character >= 0x80) size = 2;
    if (character >= 0x800) size = 3;
    if (character >= 0x10000) size = 4;
    uint8_t *bytes = gt_grow(task, buffer, size);
    if (!bytes) return;
    for (size_t index = size - 1; index > 0; index--) {
        bytes[index] = 0x80 | (character & 0x3F);
        character >>= 6;
    }
    bytes[0] = (uint8_t)(LEAD[size] | character);
}

int gt_compare(GtSpan left, GtSpan right) {
    int order = memcmp(left.bytes, right.bytes, left.size < right.size ? left.size : right.size);
    return order ? order : (left.size > right.size) - (left.size < right.size);
}

bool gt_starts_with(GtSpan text, GtSpan prefix) {
    return text.size >= prefix.size && memcmp(text.bytes, prefix.bytes, prefix.size) == 0;
}

size_t gt_find(GtTask *task, GtSpan text, GtSpan needle, size_t from) {
    for (; needle.size <= text.size - from; from++) {
        size_t same = 0;
        while (same < needle.size && text.bytes[from + same] == needle.bytes[same]) same++;
        if (!gt_spend(task, same + 1)) break;
        if (same == needle.size) return from;
    }
    return GT_NOWHERE;
}

static bool is_continuation(char byte) { return ((uint8_t)byte & 0xC0) == 0x80; }

/* Returns the length of the character that starts with a byte from 0xC0. */
static size_t size_from_lead(uint8_t lead) {
    if (lead < 0xE0) return 2;
    return lead < 0xF0 ? 3 : 4;
}

uint32_t gt_next(GtSpan text, size_t *position) {
    uint32_t character = (uint8_t)text.bytes[(*position)++];
    if (character < 0xC0) return character;
    size_t missing = size_from_lead((uint8_t)character) - 1;
    character &= 0x3Fu >> missing;
    for (; missing > 0 && *position < text.size && is_continuation(text.bytes[*position]); missing--) {
        character = (character << 6) | ((uint8_t)text.bytes[(*position)++] & 0x3F);
    }
    return character;
}

uint32_t gt_previous(GtSpan text, size_t *position) {
    size_t end = *position;
    size_t start = end - 1;
    while (start > 0 && end - start < 4 && is_continuation(text.bytes[start])) start--;
    *position = start;
    return gt_next(text, &start);
}

size_t gt_scan_character(GtSpan text, bool *whole) {
    uint8_t lead = (uint8_t)text.bytes[0];
    *whole = lead < 0x80;
    if (lead < 0xC2 || lead > 0xF4) return *whole;
    size_t size = size_from_lead(lead);
    /* The second byte's range rules out overlong forms, surrogates and what is beyond Unicode. */
    uint8_t low = 0x80;
    uint8_t high = 0xBF;
    if (lead == 0xE0) low = 0xA0;
    if (lead == 0xF0) low = 0x90;
    if (lead == 0xED) high = 0x9F;
    if (lead == 0xF4) high = 0x8F;
    size_t good = 1;
    for (; good < size && good < text.size; good++) {
        uint8_t byte = (uint8_t)text.bytes[good];
        if (byte < low || byte > high) break;
        low = 0x80;
        high = 0xBF;
    }
    *whole = good == size;
    return good;
}

bool gt_accept_text(GtTask *task, GtSpan *text, const char *what) {
    if (text->size == 0) text->bytes = "";
    if (!text->bytes) return gt_fail(task, "%s is NULL; give UTF-8 text", what);
    if (text->size > MAX_TEXT_BYTES) return gt_fail(task, "%s is longer than 256 MiB; send less text", what);
    for (size_t position = 0; position < text->size;) {
        bool whole;
        size_t size = gt_scan_character(gt_slice(*text, position, text->size), &whole);
        if (!whole) {
            return gt_fail(task, "%s is not UTF-8 at byte %lu; send valid UTF-8", what, (unsigned long)position);
        }
        position += size;
    }
    return true;
}
