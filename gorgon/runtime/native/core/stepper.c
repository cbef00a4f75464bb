#include "stepper.h"

#include <math.h>

#include "error.h"

enum { BEAM_WIDTH = 3, PROPOSALS = 4, TYPICAL_BACKLOG = 2 };

static int32_t most(int32_t first, int32_t second) { return first > second ? first : second; }
static int32_t least(int32_t first, int32_t second) { return first < second ? first : second; }

static bool speculates(const Stepper *stepper) { return stepper->policy.lookup || stepper->policy.drafter; }
static bool is_planned(const Stepper *stepper) { return speculates(stepper) && !stepper->policy.rows; }

static int32_t tree_rows(const Stepper *stepper) {
    return stepper->policy.rows ? stepper->policy.rows : stepper->tensors->manifest->limits.page;
}

static void call(Stepper *stepper, GorgonEntry entry, int32_t level) {
    const Tensors *tensors = stepper->tensors;
    const int32_t sizes[] = {1, *tensors->state.row_count, *tensors->state.output_count, level};
    if (!stepper->failure)
        stepper->failure = stepper->library->run(stepper->library->pool, entry, tensors->table, sizes);
}

static void write_entry(const State *state, const Slot *slot, int32_t start, int32_t rows, bool samples) {
    *state->batch_slot = slot->index;
    *state->batch_start = start;
    *state->batch_chain = rows;
    *state->batch_outputs = *state->batch_samples = samples;
    *state->batch_budget = 0;
    *state->batch_draft_start = -1;
}

static void set_prices(Stepper *stepper) {
    const State *state = &stepper->tensors->state;
    const Limits *limits = &stepper->tensors->manifest->limits;
    const DraftPolicy *policy = &stepper->policy;
    *state->use_lookup = policy->lookup;
    *state->proposals = least(most(PROPOSALS, policy->rows / 2), limits->proposals);
    *state->beam_width = most(BEAM_WIDTH, policy->rows / 4);
    double floor = 0;
    if (is_planned(stepper)) {
        floor = gorgon_planner_prices(&stepper->planner, limits->rows, state->row_price);
        if (policy->forced) state->row_price[1] = 1e9f; /* one node is verified even at a loss */
    }
    *state->node_floor = policy->forced ? 0 : (float)floor;
    *state->beam_floor = (float)fmax(2 * floor, 0.5 / tree_rows(stepper));
}

static bool should_expand(Stepper *stepper, int32_t level, double score, int32_t backlog) {
    const DraftPolicy *policy = &stepper->policy;
    if (!policy->drafter || !(score > 0) || level >= stepper->tensors->manifest->level_count) return false;
    if (level < most(policy->rows - 1, policy->forced)) return true;
    return is_planned(stepper) && gorgon_worth_expanding(&stepper->planner, level, score, backlog);
}

/* Lets a draft model read the text that it has missed, all but what fits in its first level. */
static void catch_up(Stepper *stepper, Slot *slot) {
    int32_t allowance = stepper->tensors->manifest->limits.rows;
    while (slot->length - slot->drafted > allowance) {
        int32_t rows = least(slot->computed - slot->drafted, allowance);
        write_entry(&stepper->tensors->state, slot, slot->drafted, rows, false);
        call(stepper, stepper->library->plant, 0);
        call(stepper, stepper->library->choose, 0);
        call(stepper, stepper->library->read, 0);
        slot->drafted += rows;
    }
}

static int32_t expand(Stepper *stepper) {
    const State *state = &stepper->tensors->state;
    int32_t level = 0;
    for (double score = *state->output_count; score > 0 && (!level || should_expand(stepper, level, score, 0));) {
        call(stepper, stepper->library->levels[level], level);
        gorgon_planner_record_level(&stepper->planner, level++, score, *state->draft_gain);
        score = *state->beam_mass;
    }
    return level;
}

/* Lays out the target's rows. Returns how many passes the drafter made, and the time of each if that was typical. */
static int32_t draft(Stepper *stepper, Slot *slot, int32_t rows, double *level_seconds) {
    const State *state = &stepper->tensors->state;
    bool reads_text = stepper->tensors->manifest->drafter_reads_text;
    int32_t backlog = reads_text ? slot->computed - slot->drafted : 0;
    set_prices(stepper);
    bool drafting = slot->decoding && should_expand(stepper, 0, 1, backlog);
    if (drafting && reads_text) catch_up(stepper, slot);

    write_entry(state, slot, slot->computed, rows, slot->computed + rows == slot->length);
    if (slot->decoding && speculates(stepper)) *state->batch_budget = tree_rows(stepper) - 1;
    if (drafting && state->length_limit[slot->index] - slot->length > 1 && *state->batch_budget) {
        *state->batch_draft_start = reads_text ? slot->drafted : slot->computed;
        slot->drafted = slot->length;
    }
    call(stepper, stepper->library->plant, 0);
    double began = gorgon_seconds();
    int32_t levels = drafting ? expand(stepper) : 0;
    *level_seconds = levels && backlog <= TYPICAL_BACKLOG ? (gorgon_seconds() - began) / levels : 0;
    call(stepper, stepper->library->choose, 0);
    return levels;
}

gorgon_status gorgon_step(Stepper *stepper, Slot *slot, int32_t rows) {
    const State *state = &stepper->tensors->state;
    const Library *library = stepper->library;
    stepper->failure = 0;
    double level_seconds;
    int32_t levels = draft(stepper, slot, rows, &level_seconds), verified = *state->row_count;
    double began = gorgon_seconds();
    call(stepper, library->verify, 0);
    call(stepper, library->accept, 0);
    call(stepper, library->commit, 0);
    if (stepper->policy.drafter && !stepper->tensors->manifest->drafter_reads_text) call(stepper, library->read, 0);
    double seconds = gorgon_seconds() - began;
    if (stepper->failure) {
        return gorgon_fail(GORGON_ERROR_INTERNAL, "the model's code returned %d; please report this", stepper->failure);
    }
    if (is_planned(stepper) && slot->decoding) {
        gorgon_costs_record_step(&stepper->planner.costs, verified, slot->computed, seconds);
        gorgon_costs_record_level(&stepper->planner.costs, verified, level_seconds / seconds);
        gorgon_planner_record_step(&stepper->planner, verified, levels, *state->accepted_count);
    }
    return GORGON_OK;
}
