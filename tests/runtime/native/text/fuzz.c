/* A libFuzzer target. An input is a table, then some text. The table's checksum is mended first, so that mutations
 * reach the checks behind it; whatever opens is then used in every way. */
#include <stdlib.h>
#include <string.h>

#include "text.h"

enum { SIZE_WORD = 3, CHECKSUM_WORD, HEADER_WORDS };

static void require(bool condition) {
    if (!condition) abort();
}

static void read_out(GorgonTextSpan piece) { require(strlen(piece.bytes) <= piece.size && !piece.bytes[piece.size]); }

static void stream_and_free(const GorgonText *text, GorgonTextIds ids, GorgonTextSpan input) {
    for (size_t index = 0; index < ids.count; index++)
        require(ids.ids[index] >= 0 && ids.ids[index] < gorgon_text_size(text));
    GorgonTextSpan stops[] = {{"aab", 3}, {input.bytes + input.size / 2, input.size % 7 / 2}};
    GorgonTextStream *stream = gorgon_text_stream_open(text, ids.ids, ids.count / 4, stops, 2, NULL);
    if (stream) {
        for (size_t index = 0; index < input.size; index++)
            read_out(gorgon_text_stream_push(stream, input.bytes[index] * 3));
        for (size_t index = 0; index < ids.count; index++) read_out(gorgon_text_stream_push(stream, ids.ids[index]));
        read_out(gorgon_text_stream_finish(stream));
        read_out(gorgon_text_stream_push(stream, 1));
    }
    gorgon_text_stream_close(stream);
    free(ids.ids);
}

static void use(const GorgonText *text, GorgonTextSpan input) {
    GorgonTextIds ids;
    GorgonTextError error = {""};
    require(gorgon_text_encode(text, input, &ids, &error) || (error.message[0] && !ids.ids));
    stream_and_free(text, ids, input);
    GorgonTextMessage chat[] = {
        {{"system", 6}, {" a<s> ", 6}}, {{"user", 4}, input}, {{"assistant", 9}, input}, {{"user", 4}, {NULL, 0}}};
    size_t skipped = input.size % 2;
    struct tm now = {.tm_year = 130, .tm_mday = 1};
    require(gorgon_text_encode_chat(text, chat + skipped, 4 - skipped, &now, &ids, &error) ||
            (error.message[0] && !ids.ids));
    stream_and_free(text, ids, input);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint32_t count = 0;
    if (size >= 4 * HEADER_WORDS) memcpy(&count, data + 4 * SIZE_WORD, 4);
    bool has_text = count >= HEADER_WORDS && count <= size / 4;
    size_t table_size = has_text ? 4 * (size_t)count : size;
    uint32_t *words = malloc(table_size); /* of the exact size, so that the sanitiser sees any read beyond it */
    memcpy(words, data, table_size);
    if (has_text) {
        words[CHECKSUM_WORD] = 0;
        for (uint32_t index = HEADER_WORDS; index < count; index++)
            words[CHECKSUM_WORD] += words[index] * (2 * (index - HEADER_WORDS) + 1);
    }
    GorgonText *text = gorgon_text_open(words, table_size, NULL);
    if (text) use(text, (GorgonTextSpan){(const char *)data + table_size, size - table_size});
    gorgon_text_close(text);
    free(words);
    return 0;
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

/* Most byte mutations shift the table and are refused at once. These keep it whole, and change words or the text. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    srand(seed);
    uint32_t count = 0;
    if (size >= 4 * HEADER_WORDS) memcpy(&count, data + 4 * SIZE_WORD, 4);
    size_t table_size = 4 * (size_t)count;
    if (count == 0 || table_size >= size || rand() % 8 == 0) return LLVMFuzzerMutate(data, size, max_size);
    if (rand() % 3 == 0)
        return table_size + LLVMFuzzerMutate(data + table_size, size - table_size, max_size - table_size);
    for (int changes = 1 + rand() % 3; changes > 0; changes--) {
        /* The chat format comes last, and has the most to go wrong. */
        uint32_t index = count - 1 - (uint32_t)rand() % (rand() % 2 && count > 1000 ? 1000 : count), word;
        memcpy(&word, data + 4 * index, 4);
        uint32_t choices[] = {word + 1, word - 1, (uint32_t)rand() % 48, (uint32_t)rand() % 300, UINT32_MAX, 1u << 31};
        memcpy(data + 4 * index, &choices[rand() % 6], 4);
    }
    return size;
}
