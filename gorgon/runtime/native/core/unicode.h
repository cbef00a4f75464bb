/* Checks UTF-8. */
#ifndef GORGON_UNICODE_H
#define GORGON_UNICODE_H

#include <stddef.h>

/* Returns the length of the well-formed character that `text` starts with, or 0. `size` is at least 1. */
static inline size_t gorgon_utf8_length(const char *text, size_t size) {
    const unsigned char *bytes = (const unsigned char *)text;
    unsigned char lead = bytes[0];
    if (lead < 0x80) return 1;
    if (lead < 0xC2 || lead > 0xF4) return 0;
    size_t length = 2 + (size_t)(lead >= 0xE0) + (size_t)(lead >= 0xF0);
    if (length > size) return 0;
    /* The second byte's range rules out overlong forms, surrogates and what is beyond Unicode. */
    unsigned char lowest = 0x80;
    unsigned char highest = 0xBF;
    if (lead == 0xE0) lowest = 0xA0;
    if (lead == 0xF0) lowest = 0x90;
    if (lead == 0xED) highest = 0x9F;
    if (lead == 0xF4) highest = 0x8F;
    if (bytes[1] < lowest || bytes[1] > highest) return 0;
    for (size_t index = 2; index < length; index++) {
        if ((bytes[index] & 0xC0) != 0x80) return 0;
    }
    return length;
}

#endif
