/* One conversation with a model: its slot, and the call that it is serving. */
#ifndef GORGON_SESSION_H
#define GORGON_SESSION_H

#include "model.h"

typedef enum { SESSION_IDLE, SESSION_RUNNING, SESSION_CANCELLED } Activity;

typedef struct {
    int32_t token;
    float logprob;
} Logprob;

typedef struct {
    Logprob chosen;
    Logprob top[MAX_TOP_LOGPROBS]; /* the likeliest tokens at its position, best first */
} TokenLogprobs;

struct gorgon_session {
    gorgon_model *model;
    Slot *slot;
    atomic_int activity;
    Lock *statistics_lock;
    gorgon_statistics statistics;
    int32_t logprob_count;                  /* 0, or one more than the top tokens that the call wants */
    TokenLogprobs logprobs[MAX_LEVELS + 1]; /* then, those of its latest delta's tokens */
};

typedef struct {
    GorgonTextIds tokens;
    bool is_chat;
} Prompt;

/* Every call that uses a session's slot runs between these. */
gorgon_status gorgon_session_enter(gorgon_session *session);
void gorgon_session_leave(gorgon_session *session);
/* Publishes statistics for gorgon_get_statistics. */
void gorgon_session_report(gorgon_session *session, const gorgon_statistics *statistics);

/* These tokenise a prompt. The caller frees its ids. */
gorgon_status gorgon_encode_text(const gorgon_model *model, GorgonTextSpan text, Prompt *prompt);
gorgon_status gorgon_encode_chat(const gorgon_model *model, const GorgonTextMessage *messages, size_t count,
                                 Prompt *prompt);
/* Fails unless the ids are the model's, and leave room in the context for an answer. */
gorgon_status gorgon_check_prompt(gorgon_session *session, const Prompt *prompt);

/* Steps until the answer to a checked prompt ends, with resolved options. Its time is counted from `began`. */
gorgon_status gorgon_answer(gorgon_session *session, const Prompt *prompt, const gorgon_options *options, double began,
                            gorgon_delta_callback callback, void *user_data);
gorgon_status gorgon_cancelled(void);

#endif
