#include "buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "unicode.h"

enum { SMALLEST_CAPACITY = 64, REPLACEMENT_CHARACTER = 0xFFFD };

/* Makes room for `size` more bytes and the zero after them. */
static bool make_room(Buffer *buffer, size_t size) {
    if (!buffer->failed && size >= buffer->capacity - buffer->size) {
        size_t capacity = 2 * (buffer->size + size) + SMALLEST_CAPACITY;
        char *bytes = realloc(buffer->bytes, capacity);
        if (bytes) {
            buffer->bytes = bytes;
            buffer->capacity = capacity;
        }
        buffer->failed = !bytes;
    }
    return !buffer->failed;
}

void gorgon_append(Buffer *buffer, const char *bytes, size_t size) {
    if (!make_room(buffer, size)) return;
    if (size) memcpy(buffer->bytes + buffer->size, bytes, size);
    buffer->size += size;
    buffer->bytes[buffer->size] = '\0';
}

void gorgon_append_format(Buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_list again;
    va_start(arguments, format);
    va_copy(again, arguments);
    int size = vsnprintf(NULL, 0, format, arguments);
    buffer->failed |= size < 0;
    if (make_room(buffer, (size_t)size)) {
        buffer->size += (size_t)vsnprintf(buffer->bytes + buffer->size, (size_t)size + 1, format, again);
    }
    va_end(again);
    va_end(arguments);
}

void gorgon_append_json_string(Buffer *buffer, const char *bytes, size_t size) {
    gorgon_append(buffer, "\"", 1);
    for (size_t at = 0; at < size;) {
        unsigned char byte = (unsigned char)bytes[at];
        size_t length = gorgon_utf8_length(bytes + at, size - at);
        if (byte == '"' || byte == '\\' || byte == '\n') {
            gorgon_append_format(buffer, "\\%c", byte == '\n' ? 'n' : byte);
        } else if (byte < ' ' || !length) {
            gorgon_append_format(buffer, "\\u%04x", length ? byte : REPLACEMENT_CHARACTER);
        } else {
            gorgon_append(buffer, bytes + at, length);
        }
        at += length ? length : 1;
    }
    gorgon_append(buffer, "\"", 1);
}

void gorgon_buffer_clear(Buffer *buffer) {
    buffer->size = 0;
    gorgon_append(buffer, "", 0);
}

void gorgon_buffer_free(Buffer *buffer) {
    free(buffer->bytes);
    *buffer = (Buffer){0};
}
