/* Time has a price in tokens: the rate that recent steps achieved. Work is done if the tokens that it is expected to
 * add exceed the price of its time. */
#include "planner.h"

#include <math.h>

static const double SMOOTHING = 0.05;
static const double DEEPER_LEVELS = 1.3; /* a level is worth more than its own nodes, since it opens the next */
static const double PROBE_SHARE = 0.02;  /* of the time, for a paused draft model's reading */
static const double PAYBACK_STEPS = 32;  /* within which a draft model must earn back reading the text so far */
enum { FIRST_PAUSE = 8, LONGEST_PAUSE = 64, FLOOR_ROWS = 8 };

void gorgon_planner_start(Planner *planner, double level_cost) {
    *planner = (Planner){.tokens = 1, .time = 1, .pause = FIRST_PAUSE};
    gorgon_costs_start(&planner->costs, level_cost);
    for (int level = 0; level < MAX_LEVELS; level++) planner->yields[level] = 0.5;
}

static double rate(const Planner *planner) { return planner->tokens / planner->time; }

double gorgon_planner_prices(const Planner *planner, int32_t max_rows, float *prices) {
    for (int32_t rows = 0; rows <= max_rows; rows++) {
        prices[rows] = (float)(rate(planner) * gorgon_step_cost(&planner->costs, rows));
    }
    int32_t extra = max_rows - 1 < FLOOR_ROWS ? max_rows - 1 : FLOOR_ROWS;
    return fmax((prices[1 + extra] - prices[1]) / fmax(extra, 1) * 0.8, 0.01);
}

bool gorgon_worth_expanding(Planner *planner, int32_t level, double score, int32_t backlog) {
    const Costs *costs = &planner->costs;
    double *yields = planner->yields;
    double reading = backlog * costs->level * (gorgon_step_cost(costs, 32) - gorgon_step_cost(costs, 31));
    if (score * yields[level] * DEEPER_LEVELS > rate(planner) * (costs->level + reading / PAYBACK_STEPS)) {
        if (!level) planner->pause = FIRST_PAUSE;
        return true;
    }
    if (level) {
        yields[level] += SMOOTHING / 4 * (yields[level - 1] - yields[level]);
        return false;
    }
    /* A drafter that does not pay is tried now and then, the more rarely the dearer it is. */
    if (++planner->paused < fmax(planner->pause * fmax(1, 20 * costs->level), reading / PROBE_SHARE)) return false;
    planner->paused = 0;
    if (planner->pause < LONGEST_PAUSE) planner->pause *= 2;
    return true;
}

void gorgon_planner_record_level(Planner *planner, int32_t level, double score, double gain) {
    /* Quick to rise, so that one good probe brings a paused drafter back. */
    double found = gain / score, weight = !level && found > 4 * planner->yields[0] ? 0.25 : 3 * SMOOTHING;
    planner->yields[level] += weight * (found - planner->yields[level]);
}

void gorgon_planner_record_step(Planner *planner, int32_t rows, int32_t levels, int32_t tokens) {
    /* A run of lookup hits, during which the drafter added nothing, has ended. */
    if (tokens == 1 && planner->tokens > 2 && planner->paused < planner->pause) planner->paused = planner->pause;
    double time = gorgon_step_cost(&planner->costs, rows) + planner->costs.level * levels;
    planner->tokens += SMOOTHING * (tokens - planner->tokens);
    planner->time += SMOOTHING * (time - planner->time);
}
