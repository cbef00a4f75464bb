#include "logprobs.h"

#include <math.h>
#include <string.h>

#include "../core/options.h"
#include "../core/unicode.h"
#include "../text/table.h"

static const double IMPOSSIBLE = -9999; /* JSON has no infinity; this is OpenAI's stand-in */

typedef struct {
    TokenLogprobs logprobs;
    size_t offset; /* of the first character that it completes */
    size_t length; /* in characters */
    bool first;    /* of a text, and so perhaps without its leading space */
} ReportedToken;

typedef void (*TokenWriter)(const LogprobReport *report, const ReportedToken *token, Buffer *json);

gorgon_status gorgon_logprobs_open(const GorgonText *text, const Prompt *prompt, int32_t top_count,
                                   LogprobReport *report) {
    GorgonTextIds continued = prompt->is_chat ? (GorgonTextIds){0} : prompt->tokens;
    GorgonTextError error;
    *report = (LogprobReport){.text = text, .first = prompt->is_chat, .top_count = top_count};
    report->stream = gorgon_text_stream_open(text, continued.ids, continued.count, NULL, 0, &error);
    return report->stream ? GORGON_OK : gorgon_out_of_memory();
}

void gorgon_logprobs_close(LogprobReport *report) {
    if (report->stream) gorgon_text_stream_close(report->stream);
    gorgon_buffer_free(&report->tokens);
    *report = (LogprobReport){0};
}

static GorgonTextSpan added_token(const GorgonText *text, int32_t id) {
    for (GtSectionName section = GT_ADDED; section <= GT_ADDED_NORMAL; section++) {
        for (uint32_t index = 0; index < gt_rows(text, section); index++) {
            GtAddedToken added = gt_added_token(text, section, index);
            if (added.id == (uint32_t)id && !(added.flags & GT_ALIAS)) return added.text;
        }
    }
    return (GorgonTextSpan){0};
}

static size_t characters(const char *bytes, size_t size) {
    size_t count = 0;
    for (size_t at = 0; at < size; at++) {
        if ((bytes[at] & 0xC0) != 0x80) count++;
    }
    return count;
}

static const ReportedToken *token_at(const LogprobReport *report, size_t index) {
    return (const ReportedToken *)report->tokens.bytes + index;
}

/* Returns whether the answer has shown the token's text. A stop string may cut its last token short. */
static bool is_sent(const LogprobReport *report, const ReportedToken *token, bool finished) {
    if (finished) return report->spelled <= report->sent || token->offset < report->sent;
    size_t length = token->length ? token->length : 1; /* a part of a character waits for the whole */
    return token->offset + length <= report->sent;
}

void gorgon_logprobs_take(LogprobReport *report, const gorgon_delta *delta, const TokenLogprobs *logprobs) {
    size_t count = delta->token_count;
    if (delta->finish == GORGON_FINISH_STOP && gorgon_is_end_token(report->text, delta->tokens[count - 1])) count--;
    for (size_t index = 0; index < count; index++) {
        GorgonTextSpan text = gorgon_text_stream_push(report->stream, delta->tokens[index]);
        ReportedToken token = {logprobs[index], report->spelled, characters(text.bytes, text.size), report->first};
        gorgon_append(&report->tokens, (const char *)&token, sizeof token);
        report->spelled += token.length;
        if (gorgon_text_token_bytes(report->text, delta->tokens[index], false).bytes) report->first = false;
    }
    report->sent += characters(delta->text, delta->text_length);
    size_t total = report->tokens.size / sizeof(ReportedToken);
    while (report->released < total && is_sent(report, token_at(report, report->released), delta->finish)) {
        report->released++;
    }
}

static void put(Buffer *json, const char *text) { gorgon_append(json, text, strlen(text)); }

/* Writes a token's name, in which bytes that are not whole characters appear as \xNN. */
static void put_name(GorgonTextSpan spelling, Buffer *json) {
    Buffer name = {0};
    for (size_t at = 0; at < spelling.size;) {
        size_t length = gorgon_utf8_length(spelling.bytes + at, spelling.size - at);
        gorgon_append(&name, spelling.bytes + at, length);
        if (!length) gorgon_append_format(&name, "\\x%02x", (unsigned char)spelling.bytes[at]);
        at += length ? length : 1;
    }
    gorgon_append_json_string(json, name.bytes, name.size);
    json->failed |= name.failed;
    gorgon_buffer_free(&name);
}

/* Writes it as an integer and an exponent, since the locale may have another decimal point. */
static void put_logprob(float logprob, Buffer *json) {
    gorgon_append_format(json, "%.0fe-9", 1e9 * (isfinite(logprob) ? logprob : IMPOSSIBLE));
}

static GorgonTextSpan name_of(const LogprobReport *report, const ReportedToken *token, Logprob logprob) {
    GorgonTextSpan spelling = gorgon_text_token_bytes(report->text, logprob.token, token->first);
    return spelling.bytes ? spelling : added_token(report->text, logprob.token);
}

/* Writes a token's object, and leaves it open. */
static void put_chat_logprob(const LogprobReport *report, const ReportedToken *token, Logprob logprob, Buffer *json) {
    GorgonTextSpan spelling = gorgon_text_token_bytes(report->text, logprob.token, token->first);
    put(json, "{\"token\":");
    put_name(name_of(report, token, logprob), json);
    put(json, ",\"logprob\":");
    put_logprob(logprob.logprob, json);
    put(json, ",\"bytes\":[");
    for (size_t at = 0; at < spelling.size; at++) {
        gorgon_append_format(json, "%s%d", at ? "," : "", (unsigned char)spelling.bytes[at]);
    }
    put(json, "]");
}

static void put_chat_token(const LogprobReport *report, const ReportedToken *token, Buffer *json) {
    put_chat_logprob(report, token, token->logprobs.chosen, json);
    put(json, ",\"top_logprobs\":[");
    for (int32_t rank = 0; rank < report->top_count; rank++) {
        put(json, rank ? "," : "");
        put_chat_logprob(report, token, token->logprobs.top[rank], json);
        put(json, "}");
    }
    put(json, "]}");
}

static bool same_spelling(GorgonTextSpan first, GorgonTextSpan second) {
    return first.size == second.size && (!first.size || !memcmp(first.bytes, second.bytes, first.size));
}

/* Writes the likeliest tokens and then the chosen one as an object, with each name once. */
static void put_top_logprobs(const LogprobReport *report, const ReportedToken *token, Buffer *json) {
    const Logprob *top = token->logprobs.top;
    for (int32_t rank = 0; rank <= report->top_count; rank++) {
        Logprob logprob = rank < report->top_count ? top[rank] : token->logprobs.chosen;
        GorgonTextSpan spelling = name_of(report, token, logprob);
        int32_t earlier = 0;
        while (earlier < rank && !same_spelling(name_of(report, token, top[earlier]), spelling)) earlier++;
        if (earlier < rank) continue;
        put(json, rank ? "," : "{");
        put_name(spelling, json);
        put(json, ":");
        put_logprob(logprob.logprob, json);
    }
    put(json, "}");
}

static void put_chosen_name(const LogprobReport *report, const ReportedToken *token, Buffer *json) {
    put_name(name_of(report, token, token->logprobs.chosen), json);
}

static void put_chosen_logprob(const LogprobReport *report, const ReportedToken *token, Buffer *json) {
    (void)report;
    put_logprob(token->logprobs.chosen.logprob, json);
}

static void put_offset(const LogprobReport *report, const ReportedToken *token, Buffer *json) {
    (void)report;
    gorgon_append_format(json, "%zu", token->offset);
}

static void put_list(const LogprobReport *report, const char *opening, TokenWriter put_token, Buffer *json) {
    put(json, opening);
    for (size_t index = report->written; index < report->released; index++) {
        put(json, index > report->written ? "," : "");
        put_token(report, token_at(report, index), json);
    }
    put(json, "]");
}

void gorgon_logprobs_write(LogprobReport *report, bool is_chat, Buffer *json) {
    if (is_chat) {
        put_list(report, "{\"content\":[", put_chat_token, json);
    } else {
        put_list(report, "{\"tokens\":[", put_chosen_name, json);
        put_list(report, ",\"token_logprobs\":[", put_chosen_logprob, json);
        put_list(report, ",\"top_logprobs\":[", put_top_logprobs, json);
        put_list(report, ",\"text_offset\":[", put_offset, json);
    }
    put(json, "}");
    report->written = report->released;
}
