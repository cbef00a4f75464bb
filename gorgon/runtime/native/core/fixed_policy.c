#include "fixed_policy.h"

#include <math.h>

#include "fixed_constants.h"

static int32_t most(int32_t first, int32_t second) { return first > second ? first : second; }
static int32_t least(int32_t first, int32_t second) { return first < second ? first : second; }

FixedPolicy gorgon_fixed_policy(const Tensors *tensors, DraftPolicy policy) {
    return (FixedPolicy){.tensors = tensors, .policy = policy, .credit = MOST_CREDIT, .next_pause = SHORTEST_PAUSE};
}

void gorgon_fixed_set_prices(const FixedPolicy *fixed, int32_t context, int32_t rows) {
    const State *state = &fixed->tensors->state;
    const Manifest *manifest = fixed->tensors->manifest;
    const DraftPolicy *policy = &fixed->policy;
    int32_t cheap_rows = most(manifest->limits.rows / ROWS_PER_CHEAP_ROW, 1);
    double price = 0;
    if (policy->rows) {
        *state->beam_floor = (float)(LEAST_BEAM_SCORE / policy->rows);
    } else {
        int32_t load = 1 + context / (CONTEXT_PER_CHEAP_ROW * cheap_rows);
        double beam_floor = manifest->drafter_reads_text ? MODEL_BEAM_FLOOR : HEADS_BEAM_FLOOR;
        price = fmin((double)load / (load + cheap_rows), HIGHEST_PRICE);
        *state->beam_floor = (float)fmin(fmax(2 * price, beam_floor), HIGHEST_PRICE);
    }
    for (int32_t count = 0; count <= manifest->limits.rows; count++) state->row_price[count] = (float)(price * count);
    if (policy->forced) state->row_price[rows] = (float)FORBIDDING_PRICE;
    *state->node_floor = policy->forced ? 0 : (float)price;

    int32_t breadth = policy->rows ? policy->rows : cheap_rows;
    *state->proposals = least(most(breadth / ROWS_PER_PROPOSAL, LEAST_PROPOSALS), manifest->limits.proposals);
    *state->beam_width = most(breadth / ROWS_PER_BEAM_NODE, LEAST_BEAM_WIDTH);
}

bool gorgon_fixed_wants_drafter(const FixedPolicy *fixed, int32_t backlog) {
    return !fixed->policy.rows && !fixed->steps_to_wait && backlog <= LONGEST_BACKLOG;
}

void gorgon_fixed_review(FixedPolicy *fixed, int32_t levels) {
    const State *state = &fixed->tensors->state;
    if (!levels) {
        fixed->steps_to_wait = most(fixed->steps_to_wait - 1, 0);
        return;
    }
    int32_t level_cost = fixed->tensors->manifest->drafter_reads_text ? MODEL_LEVEL_COST : HEADS_LEVEL_COST;
    for (int32_t index = 0; index < *state->accepted_count; index++) {
        if (state->accepted_sources[index] == SOURCE_DRAFTER) fixed->credit += TOKEN_CREDIT;
    }
    fixed->credit -= levels * level_cost;
    if (fixed->credit >= MOST_CREDIT) {
        fixed->credit = MOST_CREDIT;
        fixed->next_pause = SHORTEST_PAUSE;
    } else if (fixed->credit < 0) {
        fixed->credit = PROBE_LEVELS * level_cost;
        fixed->steps_to_wait = fixed->next_pause * level_cost;
        fixed->next_pause = least(2 * fixed->next_pause, LONGEST_PAUSE);
    }
}
