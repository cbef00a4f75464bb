/* Turns tokens into text as they arrive, holding back only what a later token could still change. */
#include <stdlib.h>
#include <string.h>

#include "template.h"

enum { MAX_PENDING_BYTES = 3 }; /* of an incomplete character */
static const char REPLACEMENT[] = "\xEF\xBF\xBD";

/* A stop string, matched by Knuth-Morris-Pratt so that no text is searched twice. */
typedef struct {
    char *bytes;
    uint32_t *fallbacks; /* by index: the longest start of the stop string that also ends there */
    size_t size;
    size_t matched;
} Stop;

struct GorgonTextStream {
    const GorgonText *text;
    bool first;
    bool stopped;
    char *undecoded; /* the pending bytes, with room for a token's */
    size_t undecoded_size;
    char *held; /* text, with room for a token's */
    bool *hidden; /* for each held byte: whether it spells a special token, for the stop strings alone */
    size_t held_size;
    char *released; /* what the latest call returned */
    size_t stop_count;
    Stop stops[];
};

/* Returns how many of the stop string's bytes match after one more byte of text. */
static size_t advance(const Stop *stop, size_t matched, char byte) {
    while (matched > 0 && (matched == stop->size || stop->bytes[matched] != byte)) {
        matched = stop->fallbacks[matched - 1];
    }
    return matched + (stop->bytes[matched] == byte);
}

static bool add_stop(GtTask *task, GorgonTextStream *stream, GtSpan span) {
    if (!gt_accept_text(task, &span, "a stop string")) return false;
    if (span.size == 0) return true;
    Stop *stop = &stream->stops[stream->stop_count++];
    *stop = (Stop){malloc(span.size), calloc(span.size, sizeof(uint32_t)), span.size, 0};
    if (!stop->bytes || !stop->fallbacks) return gt_out_of_memory(task);
    memcpy(stop->bytes, span.bytes, span.size);
    for (size_t index = 1; index < span.size; index++) {
        stop->fallbacks[index] = (uint32_t)advance(stop, stop->fallbacks[index - 1], span.bytes[index]);
    }
    return true;
}

static bool make_room(GtTask *task, GorgonTextStream *stream) {
    size_t longest_stop = 0;
    size_t undecoded = MAX_PENDING_BYTES + stream->text->longest_token;
    for (size_t index = 0; index < stream->stop_count; index++) {
        if (stream->stops[index].size > longest_stop) longest_stop = stream->stops[index].size;
    }
    if (undecoded > SIZE_MAX / 8) return gt_out_of_memory(task);
    /* A special token that is spelled out is no longer than a stop string. */
    size_t room = 2 * longest_stop + undecoded * strlen(REPLACEMENT) + 1;
    stream->undecoded = malloc(undecoded);
    stream->held = malloc(room);
    stream->hidden = malloc(room * sizeof *stream->hidden);
    stream->released = malloc(room);
    return (stream->undecoded && stream->held && stream->hidden && stream->released) || gt_out_of_memory(task);
}

static void hold(GorgonTextStream *stream, GtSpan span, bool hidden) {
    for (size_t index = 0; index < span.size; index++) {
        stream->held[stream->held_size] = span.bytes[index];
        stream->hidden[stream->held_size++] = hidden;
    }
}

/* Python's decoder also waits on two bytes of a surrogate, though no third can mend them. */
static bool may_grow(GtSpan rest, size_t good) {
    return good == rest.size ||
           (rest.size == 2 && (uint8_t)rest.bytes[0] == 0xED && ((uint8_t)rest.bytes[1] & 0xE0) == 0xA0);
}

static void decode_bytes(GorgonTextStream *stream, bool final) {
    GtSpan rest = {stream->undecoded, stream->undecoded_size};
    while (rest.size > 0) {
        bool whole;
        size_t good = gt_scan_character(rest, &whole);
        if (!whole && !final && may_grow(rest, good)) break;
        GtSpan character = whole ? gt_slice(rest, 0, good) : (GtSpan){REPLACEMENT, strlen(REPLACEMENT)};
        hold(stream, character, false);
        rest = gt_slice(rest, good ? good : 1, rest.size);
    }
    memmove(stream->undecoded, rest.bytes, rest.size);
    stream->undecoded_size = rest.size;
}

GorgonTextSpan gorgon_text_token_bytes(const GorgonText *text, int32_t id, bool first) {
    bool is_known = id >= 0 && id < gorgon_text_size(text);
    uint32_t string = is_known ? gt_row(text, GT_TOKENS, (uint32_t)id)[first] : GT_NONE;
    return string == GT_NONE ? (GtSpan){NULL, 0} : gt_string(text, string);
}

static void decode_token(GorgonTextStream *stream, int32_t id) {
    GtSpan piece = gorgon_text_token_bytes(stream->text, id, stream->first);
    if (!piece.bytes) return;
    memcpy(stream->undecoded + stream->undecoded_size, piece.bytes, piece.size);
    stream->undecoded_size += piece.size;
    stream->first = false;
    decode_bytes(stream, false);
}

static bool is_in_a_stop(const GorgonTextStream *stream, GtSpan span) {
    for (const Stop *stop = stream->stops; stop < stream->stops + stream->stop_count; stop++) {
        for (size_t start = 0; start + span.size <= stop->size; start++) {
            if (!memcmp(stop->bytes + start, span.bytes, span.size)) return true;
        }
    }
    return false;
}

/* A special token has no text, but a stop string that spells it out still matches it. */
static void hold_special(GorgonTextStream *stream, int32_t id) {
    for (uint32_t row = 0; stream->stop_count && row < gt_rows(stream->text, GT_CONTROLS); row++) {
        if (gt_row(stream->text, GT_CONTROLS, row)[1] != (uint32_t)id) continue;
        GtSpan spelling = gt_control_text(stream->text, row);
        if (is_in_a_stop(stream, spelling)) hold(stream, spelling, true);
        return;
    }
}

/* The prompt may end inside a character that the answer completes. */
static void follow_prompt(GorgonTextStream *stream, const int32_t *prompt, size_t count) {
    size_t start = count;
    for (int found = 0; start > 0 && found < MAX_PENDING_BYTES;) {
        start--;
        if (gorgon_text_token_bytes(stream->text, prompt[start], false).bytes) found++;
    }
    for (; start < count; start++) {
        decode_token(stream, prompt[start]);
        stream->held_size = 0;
    }
}

/* Returns the held text that no stop string can still claim. Its first `searched` bytes have been matched already. */
static GtSpan release(GorgonTextStream *stream, size_t searched, bool final) {
    size_t size = stream->held_size;
    size_t stop_at = size;
    size_t unfinished = 0;
    for (Stop *stop = stream->stops; stop < stream->stops + stream->stop_count; stop++) {
        for (size_t position = searched; position < size; position++) {
            stop->matched = advance(stop, stop->matched, stream->held[position]);
            if (stop->matched == stop->size && position + 1 - stop->size < stop_at) stop_at = position + 1 - stop->size;
        }
        if (final) stop->matched = 0;
        if (stop->matched > unfinished) unfinished = stop->matched;
    }
    stream->stopped = stop_at < size;
    size_t safe = stream->stopped ? stop_at : size - unfinished;
    size_t released = 0;
    for (size_t position = 0; position < safe; position++) {
        if (!stream->hidden[position]) stream->released[released++] = stream->held[position];
    }
    stream->released[released] = '\0';
    stream->held_size = size - safe;
    if (safe > 0) {
        memmove(stream->held, stream->held + safe, stream->held_size);
        memmove(stream->hidden, stream->hidden + safe, stream->held_size * sizeof *stream->hidden);
    }
    return (GtSpan){stream->released, released};
}

GorgonTextStream *gorgon_text_stream_open(const GorgonText *text, const int32_t *prompt, size_t prompt_count,
                                          const GorgonTextSpan *stops, size_t stop_count, GorgonTextError *error) {
    GtTask task = {.error = error};
    bool fits = stop_count < SIZE_MAX / 2 / sizeof(Stop);
    GorgonTextStream *stream = fits ? calloc(1, sizeof *stream + stop_count * sizeof(Stop)) : NULL;
    if (!stream) {
        gt_out_of_memory(&task);
        return NULL;
    }
    stream->text = text;
    stream->first = true;
    for (size_t index = 0; index < stop_count && !task.failed; index++) add_stop(&task, stream, stops[index]);
    if (task.failed || !make_room(&task, stream)) {
        gorgon_text_stream_close(stream);
        return NULL;
    }
    follow_prompt(stream, prompt, prompt_count);
    return stream;
}

void gorgon_text_stream_close(GorgonTextStream *stream) {
    if (!stream) return;
    for (size_t index = 0; index < stream->stop_count; index++) {
        free(stream->stops[index].bytes);
        free(stream->stops[index].fallbacks);
    }
    free(stream->undecoded);
    free(stream->held);
    free(stream->hidden);
    free(stream->released);
    free(stream);
}

GorgonTextSpan gorgon_text_stream_push(GorgonTextStream *stream, int32_t id) {
    if (stream->stopped) return (GtSpan){"", 0};
    size_t searched = stream->held_size;
    if (gorgon_text_token_bytes(stream->text, id, false).bytes) decode_token(stream, id);
    else hold_special(stream, id);
    return release(stream, searched, false);
}

GorgonTextSpan gorgon_text_stream_finish(GorgonTextStream *stream) {
    if (stream->stopped) return (GtSpan){"", 0};
    size_t searched = stream->held_size;
    decode_bytes(stream, true);
    return release(stream, searched, true);
}

bool gorgon_text_stream_stopped(const GorgonTextStream *stream) { return stream->stopped; }
