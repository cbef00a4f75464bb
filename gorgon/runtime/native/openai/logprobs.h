/* An answer's log-probabilities: gorgon/protocol/tokens.py. Each token is released with its text, so that the
 * end-of-turn token and those of a stop string are never reported. */
#ifndef GORGON_TOKEN_LOG_H
#define GORGON_TOKEN_LOG_H

#include "../core/buffer.h"
#include "../core/session.h"

typedef struct {
    const GorgonText *text;
    GorgonTextStream *stream;
    bool first;
    int32_t rivals;
    Buffer entries;
    size_t written, released; /* entries */
    size_t spelled, sent;     /* characters */
} TokenLog;

/* `log` starts zeroed, and is to be closed whether or not this succeeds. */
gorgon_status gorgon_token_log_open(const GorgonText *text, const Prompt *prompt, int32_t rivals, TokenLog *log);
void gorgon_token_log_close(TokenLog *log);

void gorgon_token_log_take(TokenLog *log, const gorgon_delta *delta, const Scores *scores);
/* Appends a choice's "logprobs", for the tokens released since the last call. */
void gorgon_token_log_write(TokenLog *log, bool is_chat, Buffer *json);

#endif
