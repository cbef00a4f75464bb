/* Sizes the trees of a library that has no planner: gorgon/runtime/speculation/fixed_policy.py, for one sequence. */
#ifndef GORGON_FIXED_POLICY_H
#define GORGON_FIXED_POLICY_H

#include "policy.h"
#include "tensors.h"

typedef struct {
    const Tensors *tensors;
    DraftPolicy policy;
    int32_t credit;
    int32_t next_pause;
    int32_t steps_to_wait;
} FixedPolicy;

FixedPolicy gorgon_fixed_policy(const Tensors *tensors, DraftPolicy policy);

/* Writes the prices and the breadth of the search, for a step that runs `rows` of a text after `context` tokens. */
void gorgon_fixed_set_prices(const FixedPolicy *fixed, int32_t context, int32_t rows);
/* Says whether the drafter should run in this step, given the tokens that it would have to read first. */
bool gorgon_fixed_wants_drafter(const FixedPolicy *fixed, int32_t backlog);
/* Follows a step in which the drafter ran that many levels. */
void gorgon_fixed_review(FixedPolicy *fixed, int32_t levels);

#endif
