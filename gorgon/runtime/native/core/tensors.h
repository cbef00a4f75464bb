/* The table of tensors that entry points take, and the host's view of those in gorgon/formats/state.py. */
#ifndef GORGON_TENSORS_H
#define GORGON_TENSORS_H

#include "manifest.h"

enum { MAX_RIVALS = 20 }; /* the likeliest tokens that are reported beside a chosen one */

typedef struct {
    /* By slot. */
    int32_t *tokens, *page_table, *window_table, *state_table, *prompt_length, *length_limit, *stop_count, *stop_ids;
    int32_t *top_k, *seed, *bias_count, *bias_ids, *logprob_count;
    float *temperature, *top_p, *min_p, *repetition_penalty, *presence_penalty, *frequency_penalty, *bias_values;
    /* By batch entry. Steps take turns, so only the first is used. */
    int32_t *batch_slot, *batch_start, *batch_chain, *batch_outputs, *batch_samples, *batch_budget, *batch_draft_start;
    int32_t *accepted_count, *accepted_tokens, *top_tokens;
    float *accepted_logprobs, *top_logprobs;
    /* For the whole step. */
    int32_t *token_limit, *context_size, *use_lookup, *beam_width, *proposals, *row_count, *output_count;
    float *beam_floor, *node_floor, *row_price, *beam_mass, *draft_gain;

    size_t tokens_width, table_width, stops_width; /* of a slot's row */
    size_t top_width;                              /* of an accepted token's */
} State;

typedef struct {
    const Manifest *manifest;
    void **table;
    uint64_t units[ROLES];
    State state;
} Tensors;

/* Reserves `units` of each role but the weights. `tensors` starts zeroed, and is to be closed in any case. */
gorgon_status gorgon_tensors_open(const Manifest *manifest, const char *manifest_path, const void *const *weights,
                                  const uint64_t units[ROLES], Tensors *tensors);
void gorgon_tensors_close(Tensors *tensors);

/* These act on `count` units from `first`, in every tensor of a role. */
gorgon_status gorgon_tensors_commit(const Tensors *tensors, Role role, size_t first, size_t count);
void gorgon_tensors_discard(const Tensors *tensors, Role role, size_t first, size_t count);
void gorgon_tensors_copy(const Tensors *tensors, Role role, size_t source, size_t target);

#endif
