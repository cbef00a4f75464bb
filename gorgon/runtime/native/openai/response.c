/* Answers a request's choices one after another, in the JSON of gorgon/protocol. */
#include <string.h>
#include <time.h>

#include "../core/buffer.h"
#include "../core/sized.h"
#include "logprobs.h"
#include "request.h"

typedef struct {
    gorgon_session *session;
    const Request *request;
    gorgon_json_callback callback;
    void *user_data;
    unsigned long long id;
    long long created;
    Buffer json;
    Buffer text;          /* of the current choice, unless it is streamed */
    LogprobReport report; /* open if log-probabilities are wanted */
    int32_t choice;
    bool opened; /* a chat's role has been given */
    gorgon_finish finish;
    gorgon_statistics total;
} Response;

static void put(Response *response, const char *json) { gorgon_append(&response->json, json, strlen(json)); }

static void put_string(Response *response, const char *bytes, size_t size) {
    gorgon_append_json_string(&response->json, bytes, size);
}

static const char *object_name(const Request *request) {
    if (!request->is_chat) return "text_completion";
    return request->stream ? "chat.completion.chunk" : "chat.completion";
}

/* Writes a response or a chunk up to the opening of its list of choices. */
static void begin_message(Response *response) {
    const Request *request = response->request;
    const char *name = response->session->model->bundle.manifest.model;
    const char *object = object_name(request);
    gorgon_buffer_clear(&response->json);
    gorgon_append_format(&response->json, "{\"id\":\"%scmpl-%016llx\",\"object\":\"%s\",\"created\":%lld,\"model\":",
                         request->is_chat ? "chat" : "", response->id, object, response->created);
    put_string(response, name, strlen(name));
    put(response, ",\"choices\":[");
}

static bool has_logprobs(const Response *response) { return response->report.released > response->report.written; }

static void put_choice(Response *response, const char *text, size_t size, gorgon_finish finish) {
    static const char *const REASONS[] = {"null", "\"stop\"", "\"length\""};
    const Request *request = response->request;
    gorgon_append_format(&response->json, "{\"index\":%d,", response->choice);
    if (request->is_chat) {
        put(response, request->stream ? "\"delta\":{" : "\"message\":{");
        if (!response->opened) put(response, "\"role\":\"assistant\",");
    }
    if (text) {
        put(response, request->is_chat ? "\"content\":" : "\"text\":");
        put_string(response, text, size);
    }
    if (request->is_chat) put(response, "}");
    put(response, ",\"logprobs\":");
    bool is_due = !request->stream || (response->opened && has_logprobs(response));
    if (response->report.stream && is_due) {
        gorgon_logprobs_write(&response->report, request->is_chat, &response->json);
    } else {
        put(response, "null");
    }
    gorgon_append_format(&response->json, ",\"finish_reason\":%s}", REASONS[finish]);
    response->opened = true;
}

static void put_usage(Response *response) {
    const gorgon_statistics *total = &response->total;
    gorgon_append_format(&response->json,
                         ",\"usage\":{\"prompt_tokens\":%d,\"completion_tokens\":%d,\"total_tokens\":%d,"
                         "\"prompt_tokens_details\":{\"cached_tokens\":%d}}",
                         total->prompt_tokens, total->generated_tokens, total->prompt_tokens + total->generated_tokens,
                         total->cached_tokens);
}

/* Closes the message and hands it to the callback. Returns whether to go on. */
static bool send(Response *response) {
    put(response, "}");
    if (response->json.failed) return false;
    return !response->callback || response->callback(response->json.bytes, response->json.size, response->user_data);
}

static bool send_chunk(Response *response, const char *text, size_t size, gorgon_finish finish) {
    begin_message(response);
    put_choice(response, text, size, finish);
    put(response, response->request->include_usage ? "],\"usage\":null" : "]");
    return send(response);
}

static bool stream_delta(Response *response, const gorgon_delta *delta) {
    bool has_news = delta->text_length || has_logprobs(response);
    if (!response->request->is_chat) {
        return !(has_news || delta->finish) || send_chunk(response, delta->text, delta->text_length, delta->finish);
    }
    /* A chat's role and its finish reason each have a chunk of their own. */
    if (!response->opened && !send_chunk(response, "", 0, GORGON_FINISH_NONE)) return false;
    if (has_news && !send_chunk(response, delta->text, delta->text_length, GORGON_FINISH_NONE)) return false;
    return !delta->finish || send_chunk(response, NULL, 0, delta->finish);
}

static bool take_delta(const gorgon_delta *delta, void *user_data) {
    Response *response = user_data;
    if (response->report.stream) gorgon_logprobs_take(&response->report, delta, response->session->logprobs);
    response->json.failed |= response->report.tokens.failed;
    if (response->request->stream) return stream_delta(response, delta);
    gorgon_append(&response->text, delta->text, delta->text_length);
    response->finish = delta->finish;
    return !response->text.failed;
}

/* The `n` choices of a prompt count it once. */
static void add_statistics(Response *response, bool counts_prompt) {
    const gorgon_statistics *latest = &response->session->statistics;
    gorgon_statistics *total = &response->total;
    total->prefill_seconds += latest->prefill_seconds;
    total->decode_seconds += latest->decode_seconds;
    total->prompt_tokens += counts_prompt ? latest->prompt_tokens : 0;
    total->cached_tokens += counts_prompt ? latest->cached_tokens : 0;
    total->generated_tokens += latest->generated_tokens;
    total->steps += latest->steps;
    gorgon_session_report(response->session, total);
}

static gorgon_status answer_choice(Response *response, double began) {
    const Request *request = response->request;
    int32_t number = response->choice % request->answers;
    gorgon_options options = request->options;
    options.seed += (uint64_t)number;
    response->opened = !request->is_chat;
    gorgon_buffer_clear(&response->text);
    const Prompt *prompt = &request->prompts[response->choice / request->answers];
    gorgon_logprobs_close(&response->report);
    if (request->top_count >= 0) {
        TRY(gorgon_logprobs_open(response->session->model->bundle.text, prompt, request->top_count, &response->report));
    }
    response->session->logprob_count = request->top_count + 1;
    gorgon_status status = gorgon_answer(response->session, prompt, &options, began, take_delta, response);
    add_statistics(response, number == 0);
    if (status == GORGON_OK && !request->stream) {
        put(response, response->choice ? "," : "");
        put_choice(response, response->text.bytes, response->text.size, response->finish);
    }
    return status;
}

static gorgon_status respond(Response *response, double began) {
    const Request *request = response->request;
    for (int32_t index = 0; index < request->prompt_count; index++) {
        TRY(gorgon_check_prompt(response->session, &request->prompts[index]));
    }
    if (!request->stream) begin_message(response);
    for (; response->choice < request->prompt_count * request->answers; response->choice++) {
        TRY(answer_choice(response, response->choice ? gorgon_seconds() : began));
    }
    if (request->stream && !request->include_usage) return GORGON_OK;
    if (request->stream) begin_message(response);
    put(response, "]");
    put_usage(response);
    return send(response) ? GORGON_OK : gorgon_cancelled();
}

gorgon_status gorgon_request(gorgon_session *session, const char *json, gorgon_json_callback callback,
                             void *user_data) {
    if (!json) return gorgon_null_argument("json");
    TRY(gorgon_session_enter(session));
    double began = gorgon_seconds();
    Request request = {0};
    Response response = {.session = session, .request = &request, .callback = callback, .user_data = user_data};
    response.id = gorgon_random();
    response.created = (long long)time(NULL);
    gorgon_status status = gorgon_request_parse(session->model, json, &request);
    if (status == GORGON_OK) status = respond(&response, began);
    if (response.json.failed || response.text.failed) status = gorgon_out_of_memory();
    gorgon_buffer_free(&response.json);
    gorgon_buffer_free(&response.text);
    gorgon_logprobs_close(&response.report);
    gorgon_request_free(&request);
    gorgon_session_leave(session);
    return status;
}
