/* Reports an answer's log-probabilities, as gorgon/protocol/tokens.py does. Each token is released with its text, so
 * that the end-of-turn token and those of a stop string are never reported. */
#ifndef GORGON_LOGPROBS_H
#define GORGON_LOGPROBS_H

#include "../core/buffer.h"
#include "../core/session.h"

typedef struct {
    const GorgonText *text;
    GorgonTextStream *stream; /* decodes the tokens without regard to stop strings */
    bool first;               /* no token has had text yet */
    int32_t top_count;
    Buffer tokens;   /* an array of ReportedToken */
    size_t released; /* the tokens whose text the answer has shown */
    size_t written;  /* those of them that are in the JSON already */
    size_t spelled;  /* the characters of all the tokens */
    size_t sent;     /* the characters that the answer has shown */
} LogprobReport;

/* `report` starts zeroed, and is to be closed whether or not this succeeds. */
gorgon_status gorgon_logprobs_open(const GorgonText *text, const Prompt *prompt, int32_t top_count,
                                   LogprobReport *report);
void gorgon_logprobs_close(LogprobReport *report);

/* Adds a delta's tokens, and releases those whose text has been sent. */
void gorgon_logprobs_take(LogprobReport *report, const gorgon_delta *delta, const TokenLogprobs *logprobs);
/* Appends a choice's "logprobs", for the tokens released since the last call. */
void gorgon_logprobs_write(LogprobReport *report, bool is_chat, Buffer *json);

#endif
