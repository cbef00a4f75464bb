#include "request.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "../core/error.h"

enum { MAX_ID_DIGITS = 9 }; /* so that a token id fits in an int32 */

/* The fields that are read. Both lists end with NULL. */
static const char *const READ[] = {
    "messages",
    "prompt",
    "stream",
    "stream_options",
    "n",
    "max_tokens",
    "max_completion_tokens",
    "n_predict",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
    "repeat_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "stop",
    "ignore_eos",
    "logprobs",
    "top_logprobs",
    NULL,
};
/* These are accepted and dropped, because they cannot change the answer. */
static const char *const IGNORED[] = {
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "cache_prompt",
    "id_slot",
    "timings_per_token",
    "parallel_tool_calls",
    NULL,
};
/* Features that the runtime lacks, with the values that turn them off. */
static const struct {
    const char *name;
    const char *json;
} NEUTRAL[] = {
    {"tools", "[]"},
    {"tool_choice", "\"none\""},
    {"tool_choice", "\"auto\""},
    {"response_format", "{\"type\": \"text\"}"},
    {"echo", "false"},
    {"suffix", "\"\""},
    {"best_of", "1"},
    {"modalities", "[\"text\"]"},
    {"chat_template_kwargs", "{}"},
    {"reasoning_format", "\"none\""},
    {"acceptance", "\"exact\""},
};

gorgon_status gorgon_request_malformed(const char *field, const char *wanted) {
    return gorgon_fail(GORGON_ERROR_ARGUMENT, "%s is malformed; give %s", field, wanted);
}

static bool is_among(const char *name, const char *const *names) {
    for (; *names; names++) {
        if (!strcmp(*names, name)) return true;
    }
    return false;
}

/* Returns whether `given` equals `plain`, but for members that are null. */
static bool matches(const Json *given, const Json *plain) {
    if (!plain || given->kind != plain->kind) return false;
    if (given->kind == JSON_STRING) return given->size == plain->size && !strcmp(given->text, plain->text);
    if (given->kind == JSON_ARRAY) {
        return given->size == plain->size && (!given->size || matches(given->first, plain->first));
    }
    JSON_EACH(member, given) {
        if (member->kind != JSON_NULL && !matches(member, gorgon_json_get(plain, member->key))) return false;
    }
    return given->number == plain->number;
}

static bool is_neutral(const Json *field) {
    bool neutral = field->kind == JSON_NULL;
    for (size_t index = 0; index < COUNT_OF(NEUTRAL) && !neutral; index++) {
        if (strcmp(NEUTRAL[index].name, field->key)) continue;
        JsonDocument plain;
        gorgon_json_parse(NEUTRAL[index].json, strlen(NEUTRAL[index].json), &plain);
        neutral = matches(field, plain.root);
        gorgon_json_free(&plain);
    }
    return neutral;
}

static gorgon_status check_names(const Json *root) {
    JSON_EACH(field, root) {
        if (is_among(field->key, READ) || is_among(field->key, IGNORED)) continue;
        if (is_neutral(field)) continue;
        return gorgon_fail(GORGON_ERROR_ARGUMENT, "%.100s is not supported by the embedded runtime; leave it out",
                           field->key);
    }
    return GORGON_OK;
}

/* These leave `value` as it is if the member is absent. */
static gorgon_status read_flag(const Json *object, const char *name, bool *value) {
    const Json *given = gorgon_json_get(object, name);
    if (given && given->kind != JSON_BOOLEAN) return gorgon_request_malformed(name, "true or false");
    if (given) *value = given->number != 0;
    return GORGON_OK;
}

static gorgon_status read_count(const Json *object, const char *name, int32_t lowest, int32_t *value) {
    const Json *given = gorgon_json_get(object, name);
    if (!given) return GORGON_OK;
    if (given->kind != JSON_INTEGER) return gorgon_request_malformed(name, "an integer");
    TRY(gorgon_check_range(name, given->number, lowest, INFINITY));
    *value = (int32_t)fmin(given->number, INT32_MAX);
    return GORGON_OK;
}

static bool to_float(const Json *given, float *value) {
    if (given->kind != JSON_INTEGER && given->kind != JSON_REAL) return false;
    *value = isnan(given->number) ? NAN : (float)fmax(-FLT_MAX, fmin(given->number, FLT_MAX));
    return true;
}

static gorgon_status read_real(const Json *object, const char *name, float *value) {
    const Json *given = gorgon_json_get(object, name);
    return !given || to_float(given, value) ? GORGON_OK : gorgon_request_malformed(name, "a number");
}

static gorgon_status read_max_tokens(const Json *root, const char *name, gorgon_options *options) {
    const Json *given = gorgon_json_get(root, name);
    bool unlimited = gorgon_json_is(given, JSON_INTEGER) && given->number == -1; /* as llama.cpp has it */
    return unlimited ? GORGON_OK : read_count(root, name, 1, &options->max_tokens);
}

static gorgon_status read_stops(const Json *given, Request *request, gorgon_options *options) {
    if (!given) return GORGON_OK;
    bool listed = given->kind == JSON_ARRAY;
    if (listed) TRY(gorgon_check_range("the number of stop strings", (double)given->size, 0, MAX_STOPS));
    options->stop = request->stops;
    for (const Json *stop = listed ? given->first : given; stop; stop = listed ? stop->next : NULL) {
        if (!gorgon_json_string(stop)) return gorgon_request_malformed("stop", "a string or a list of strings");
        request->stops[options->stop_count++] = stop->text;
    }
    return GORGON_OK;
}

static gorgon_status read_biases(const Json *given, Request *request, gorgon_options *options) {
    static const char WANTED[] = "an object from token ids to numbers";
    if (!given) return GORGON_OK;
    if (given->kind != JSON_OBJECT) return gorgon_request_malformed("logit_bias", WANTED);
    request->biases = calloc(given->size + 1, sizeof *request->biases);
    options->logit_bias = request->biases;
    if (!request->biases) return gorgon_out_of_memory();
    JSON_EACH(member, given) {
        gorgon_bias *bias = &request->biases[options->logit_bias_count++];
        size_t digits = strspn(member->key, "0123456789");
        if (!digits || digits > MAX_ID_DIGITS || member->key[digits] || !to_float(member, &bias->value)) {
            return gorgon_request_malformed("logit_bias", WANTED);
        }
        bias->token = (int32_t)strtol(member->key, NULL, 10);
    }
    return GORGON_OK;
}

static gorgon_status read_options(const gorgon_model *model, const Json *root, Request *request) {
    gorgon_options options = {.size = sizeof options};
    bool ignore_eos = false;
    TRY(gorgon_default_options(model, &options));
    if (isnan(gorgon_text_defaults(model->bundle.text).temperature)) options.temperature = 1; /* OpenAI's default */
    TRY(read_max_tokens(root, "n_predict", &options));
    TRY(read_max_tokens(root, "max_tokens", &options));
    TRY(read_max_tokens(root, "max_completion_tokens", &options));
    TRY(read_count(root, "top_k", -1, &options.top_k));
    TRY(read_real(root, "temperature", &options.temperature));
    TRY(read_real(root, "top_p", &options.top_p));
    TRY(read_real(root, "min_p", &options.min_p));
    TRY(read_real(root, "repeat_penalty", &options.repetition_penalty));
    TRY(read_real(root, "repetition_penalty", &options.repetition_penalty));
    TRY(read_real(root, "presence_penalty", &options.presence_penalty));
    TRY(read_real(root, "frequency_penalty", &options.frequency_penalty));
    TRY(read_flag(root, "ignore_eos", &ignore_eos));
    TRY(read_stops(gorgon_json_get(root, "stop"), request, &options));
    TRY(read_biases(gorgon_json_get(root, "logit_bias"), request, &options));
    const Json *seed = gorgon_json_get(root, "seed");
    if (seed && seed->kind != JSON_INTEGER) return gorgon_request_malformed("seed", "an integer");
    options.seed = seed ? seed->bits : 0;
    options.has_seed = seed != NULL;
    options.ignore_eos = ignore_eos;
    return gorgon_resolve_options(model, &options, &request->options);
}

/* A chat has a flag and a count, and a completion only a count. */
static gorgon_status read_logprobs(const Json *root, Request *request) {
    bool wanted = gorgon_json_get(root, "logprobs");
    int32_t top_count = 0;
    TRY(read_count(root, "top_logprobs", 0, &top_count));
    if (request->is_chat) TRY(read_flag(root, "logprobs", &wanted));
    if (top_count && !(wanted && request->is_chat)) {
        return gorgon_fail(GORGON_ERROR_ARGUMENT, "top_logprobs is for a chat with logprobs set to true; leave it out");
    }
    if (!request->is_chat) TRY(read_count(root, "logprobs", 0, &top_count));
    request->top_count = wanted ? top_count : -1;
    return gorgon_check_range(request->is_chat ? "top_logprobs" : "logprobs", top_count, 0, MAX_TOP_LOGPROBS);
}

gorgon_status gorgon_request_parse(const gorgon_model *model, const char *json, Request *request) {
    if (!gorgon_json_parse(json, strlen(json), &request->document)) {
        if (request->document.out_of_memory) return gorgon_out_of_memory();
        return gorgon_fail(GORGON_ERROR_ARGUMENT, "the request is not JSON in UTF-8; correct it near byte %zu",
                           request->document.stopped_at);
    }
    const Json *root = request->document.root;
    const Json *stream_options = gorgon_json_get(root, "stream_options");
    if (root->kind != JSON_OBJECT) return gorgon_request_malformed("the request", "a JSON object");
    TRY(check_names(root));
    if (stream_options && stream_options->kind != JSON_OBJECT) {
        return gorgon_request_malformed("stream_options", "an object");
    }
    TRY(read_flag(root, "stream", &request->stream));
    TRY(read_flag(stream_options, "include_usage", &request->include_usage));
    request->answers = 1;
    TRY(read_count(root, "n", 1, &request->answers));
    TRY(read_options(model, root, request));
    TRY(gorgon_request_read_prompts(model, request));
    TRY(read_logprobs(root, request));
    if (request->top_count > model->token_limit) request->top_count = model->token_limit;
    return gorgon_check_range("n, times the prompts,", (double)request->answers * request->prompt_count, 1,
                              MAX_CHOICES);
}

void gorgon_request_free(Request *request) {
    for (int32_t index = 0; index < request->prompt_count; index++) free(request->prompts[index].tokens.ids);
    free(request->biases);
    gorgon_json_free(&request->document);
}
