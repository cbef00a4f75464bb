#include "logprobs.h"

#include <math.h>
#include <string.h>

#include "../core/options.h"
#include "../text/table.h"
#include "../core/unicode.h"

static const double IMPOSSIBLE = -9999; /* JSON has no infinity; this is OpenAI's stand-in */

typedef struct {
    Scores scores;
    size_t offset, length; /* of the characters that it completes */
    bool first;            /* of a text, and so perhaps without its leading space */
} Entry;

typedef void (*EntryWriter)(const TokenLog *log, const Entry *entry, Buffer *json);

gorgon_status gorgon_token_log_open(const GorgonText *text, const Prompt *prompt, int32_t rivals, TokenLog *log) {
    GorgonTextIds continued = prompt->is_chat ? (GorgonTextIds){0} : prompt->tokens;
    GorgonTextError error;
    *log = (TokenLog){.text = text, .first = prompt->is_chat, .rivals = rivals};
    log->stream = gorgon_text_stream_open(text, continued.ids, continued.count, NULL, 0, &error);
    return log->stream ? GORGON_OK : gorgon_out_of_memory();
}

void gorgon_token_log_close(TokenLog *log) {
    if (log->stream) gorgon_text_stream_close(log->stream);
    gorgon_buffer_free(&log->entries);
    *log = (TokenLog){0};
}

static GorgonTextSpan added_token(const GorgonText *text, int32_t id) {
    for (GtSectionName section = GT_ADDED; section <= GT_ADDED_NORMAL; section++) {
        for (uint32_t index = 0; index < gt_rows(text, section); index++) {
            const uint32_t *row = gt_row(text, section, index);
            if (row[1] == (uint32_t)id && !(row[2] & GT_ALIAS)) return gt_string(text, row[0]);
        }
    }
    return (GorgonTextSpan){0};
}

static size_t characters(const char *bytes, size_t size) {
    size_t count = 0;
    while (size--) count += (bytes[size] & 0xC0) != 0x80;
    return count;
}

static const Entry *entry_at(const TokenLog *log, size_t index) { return (const Entry *)log->entries.bytes + index; }

void gorgon_token_log_take(TokenLog *log, const gorgon_delta *delta, const Scores *scores) {
    size_t count = delta->token_count;
    count -= delta->finish == GORGON_FINISH_STOP && gorgon_is_end_token(log->text, delta->tokens[count - 1]);
    for (size_t index = 0; index < count; index++) {
        GorgonTextSpan text = gorgon_text_stream_push(log->stream, delta->tokens[index]);
        Entry entry = {scores[index], log->spelled, characters(text.bytes, text.size), log->first};
        gorgon_append(&log->entries, (const char *)&entry, sizeof entry);
        log->spelled += entry.length;
        log->first &= !gorgon_text_token_bytes(log->text, delta->tokens[index], false).bytes;
    }
    log->sent += characters(delta->text, delta->text_length);
    for (; log->released < log->entries.size / sizeof(Entry); log->released++) {
        const Entry *entry = entry_at(log, log->released);
        bool is_sent = delta->finish ? log->spelled <= log->sent || entry->offset < log->sent
                                     : entry->offset + (entry->length ? entry->length : 1) <= log->sent;
        if (!is_sent) break;
    }
}

static void put(Buffer *json, const char *text) { gorgon_append(json, text, strlen(text)); }

/* Bytes that are not whole characters appear as \xNN. */
static void put_name(GorgonTextSpan spelling, Buffer *json) {
    Buffer name = {0};
    for (size_t at = 0, length; at < spelling.size; at += length ? length : 1) {
        length = gorgon_utf8_length(spelling.bytes + at, spelling.size - at);
        gorgon_append(&name, spelling.bytes + at, length);
        if (!length) gorgon_append_format(&name, "\\x%02x", (unsigned char)spelling.bytes[at]);
    }
    gorgon_append_json_string(json, name.bytes, name.size);
    json->failed |= name.failed;
    gorgon_buffer_free(&name);
}

/* As an integer and an exponent, since the locale may have another decimal point. */
static void put_logprob(float logprob, Buffer *json) {
    gorgon_append_format(json, "%.0fe-9", 1e9 * (isfinite(logprob) ? logprob : IMPOSSIBLE));
}

static GorgonTextSpan name_of(const TokenLog *log, const Entry *entry, Score score) {
    GorgonTextSpan spelling = gorgon_text_token_bytes(log->text, score.token, entry->first);
    return spelling.bytes ? spelling : added_token(log->text, score.token);
}

/* Leaves the object open. */
static void put_chat_score(const TokenLog *log, const Entry *entry, Score score, Buffer *json) {
    GorgonTextSpan spelling = gorgon_text_token_bytes(log->text, score.token, entry->first);
    put(json, "{\"token\":");
    put_name(name_of(log, entry, score), json);
    put(json, ",\"logprob\":");
    put_logprob(score.logprob, json);
    put(json, ",\"bytes\":[");
    for (size_t at = 0; at < spelling.size; at++) {
        gorgon_append_format(json, "%s%d", at ? "," : "", (unsigned char)spelling.bytes[at]);
    }
    put(json, "]");
}

static void put_chat_entry(const TokenLog *log, const Entry *entry, Buffer *json) {
    put_chat_score(log, entry, entry->scores.chosen, json);
    put(json, ",\"top_logprobs\":[");
    for (int32_t rank = 0; rank < log->rivals; rank++) {
        put(json, rank ? "," : "");
        put_chat_score(log, entry, entry->scores.rivals[rank], json);
        put(json, "}");
    }
    put(json, "]}");
}

static bool same_spelling(GorgonTextSpan first, GorgonTextSpan second) {
    return first.size == second.size && (!first.size || !memcmp(first.bytes, second.bytes, first.size));
}

/* The rivals and then the chosen token, each name once. */
static void put_rivals(const TokenLog *log, const Entry *entry, Buffer *json) {
    const Score *rivals = entry->scores.rivals;
    for (int32_t rank = 0; rank <= log->rivals; rank++) {
        Score score = rank < log->rivals ? rivals[rank] : entry->scores.chosen;
        GorgonTextSpan spelling = name_of(log, entry, score);
        int32_t earlier = 0;
        while (earlier < rank && !same_spelling(name_of(log, entry, rivals[earlier]), spelling)) earlier++;
        if (earlier < rank) continue;
        put(json, rank ? "," : "{");
        put_name(spelling, json);
        put(json, ":");
        put_logprob(score.logprob, json);
    }
    put(json, "}");
}

static void put_chosen_name(const TokenLog *log, const Entry *entry, Buffer *json) {
    put_name(name_of(log, entry, entry->scores.chosen), json);
}

static void put_chosen_logprob(const TokenLog *log, const Entry *entry, Buffer *json) {
    (void)log;
    put_logprob(entry->scores.chosen.logprob, json);
}

static void put_offset(const TokenLog *log, const Entry *entry, Buffer *json) {
    (void)log;
    gorgon_append_format(json, "%zu", entry->offset);
}

static void put_list(const TokenLog *log, const char *opening, EntryWriter put_entry, Buffer *json) {
    put(json, opening);
    for (size_t index = log->written; index < log->released; index++) {
        put(json, index > log->written ? "," : "");
        put_entry(log, entry_at(log, index), json);
    }
    put(json, "]");
}

void gorgon_token_log_write(TokenLog *log, bool is_chat, Buffer *json) {
    if (is_chat) {
        put_list(log, "{\"content\":[", put_chat_entry, json);
    } else {
        put_list(log, "{\"tokens\":[", put_chosen_name, json);
        put_list(log, ",\"token_logprobs\":[", put_chosen_logprob, json);
        put_list(log, ",\"top_logprobs\":[", put_rivals, json);
        put_list(log, ",\"text_offset\":[", put_offset, json);
    }
    put(json, "}");
    log->written = log->released;
}
