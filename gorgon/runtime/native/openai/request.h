/* An OpenAI-style request, read from JSON. See gorgon/protocol/requests.py. */
#ifndef GORGON_REQUEST_H
#define GORGON_REQUEST_H

#include "../core/options.h"
#include "../core/session.h"

enum { MAX_CHOICES = 64 }; /* n, times the prompts of a completion */

typedef struct {
    JsonDocument document;
    bool is_chat;
    bool stream;
    bool include_usage;
    int32_t answers;   /* per prompt */
    int32_t top_count; /* of the likeliest tokens to report with each token; -1 for no log-probabilities */
    Prompt prompts[MAX_CHOICES];
    int32_t prompt_count;
    gorgon_options options; /* resolved */
    const char *stops[MAX_STOPS];
    gorgon_bias *biases;
} Request;

/* `request` starts zeroed, and is to be freed whether or not this succeeds. */
gorgon_status gorgon_request_parse(const gorgon_model *model, const char *json, Request *request);
void gorgon_request_free(Request *request);

/* Reads "messages" or "prompt", for gorgon_request_parse. */
gorgon_status gorgon_request_read_prompts(const gorgon_model *model, Request *request);
gorgon_status gorgon_request_malformed(const char *field, const char *wanted);

#endif
