/* Uses every function of the API from several threads, for the sanitizers to watch. */
#include <gorgon.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { THREADS = 3, TURNS = 12, LONGEST_PROMPT = 400 };

static gorgon_options defaults = {.size = sizeof defaults};
static gorgon_session *sessions[THREADS];
static atomic_int running = THREADS, answered, cancelled;

static void check(gorgon_status status) {
    if (status <= GORGON_CANCELLED) return;
    fprintf(stderr, "%s\n", gorgon_last_error());
    exit(1);
}

static bool read_delta(const gorgon_delta *delta, void *sum) {
    for (size_t index = 0; index <= delta->text_length; index++) *(unsigned *)sum += (unsigned)delta->text[index];
    for (size_t index = 0; index < delta->token_count; index++) *(unsigned *)sum += (unsigned)delta->tokens[index];
    return true;
}

static gorgon_status ask(gorgon_session *session, int turn) {
    char prompt[LONGEST_PROMPT + 1] = {0};
    for (int index = 0; index <= turn * 131 % LONGEST_PROMPT; index++) prompt[index] = "abcab c"[index % 7];
    gorgon_options options = defaults;
    options.max_tokens = 40;
    options.temperature = (float)(turn % 3);
    options.stop = (const char *[]){"never", "é"};
    options.stop_count = 2;
    options.logit_bias = (gorgon_bias[]){{70, 2}, {70, 3}};
    options.logit_bias_count = 2;
    unsigned sum = 0;
    switch (turn % 4) {
        case 0:
            return gorgon_generate(session, prompt, &options, read_delta, &sum);
        case 1:
            return gorgon_chat(session, &(gorgon_message){"user", prompt}, 1, &options, read_delta, &sum);
        case 2:
            return gorgon_request(session, "{\"prompt\": [\"a\", [7]], \"n\": 2, \"max_tokens\": 9}", NULL, NULL);
        default:
            return gorgon_reset(session);
    }
}

static void *converse(void *session) {
    for (int turn = 0; turn < TURNS; turn++) {
        gorgon_status status = ask(session, turn);
        check(status);
        atomic_fetch_add(status ? &cancelled : &answered, 1);
    }
    atomic_fetch_sub(&running, 1);
    return NULL;
}

int main(int count, char **arguments) {
    for (int bundle = 1; bundle < count; bundle++) {
        gorgon_model *model;
        gorgon_model_info info = {.size = sizeof info};
        gorgon_model_options options = {.size = sizeof options, .threads = 2};
        pthread_t threads[THREADS];
        check(gorgon_open(arguments[bundle], &options, &model));
        check(gorgon_get_model_info(model, &info));
        check(gorgon_default_options(model, &defaults));
        for (int index = 0; index < THREADS; index++) check(gorgon_session_open(model, &sessions[index]));
        gorgon_close(model);
        running = THREADS;
        for (int index = 0; index < THREADS; index++) pthread_create(&threads[index], NULL, converse, sessions[index]);
        while (running) {
            gorgon_statistics statistics = {.size = sizeof statistics};
            check(gorgon_get_statistics(sessions[0], &statistics));
            gorgon_cancel(sessions[0]);
            nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
        }
        for (int index = 0; index < THREADS; index++) {
            pthread_join(threads[index], NULL);
            gorgon_session_close(sessions[index]);
        }
    }
    printf("%d %d\n", answered, cancelled);
    return 0;
}
