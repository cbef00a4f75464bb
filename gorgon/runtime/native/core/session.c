#include "session.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "options.h"
#include "sized.h"

gorgon_status gorgon_session_open(gorgon_model *model, gorgon_session **result) {
    if (!result) return gorgon_null_argument("session");
    *result = NULL;
    if (!model) return gorgon_null_argument("model");
    TRY(gorgon_check_process(model));
    gorgon_session *session = calloc(1, sizeof *session);
    if (!session) return gorgon_out_of_memory();
    session->statistics_lock = gorgon_lock_create();
    if (!session->statistics_lock) {
        free(session);
        return gorgon_out_of_memory();
    }
    atomic_init(&session->activity, SESSION_IDLE);
    atomic_fetch_add(&model->references, 1);
    session->model = model;
    gorgon_lock(model->turn);
    session->slot = gorgon_slot_take(&model->slots);
    gorgon_unlock(model->turn);
    if (!session->slot) {
        int32_t most = model->slots.plan.sessions;
        gorgon_session_close(session);
        return gorgon_fail(GORGON_ERROR_RESOURCES, "the model has room for %d sessions; close one first", most);
    }
    *result = session;
    return GORGON_OK;
}

void gorgon_session_close(gorgon_session *session) {
    if (!session || gorgon_check_process(session->model) != GORGON_OK) return;
    gorgon_model *model = session->model;
    if (session->slot) {
        gorgon_lock(model->turn);
        gorgon_slot_clear(&model->slots, session->slot);
        session->slot->taken = false;
        gorgon_unlock(model->turn);
    }
    gorgon_lock_destroy(session->statistics_lock);
    free(session);
    gorgon_close(model);
}

void gorgon_session_report(gorgon_session *session, const gorgon_statistics *statistics) {
    gorgon_lock(session->statistics_lock);
    session->statistics = *statistics;
    gorgon_unlock(session->statistics_lock);
}

gorgon_status gorgon_get_statistics(const gorgon_session *session, gorgon_statistics *result) {
    if (!session) return gorgon_null_argument("session");
    TRY(gorgon_check_process(session->model));
    gorgon_lock(session->statistics_lock);
    gorgon_statistics statistics = session->statistics;
    gorgon_unlock(session->statistics_lock);
    size_t first_size = SIZE_THROUGH(gorgon_statistics, steps);
    return gorgon_write_sized("statistics", result, first_size, &statistics, sizeof statistics);
}

gorgon_status gorgon_session_enter(gorgon_session *session) {
    if (!session) return gorgon_null_argument("session");
    TRY(gorgon_check_process(session->model));
    int idle = SESSION_IDLE;
    if (!atomic_compare_exchange_strong(&session->activity, &idle, SESSION_RUNNING)) {
        return gorgon_fail(GORGON_ERROR_BUSY, "the session is in another call; wait for that, or open another session");
    }
    session->logprob_count = 0;
    gorgon_session_report(session, &(gorgon_statistics){0});
    return GORGON_OK;
}

void gorgon_session_leave(gorgon_session *session) { atomic_store(&session->activity, SESSION_IDLE); }

void gorgon_cancel(gorgon_session *session) {
    int running = SESSION_RUNNING;
    if (session) atomic_compare_exchange_strong(&session->activity, &running, SESSION_CANCELLED);
}

gorgon_status gorgon_reset(gorgon_session *session) {
    TRY(gorgon_session_enter(session));
    gorgon_lock(session->model->turn);
    gorgon_slot_clear(&session->model->slots, session->slot);
    gorgon_unlock(session->model->turn);
    gorgon_session_leave(session);
    return GORGON_OK;
}

gorgon_status gorgon_encode_text(const gorgon_model *model, GorgonTextSpan text, Prompt *prompt) {
    GorgonTextError error;
    if (gorgon_text_encode(model->bundle.text, text, &prompt->tokens, &error)) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_ARGUMENT, "%s", error.message);
}

gorgon_status gorgon_encode_chat(const gorgon_model *model, const GorgonTextMessage *messages, size_t count,
                                 Prompt *prompt) {
    GorgonTextError error;
    prompt->is_chat = true;
    if (gorgon_text_encode_chat(model->bundle.text, messages, count, NULL, &prompt->tokens, &error)) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_ARGUMENT, "%s", error.message);
}

gorgon_status gorgon_check_prompt(gorgon_session *session, const Prompt *prompt) {
    const gorgon_model *model = session->model;
    size_t count = prompt->tokens.count;
    if (!count) return gorgon_fail(GORGON_ERROR_ARGUMENT, "the prompt is empty; give at least one token");
    if (count >= (size_t)model->slots.plan.context) {
        int32_t reported = count < INT32_MAX ? (int32_t)count : INT32_MAX;
        gorgon_session_report(session, &(gorgon_statistics){.prompt_tokens = reported});
        return gorgon_fail(GORGON_ERROR_CONTEXT,
                           "the prompt has %zu tokens and the context holds %d, answer included; shorten the prompt",
                           count, model->slots.plan.context);
    }
    for (size_t index = 0; index < count; index++) {
        int32_t token = prompt->tokens.ids[index];
        TRY(gorgon_check_range("a token id", token, 0, model->bundle.manifest.limits.vocabulary - 1));
    }
    return GORGON_OK;
}

static GorgonTextSpan span_of(const char *text) { return (GorgonTextSpan){text, strlen(text)}; }

static gorgon_status encode_messages(const gorgon_model *model, const gorgon_message *messages, size_t count,
                                     Prompt *prompt) {
    if (!count) return gorgon_fail(GORGON_ERROR_ARGUMENT, "there are no messages; give at least one");
    if (!messages) return gorgon_null_argument("messages");
    for (size_t index = 0; index < count; index++) {
        if (!messages[index].role || !messages[index].content) {
            return gorgon_null_argument("a message's role or content");
        }
    }
    GorgonTextMessage *spans = calloc(count, sizeof *spans);
    if (!spans) return gorgon_out_of_memory();
    for (size_t index = 0; index < count; index++) {
        spans[index] = (GorgonTextMessage){span_of(messages[index].role), span_of(messages[index].content)};
    }
    gorgon_status status = gorgon_encode_chat(model, spans, count, prompt);
    free(spans);
    return status;
}

/* Answers `text`, or if that is NULL the messages. */
static gorgon_status serve(gorgon_session *session, const char *text, const gorgon_message *messages, size_t count,
                           const gorgon_options *given, gorgon_delta_callback callback, void *user_data) {
    TRY(gorgon_session_enter(session));
    double began = gorgon_seconds();
    const gorgon_model *model = session->model;
    gorgon_options options;
    Prompt prompt = {0};
    gorgon_status status = gorgon_resolve_options(model, given, &options);
    if (status == GORGON_OK) {
        status =
            text ? gorgon_encode_text(model, span_of(text), &prompt) : encode_messages(model, messages, count, &prompt);
    }
    if (status == GORGON_OK) status = gorgon_check_prompt(session, &prompt);
    if (status == GORGON_OK) status = gorgon_answer(session, &prompt, &options, began, callback, user_data);
    free(prompt.tokens.ids);
    gorgon_session_leave(session);
    return status;
}

gorgon_status gorgon_generate(gorgon_session *session, const char *prompt, const gorgon_options *options,
                              gorgon_delta_callback callback, void *user_data) {
    return prompt ? serve(session, prompt, NULL, 0, options, callback, user_data) : gorgon_null_argument("prompt");
}

gorgon_status gorgon_chat(gorgon_session *session, const gorgon_message *messages, size_t message_count,
                          const gorgon_options *options, gorgon_delta_callback callback, void *user_data) {
    return serve(session, NULL, messages, message_count, options, callback, user_data);
}
