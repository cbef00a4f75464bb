/* Learns what rows and drafting cost on this device from the steps that run anyway, so that nothing delays the first.
 * Costs are in blocks of a one-row step. Ratios hold up better than times when the device's load changes. */
#ifndef GORGON_COSTS_H
#define GORGON_COSTS_H

#include <stdbool.h>
#include <stdint.h>

enum { KNOTS = 6 }; /* steps of 1, 2, 4 ... 32 rows */

typedef struct {
    double log_seconds[KNOTS], covariance[KNOTS][KNOTS];
    double steps[KNOTS]; /* never falling */
    double level;        /* one pass of the drafter */
    int32_t context, levels_seen;
    bool has_scale;
} Costs;

/* `level` is a first guess. */
void gorgon_costs_start(Costs *costs, double level);
double gorgon_step_cost(const Costs *costs, int32_t rows);

void gorgon_costs_record_step(Costs *costs, int32_t rows, int32_t context, double seconds);
/* `share` is the pass's time over that of the step of `rows` which followed. */
void gorgon_costs_record_level(Costs *costs, int32_t rows, double share);

#endif
