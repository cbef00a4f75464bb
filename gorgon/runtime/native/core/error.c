#include "error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "unicode.h"

enum { MAX_MESSAGE_BYTES = 1536 };

static _Thread_local char message[MAX_MESSAGE_BYTES];

const char *gorgon_last_error(void) { return message; }

gorgon_status gorgon_fail(gorgon_status status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    /* Quoted input may hold anything, and bindings rely on one line of UTF-8. */
    size_t end = strlen(message);
    for (size_t at = 0; at < end;) {
        size_t length = gorgon_utf8_length(message + at, end - at);
        if (!length || (unsigned char)message[at] < ' ') message[at] = '?';
        at += length ? length : 1;
    }
    return status;
}

gorgon_status gorgon_out_of_memory(void) {
    return gorgon_fail(GORGON_ERROR_RESOURCES, "out of memory; close other sessions or models");
}
