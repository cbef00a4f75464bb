/* The decoding loop of one answer. It holds the model's lock for a step at a time, so sessions take turns. */
#include <string.h>

#include "buffer.h"
#include "options.h"
#include "session.h"

typedef struct {
    gorgon_session *session;
    const gorgon_options *options;
    GorgonTextStream *stream;
    Buffer text;
    gorgon_statistics statistics;
    double began;
    int32_t tokens[MAX_LEVELS + 1]; /* those of the latest step */
    int32_t count;
    bool at_limit; /* of max_tokens or of the context */
} Answer;

gorgon_status gorgon_cancelled(void) { return gorgon_fail(GORGON_CANCELLED, "the call was cancelled"); }

static gorgon_status open_stream(Answer *answer, const Prompt *prompt) {
    const gorgon_options *options = answer->options;
    GorgonTextSpan stops[MAX_STOPS];
    GorgonTextIds continued = prompt->is_chat ? (GorgonTextIds){0} : prompt->tokens;
    GorgonTextError error;
    for (size_t index = 0; index < options->stop_count; index++) {
        stops[index] = (GorgonTextSpan){options->stop[index], strlen(options->stop[index])};
    }
    answer->stream = gorgon_text_stream_open(answer->session->model->bundle.text, continued.ids, continued.count, stops,
                                             options->stop_count, &error);
    return answer->stream ? GORGON_OK : gorgon_fail(GORGON_ERROR_ARGUMENT, "%s", error.message);
}

static void copy_logprobs(gorgon_session *session) {
    const State *state = &session->model->tensors.state;
    for (int32_t index = 0; index < *state->accepted_count; index++) {
        TokenLogprobs *logprobs = &session->logprobs[index];
        const int32_t *top_tokens = state->top_tokens + (size_t)index * state->widths.logprobs;
        const float *top_logprobs = state->top_logprobs + (size_t)index * state->widths.logprobs;
        logprobs->chosen = (Logprob){state->accepted_tokens[index], state->accepted_logprobs[index]};
        for (int32_t rank = 0; rank < session->logprob_count - 1; rank++) {
            logprobs->top[rank] = (Logprob){top_tokens[rank], top_logprobs[rank]};
        }
    }
}

/* Runs one step. The caller holds the model's lock. */
static gorgon_status step(Answer *answer) {
    gorgon_model *model = answer->session->model;
    const State *state = &model->tensors.state;
    Slot *slot = answer->session->slot;
    int32_t rows;
    if (atomic_load(&answer->session->activity) == SESSION_CANCELLED) return gorgon_cancelled();
    TRY(gorgon_slot_prepare(&model->slots, slot, &rows));
    TRY(gorgon_step(&model->stepper, slot, rows));
    answer->count = *state->accepted_count;
    memcpy(answer->tokens, state->accepted_tokens, (size_t)answer->count * sizeof *answer->tokens);
    if (answer->session->logprob_count) copy_logprobs(answer->session);
    gorgon_slot_advance(&model->slots, slot, rows, answer->count);
    answer->at_limit = slot->length >= state->length_limit[slot->index];
    return GORGON_OK;
}

static void append(Answer *answer, GorgonTextSpan text) { gorgon_append(&answer->text, text.bytes, text.size); }

/* Returns the step's tokens and their text, as far as they belong to the answer. */
static gorgon_delta read_step(Answer *answer) {
    gorgon_delta delta = {.size = sizeof delta, .tokens = answer->tokens};
    gorgon_buffer_clear(&answer->text);
    while (!delta.finish && delta.token_count < (size_t)answer->count) {
        int32_t token = answer->tokens[delta.token_count++];
        bool ends = !answer->options->ignore_eos && gorgon_is_end_token(answer->session->model->bundle.text, token);
        if (!ends) append(answer, gorgon_text_stream_push(answer->stream, token));
        if (ends || gorgon_text_stream_stopped(answer->stream)) delta.finish = GORGON_FINISH_STOP;
    }
    if (!delta.finish && answer->at_limit) delta.finish = GORGON_FINISH_LENGTH;
    if (delta.finish) append(answer, gorgon_text_stream_finish(answer->stream));
    delta.text = answer->text.bytes;
    delta.text_length = answer->text.size;
    return delta;
}

static void count_step(Answer *answer, const gorgon_delta *delta) {
    gorgon_statistics *statistics = &answer->statistics;
    double elapsed = gorgon_seconds() - answer->began;
    if (statistics->generated_tokens) {
        statistics->steps++;
        statistics->decode_seconds = elapsed - statistics->prefill_seconds;
    } else {
        statistics->prefill_seconds = elapsed;
    }
    statistics->generated_tokens += (int32_t)delta->token_count;
    gorgon_session_report(answer->session, statistics);
}

static gorgon_status run(Answer *answer, gorgon_delta_callback callback, void *user_data) {
    Lock *turn = answer->session->model->turn;
    for (;;) {
        gorgon_lock(turn);
        gorgon_status status = step(answer);
        gorgon_unlock(turn);
        if (status != GORGON_OK) return status;
        if (!answer->count) continue; /* a chunk of the prefill */
        gorgon_delta delta = read_step(answer);
        if (answer->text.failed) return gorgon_out_of_memory();
        count_step(answer, &delta);
        bool wanted = !callback || callback(&delta, user_data);
        TRY(gorgon_check_process(answer->session->model)); /* the callback may have forked */
        if (!wanted) return gorgon_cancelled();
        if (delta.finish) return GORGON_OK;
    }
}

gorgon_status gorgon_answer(gorgon_session *session, const Prompt *prompt, const gorgon_options *options, double began,
                            gorgon_delta_callback callback, void *user_data) {
    gorgon_model *model = session->model;
    Slot *slot = session->slot;
    Answer answer = {.session = session, .options = options, .began = began};
    TRY(gorgon_check_process(model)); /* a request's callback may have forked after an earlier choice */
    TRY(open_stream(&answer, prompt));
    gorgon_lock(model->turn);
    gorgon_slot_begin(&model->slots, slot, prompt->tokens.ids, (int32_t)prompt->tokens.count);
    gorgon_configure(model, slot, options);
    model->tensors.state.logprob_count[slot->index] = session->logprob_count;
    answer.statistics = (gorgon_statistics){.prompt_tokens = slot->length, .cached_tokens = slot->computed};
    gorgon_unlock(model->turn);
    gorgon_session_report(session, &answer.statistics);

    gorgon_status status = run(&answer, callback, user_data);

    if (gorgon_check_process(model) == GORGON_OK) {
        gorgon_lock(model->turn);
        if (status == GORGON_ERROR_RESOURCES || status == GORGON_ERROR_INTERNAL) gorgon_slot_clear(&model->slots, slot);
        slot->answering = false;
        gorgon_unlock(model->turn);
    }
    gorgon_text_stream_close(answer.stream);
    gorgon_buffer_free(&answer.text);
    return status;
}
