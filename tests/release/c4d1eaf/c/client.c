/* A program written for the gorgon.h beside it. It calls every function, and sets or reads every field in use.
 *
 * Usage: client BUNDLE TEXT. It makes the requests of answers.py, and prints one line for each thing that it found. */
#include <gorgon.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, __LINE__)

/* The word after a struct shows a runtime that writes past the size that this header gives it. */
#define GUARD UINT64_C(0x5afe5afe5afe5afe)
#define GUARDED(type, name) \
    struct {                \
        type value;         \
        uint64_t guard;     \
    } name = {{.size = sizeof(type)}, GUARD}

enum { GREEDY_TOKENS = 40, SAMPLED_TOKENS = 48, CONTEXT = 400, VOCABULARY = 258, BUFFER = 4096 };

_Static_assert(GORGON_ERROR_DEVICE == 4 && GORGON_ERROR_INTERNAL == 8, "the two errors that are not provoked below");

typedef struct {
    char text[BUFFER];
    size_t text_length;
    int32_t tokens[SAMPLED_TOKENS];
    size_t token_count;
    gorgon_finish finish;
} Answer;

static void check(bool holds, const char *condition, int line) {
    if (holds) return;
    fprintf(stderr, "client.c:%d: %s is false; the last error is \"%s\"\n", line, condition, gorgon_last_error());
    exit(1);
}

static bool collect(const gorgon_delta *delta, void *user_data) {
    Answer *answer = user_data;
    CHECK(delta->size >= sizeof *delta && answer->finish == GORGON_FINISH_NONE);
    CHECK(answer->text_length + delta->text_length < BUFFER);
    CHECK(answer->token_count + delta->token_count <= SAMPLED_TOKENS);
    memcpy(answer->text + answer->text_length, delta->text, delta->text_length);
    memcpy(answer->tokens + answer->token_count, delta->tokens, delta->token_count * sizeof *delta->tokens);
    answer->text_length += delta->text_length;
    answer->token_count += delta->token_count;
    answer->finish = delta->finish;
    return true;
}

static bool cancel(const gorgon_delta *delta, void *session) {
    (void)delta;
    CHECK(gorgon_reset(session) == GORGON_ERROR_BUSY);
    gorgon_cancel(session);
    return true;
}

static bool print_response(const char *json, size_t length, void *name) {
    printf("%s %.*s\n", (const char *)name, (int)length, json);
    return true;
}

static void print_tokens(const Answer *answer) {
    for (size_t index = 0; index < answer->token_count; index++) printf(" %d", answer->tokens[index]);
    printf("\n");
}

static gorgon_options default_options(const gorgon_model *model) {
    GUARDED(gorgon_options, options);
    CHECK(gorgon_default_options(model, &options.value) == GORGON_OK && options.guard == GUARD);
    CHECK(options.value.size == sizeof(gorgon_options));
    CHECK(options.value.temperature == 0 && options.value.top_p == 1 && options.value.repetition_penalty == 1);
    return options.value;
}

static gorgon_options greedy_options(const gorgon_model *model) {
    gorgon_options options = default_options(model);
    options.max_tokens = GREEDY_TOKENS;
    options.ignore_eos = 1;
    return options;
}

static gorgon_model_info model_info(const gorgon_model *model) {
    GUARDED(gorgon_model_info, info);
    CHECK(gorgon_get_model_info(model, &info.value) == GORGON_OK && info.guard == GUARD);
    return info.value;
}

static gorgon_statistics statistics(const gorgon_session *session) {
    GUARDED(gorgon_statistics, found);
    CHECK(gorgon_get_statistics(session, &found.value) == GORGON_OK && found.guard == GUARD);
    return found.value;
}

/* Prints the greedy answer of a freshly opened model, and its steps. */
static void continue_text(const char *bundle, const char *text, const char *name,
                          const gorgon_model_options *settings) {
    gorgon_model *model;
    gorgon_session *session;
    CHECK(gorgon_open(bundle, settings, &model) == GORGON_OK);
    CHECK(gorgon_session_open(model, &session) == GORGON_OK);
    gorgon_options options = greedy_options(model);
    gorgon_close(model); /* the session keeps it alive */

    Answer answer = {0};
    CHECK(gorgon_generate(session, text, &options, collect, &answer) == GORGON_OK);
    CHECK(answer.finish == GORGON_FINISH_LENGTH);
    gorgon_statistics found = statistics(session);
    CHECK(found.prompt_tokens == (int32_t)strlen(text) && found.cached_tokens == 0);
    CHECK(found.generated_tokens == GREEDY_TOKENS && found.prefill_seconds > 0 && found.decode_seconds > 0);
    printf("%s_steps %d\n%s_tokens", name, found.steps, name);
    print_tokens(&answer);
    gorgon_session_close(session);
}

static void sample_chat(const gorgon_model *model, gorgon_session *session, const char *text) {
    char system[BUFFER];
    snprintf(system, sizeof system, "%s%s%s", text, text, text);
    const gorgon_message messages[] = {{.role = "system", .content = system}, {.role = "user", .content = text}};
    const gorgon_bias biases[] = {{.token = 40, .value = 4.0f}, {.token = 67, .value = -3.0f}};
    const char *const stops[] = {"never said"};

    gorgon_options options = default_options(model);
    options.stop = stops;
    options.stop_count = 1;
    options.logit_bias = biases;
    options.logit_bias_count = 2;
    options.seed = 5;
    options.max_tokens = SAMPLED_TOKENS;
    options.top_k = 12;
    options.temperature = 1.5f;
    options.top_p = 0.9f;
    options.min_p = 0.02f;
    options.repetition_penalty = 1.1f;
    options.presence_penalty = 0.25f;
    options.frequency_penalty = 0.125f;
    options.has_seed = 1;
    options.ignore_eos = 1;

    Answer answer = {0};
    CHECK(gorgon_chat(session, messages, 2, &options, collect, &answer) == GORGON_OK);
    printf("sampled");
    print_tokens(&answer);

    CHECK(gorgon_chat(session, messages, 2, &options, NULL, NULL) == GORGON_OK);
    CHECK(statistics(session).cached_tokens > 0);
    CHECK(gorgon_reset(session) == GORGON_OK);
    CHECK(gorgon_chat(session, messages, 2, &options, NULL, NULL) == GORGON_OK);
    CHECK(statistics(session).cached_tokens == 0);
}

/* Prints the greedy answer as text and as JSON, and stops it at its own sixth to eighth characters. */
static void read_as_text(const gorgon_model *model, gorgon_session *session, const char *text) {
    gorgon_options options = greedy_options(model);
    Answer whole = {0};
    CHECK(gorgon_generate(session, text, &options, collect, &whole) == GORGON_OK);
    printf("text %s\n", whole.text);

    char request[BUFFER];
    snprintf(request, sizeof request, "{\"prompt\": \"%s\", \"temperature\": 0, \"max_tokens\": %d}", text,
             GREEDY_TOKENS);
    CHECK(gorgon_request(session, request, print_response, "response") == GORGON_OK);

    const char stop[] = {whole.text[5], whole.text[6], whole.text[7], '\0'};
    const char *const stops[] = {stop};
    options.stop = stops;
    options.stop_count = 1;
    Answer stopped = {0};
    CHECK(gorgon_generate(session, text, &options, collect, &stopped) == GORGON_OK);
    CHECK(stopped.finish == GORGON_FINISH_STOP && stopped.text_length == 5);
}

static void provoke_errors(const gorgon_model *model, gorgon_session *session, const char *text) {
    gorgon_options options = greedy_options(model);
    CHECK(gorgon_generate(session, text, &options, cancel, session) == GORGON_CANCELLED);
    CHECK(gorgon_request(session, "{", print_response, "unexpected") == GORGON_ERROR_ARGUMENT);

    char too_long[CONTEXT + 1] = {0};
    memset(too_long, 'a', CONTEXT);
    CHECK(gorgon_generate(session, too_long, NULL, NULL, NULL) == GORGON_ERROR_CONTEXT);
    CHECK(statistics(session).prompt_tokens == CONTEXT);

    gorgon_model *missing;
    CHECK(gorgon_open("no such bundle", NULL, &missing) == GORGON_ERROR_BUNDLE && !missing);
    CHECK(strstr(gorgon_last_error(), "no such bundle") != NULL);
}

int main(int count, char **arguments) {
    CHECK(count == 3);
    const char *bundle = arguments[1];
    const char *text = arguments[2];
    CHECK(strchr(gorgon_version(), '.') != NULL);

    gorgon_model_options settings = {
        .size = sizeof settings,
        .max_memory = 1,
        .threads = 3,
        .context_size = CONTEXT,
        .speculation = GORGON_SPECULATION_AUTO,
        .draft_rows = 7,
    };
    gorgon_model *model;
    CHECK(gorgon_open(bundle, &settings, &model) == GORGON_ERROR_RESOURCES);
    settings.max_memory = 256 << 20;
    CHECK(gorgon_open(bundle, &settings, &model) == GORGON_OK);

    gorgon_model_info info = model_info(model);
    CHECK(*info.name && info.quantization[0] == 'q' && info.max_sessions > 1);
    CHECK(info.context_size == CONTEXT && info.vocabulary_size == VOCABULARY && info.threads == 3);
    printf("isa %s\ndrafter %s\n", info.isa, info.drafter);
    bool has_drafter = *info.drafter;

    gorgon_session *session;
    CHECK(gorgon_session_open(model, &session) == GORGON_OK);
    provoke_errors(model, session, text);
    sample_chat(model, session, text);
    if (has_drafter) read_as_text(model, session, text); /* the other models write random bytes */
    gorgon_session_close(session);
    gorgon_close(model);

    continue_text(bundle, text, "default", NULL);
    settings = (gorgon_model_options){.size = sizeof settings, .speculation = GORGON_SPECULATION_OFF};
    continue_text(bundle, text, "off", &settings);
    /* With the largest tree, lookup saves all the steps that it can. */
    settings.draft_rows = 64;
    settings.speculation = GORGON_SPECULATION_LOOKUP;
    continue_text(bundle, text, "lookup", &settings);
    settings.speculation = GORGON_SPECULATION_DRAFTER;
    if (has_drafter) continue_text(bundle, text, "drafter", &settings);
    return 0;
}
