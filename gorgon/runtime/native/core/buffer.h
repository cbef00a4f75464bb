/* A growing string. A failure to grow is remembered, so callers check once at the end. */
#ifndef GORGON_BUFFER_H
#define GORGON_BUFFER_H

#include "error.h"

typedef struct {
    char *bytes; /* ends in a zero byte, once anything has been appended */
    size_t size;
    size_t capacity;
    bool failed;
} Buffer;

void gorgon_append(Buffer *buffer, const char *bytes, size_t size);
void gorgon_append_format(Buffer *buffer, const char *format, ...) GORGON_PRINTF(2);
/* Appends the text quoted and escaped, with U+FFFD for what is not UTF-8. */
void gorgon_append_json_string(Buffer *buffer, const char *bytes, size_t size);
void gorgon_buffer_clear(Buffer *buffer);
void gorgon_buffer_free(Buffer *buffer);

#endif
