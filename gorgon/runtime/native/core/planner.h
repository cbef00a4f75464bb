/* Decides how deep to draft and what a row may cost: gorgon/runtime/speculation/planner.py, for one sequence per step. */
#ifndef GORGON_PLANNER_H
#define GORGON_PLANNER_H

#include "costs.h"
#include "manifest.h"

typedef struct {
    Costs costs;
    double tokens, time;       /* moving averages per step */
    double yields[MAX_LEVELS]; /* tokens that a level adds, per unit of score that it is given */
    int32_t pause, paused;
} Planner;

void gorgon_planner_start(Planner *planner, double level_cost);

/* Writes the price of a step by its row count. Returns the score below which a node cannot pay for its row. */
double gorgon_planner_prices(const Planner *planner, int32_t max_rows, float *prices);
/* Whether to run the drafter on nodes whose scores sum to `score`, after it has read `backlog` tokens. */
bool gorgon_worth_expanding(Planner *planner, int32_t level, double score, int32_t backlog);

void gorgon_planner_record_level(Planner *planner, int32_t level, double score, double gain);
void gorgon_planner_record_step(Planner *planner, int32_t rows, int32_t levels, int32_t tokens);

#endif
