/* SHA-256 as FIPS 180-4 specifies it. */
#include "sha256.h"

#include <stdint.h>
#include <string.h>

enum { BLOCK = 64, LENGTH_BYTES = 8 };

static const uint32_t INITIAL_STATE[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static void absorb(uint32_t state[8], const uint8_t *block) {
    uint32_t words[64];
    for (int index = 0; index < 16; index++) {
        const uint8_t *word = block + 4 * index;
        words[index] = (uint32_t)word[0] << 24 | (uint32_t)word[1] << 16 | (uint32_t)word[2] << 8 | word[3];
    }
    for (int index = 16; index < 64; index++) {
        uint32_t early = words[index - 15];
        uint32_t late = words[index - 2];
        words[index] = words[index - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) + words[index - 7] +
                       (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
    }
    uint32_t a = state[0];
    uint32_t b = state[1];
    uint32_t c = state[2];
    uint32_t d = state[3];
    uint32_t e = state[4];
    uint32_t f = state[5];
    uint32_t g = state[6];
    uint32_t h = state[7];
    for (int round = 0; round < 64; round++) {
        uint32_t choice = (e & f) ^ (~e & g);
        uint32_t majority = (a & b) ^ (a & c) ^ (b & c);
        uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice;
        first += ROUND_CONSTANTS[round] + words[round];
        uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
        h = g;
        g = f;
        f = e;
        e = d + first;
        d = c;
        c = b;
        b = a;
        a = first + second;
    }
    const uint32_t mixed[8] = {a, b, c, d, e, f, g, h};
    for (int index = 0; index < 8; index++) state[index] += mixed[index];
}

void gorgon_sha256(const void *data, size_t size, char digits[SHA256_DIGITS + 1]) {
    uint32_t state[8];
    memcpy(state, INITIAL_STATE, sizeof state);
    const uint8_t *bytes = data;
    size_t rest = size;
    while (rest >= BLOCK) {
        absorb(state, bytes);
        bytes += BLOCK;
        rest -= BLOCK;
    }

    /* The padding is a set bit, zeros, and the length in bits, big-endian. */
    uint8_t tail[2 * BLOCK] = {0};
    memcpy(tail, bytes, rest);
    tail[rest] = 0x80;
    size_t end = rest < BLOCK - LENGTH_BYTES ? BLOCK : 2 * BLOCK;
    for (size_t index = 0; index < LENGTH_BYTES; index++) {
        tail[end - 1 - index] = (uint8_t)(((uint64_t)size * 8) >> (8 * index));
    }
    for (size_t start = 0; start < end; start += BLOCK) absorb(state, tail + start);

    for (int index = 0; index < SHA256_DIGITS; index++) {
        int shift = 28 - 4 * (index % 8);
        digits[index] = "0123456789abcdef"[(state[index / 8] >> shift) & 15];
    }
    digits[SHA256_DIGITS] = '\0';
}
