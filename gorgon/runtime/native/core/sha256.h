/* SHA-256, for the hashes in a manifest. */
#ifndef GORGON_SHA256_H
#define GORGON_SHA256_H

#include <stddef.h>

enum { SHA256_DIGITS = 64 };

/* Writes the digest in lower-case hexadecimal, and a zero byte. */
void gorgon_sha256(const void *data, size_t size, char digits[SHA256_DIGITS + 1]);

#endif
