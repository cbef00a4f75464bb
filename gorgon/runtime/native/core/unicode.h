#ifndef GORGON_UNICODE_H
#define GORGON_UNICODE_H

#include <stddef.h>

/* The length of the well-formed character that `text` starts with, or 0. `size` is at least 1. */
static inline size_t gorgon_utf8_length(const char *text, size_t size) {
    const unsigned char *bytes = (const unsigned char *)text, lead = bytes[0];
    if (lead < 0x80) return 1;
    size_t length = lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
    if (!length || length > size) return 0;
    unsigned char lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    unsigned char highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    if (bytes[1] < lowest || bytes[1] > highest) return 0;
    for (size_t index = 2; index < length; index++) {
        if ((bytes[index] & 0xC0) != 0x80) return 0;
    }
    return length;
}

#endif
