/* Text to token ids and back, from the table that gorgon.packaging.apps.text_export writes into a bundle.
 *
 * A function that can fail returns false or NULL, and describes the failure in `error`. An open table never changes,
 * so any number of threads may use it at once; a stream belongs to one thread at a time. */
#ifndef GORGON_TEXT_H
#define GORGON_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define GORGON_TEXT_FILE "text.bin"

typedef struct GorgonText GorgonText;
typedef struct GorgonTextStream GorgonTextStream;

typedef struct {
    char message[256]; /* one line of UTF-8, ending in NUL */
} GorgonTextError;

/* UTF-8 that may hold NUL, and need not end in it. */
typedef struct {
    const char *bytes;
    size_t size;
} GorgonTextSpan;

typedef struct {
    GorgonTextSpan role;
    GorgonTextSpan content;
} GorgonTextMessage;

/* The caller releases `ids` with free(). It is NULL after a failure, and may be when there are none. */
typedef struct {
    int32_t *ids;
    size_t count;
} GorgonTextIds;

/* The model's generation_config.json. NaN stands for a value that it does not give. */
typedef struct {
    double temperature;
    double top_k;
    double top_p;
    double min_p;
    double repetition_penalty;
} GorgonTextDefaults;

/* Checks the whole table and uses it in place: it must be aligned to 4 bytes, and outlive the result. */
GorgonText *gorgon_text_open(const void *table, size_t size, GorgonTextError *error);
void gorgon_text_close(GorgonText *text);

/* Returns the highest token id plus one. */
int32_t gorgon_text_size(const GorgonText *text);
/* Returns every token that ends an answer, in rising order. A config may name ids beyond gorgon_text_size. */
const int32_t *gorgon_text_stop_ids(const GorgonText *text, size_t *count);
/* Returns the tokens that no answer may hold, in rising order. */
const int32_t *gorgon_text_suppressed_ids(const GorgonText *text, size_t *count);
GorgonTextDefaults gorgon_text_defaults(const GorgonText *text);
bool gorgon_text_has_chat(const GorgonText *text);

/* Encodes raw text, with the special tokens that the tokenizer adds around it. Refuses bytes that are not UTF-8. */
bool gorgon_text_encode(const GorgonText *text, GorgonTextSpan input, GorgonTextIds *ids, GorgonTextError *error);

/* Encodes a chat, ready for the assistant's answer. Only the chat format can put control tokens in it.
 * Some formats insert the date: `now` gives it, and NULL stands for the local time. */
bool gorgon_text_encode_chat(const GorgonText *text, const GorgonTextMessage *messages, size_t count,
                             const struct tm *now, GorgonTextIds *ids, GorgonTextError *error);

/* Returns the bytes that a token adds, maybe part of a character, or NULL if it has no text.
 * They last as long as the table. The `first` of a text may lose a leading space. */
GorgonTextSpan gorgon_text_token_bytes(const GorgonText *text, int32_t id, bool first);

/* Starts the text of one answer, which ends before the first of the `stops`; they are copied.
 * An answer that continues raw text is given that `prompt`, and keeps its leading space. A chat's is given none. */
GorgonTextStream *gorgon_text_stream_open(const GorgonText *text, const int32_t *prompt, size_t prompt_count,
                                          const GorgonTextSpan *stops, size_t stop_count, GorgonTextError *error);
void gorgon_text_stream_close(GorgonTextStream *stream);

/* Takes the next token, of any id, and returns the text that is now safe to send: whole characters, maybe none,
 * followed by a NUL, and valid until the stream's next call. */
GorgonTextSpan gorgon_text_stream_push(GorgonTextStream *stream, int32_t id);
/* Ends the answer and returns the text that was held back. */
GorgonTextSpan gorgon_text_stream_finish(GorgonTextStream *stream);
/* Returns whether a stop string has appeared. From then on the stream returns no more text. */
bool gorgon_text_stream_stopped(const GorgonTextStream *stream);

#endif
