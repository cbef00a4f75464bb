/* A Kalman filter over the logarithm of a step's time at each knot. Neighbouring knots are correlated, so a step of
 * one size teaches about the others, and all share a factor that drifts with the device's load and temperature. */
#include "costs.h"

#include <math.h>
#include <stdlib.h>

/* Typical of a CPU that waits for memory on one row. Too cheap a guess is soon corrected; too dear a one never is. */
static const double PRIOR[KNOTS] = {1.0, 1.03, 1.10, 1.30, 1.80, 3.20};
/* How the logarithms move together on a device that is more bound by arithmetic, by one standard deviation. */
static const double SLOWER_ROWS[KNOTS] = {0, 0.20, 0.42, 0.62, 0.72, 0.76};

/* Variances of logarithms. */
static const double DOUBLING_VARIANCE = 0.15 * 0.15, NOISE_VARIANCE = 0.06 * 0.06;
static const double SHARED_DRIFT = 0.02 * 0.02, SHAPE_DRIFT = 0.003 * 0.003; /* per step */
static const double CONTEXT_DRIFT = 0.1 / 1024; /* a standard deviation per token by which the context changes */
static const double OUTLIER = 2.0;              /* standard deviations; beyond them a step was interrupted */
static const double FORGETTING = 0.001;         /* per step, so that sizes that seemed dear are tried again */
static const double LEVEL_SMOOTHING = 0.05;

/* Returns the knot before `rows`, and how far `rows` is towards the next, or beyond the last. */
static int locate(int32_t rows, double *fraction) {
    int knot = 0;
    while (knot < KNOTS - 2 && rows >= 2 << knot) knot++;
    *fraction = (double)rows / (1 << knot) - 1;
    return knot;
}

double gorgon_step_cost(const Costs *costs, int32_t rows) {
    double fraction;
    int knot = locate(rows > 1 ? rows : 1, &fraction);
    return costs->steps[knot] + fraction * (costs->steps[knot + 1] - costs->steps[knot]);
}

static void add_uncertainty(Costs *costs, double shared, double per_doubling) {
    for (int row = 0; row < KNOTS; row++) {
        for (int column = 0; column < KNOTS; column++) {
            costs->covariance[row][column] += shared + per_doubling * (row < column ? row : column);
        }
    }
}

void gorgon_costs_start(Costs *costs, double level) {
    *costs = (Costs){.level = level};
    for (int knot = 0; knot < KNOTS; knot++) {
        costs->steps[knot] = PRIOR[knot];
        costs->log_seconds[knot] = log(PRIOR[knot]);
        for (int other = 0; other < KNOTS; other++)
            costs->covariance[knot][other] = SLOWER_ROWS[knot] * SLOWER_ROWS[other];
    }
    add_uncertainty(costs, 1.0, DOUBLING_VARIANCE);
}

static void observe(Costs *costs, int32_t rows, double seconds) {
    double fraction, gains[KNOTS];
    int knot = locate(rows, &fraction);
    double before = (1 - fmin(fraction, 1)) * exp(costs->log_seconds[knot]);
    double after = fmin(fraction, 1) * exp(costs->log_seconds[knot + 1]), weight = after / (before + after);
    double error = log(seconds / (before + after));
    if (fraction > 1) error -= log(gorgon_step_cost(costs, rows) / costs->steps[KNOTS - 1]);
    if (!costs->has_scale) { /* it sets the scale, and says nothing of the shape */
        for (int index = 0; index < KNOTS; index++) costs->log_seconds[index] += error;
        return;
    }
    for (int index = 0; index < KNOTS; index++) {
        gains[index] = (1 - weight) * costs->covariance[index][knot] + weight * costs->covariance[index][knot + 1];
    }
    double variance = (1 - weight) * gains[knot] + weight * gains[knot + 1] + NOISE_VARIANCE;
    double bound = OUTLIER * sqrt(variance), believed = fmax(-bound, fmin(error, bound));
    for (int row = 0; row < KNOTS; row++) {
        costs->log_seconds[row] += gains[row] / variance * believed;
        for (int column = 0; column < KNOTS; column++) {
            costs->covariance[row][column] -= gains[row] * gains[column] / variance;
        }
    }
    /* A surprise may be a change of load, which the next step should not blame on its size. */
    add_uncertainty(costs, (error - believed) * (error - believed), 0);
}

void gorgon_costs_record_step(Costs *costs, int32_t rows, int32_t context, double seconds) {
    if (!(seconds > 0)) return;
    double moved = fmin(CONTEXT_DRIFT * abs(context - costs->context), 0.2);
    add_uncertainty(costs, SHARED_DRIFT + 4 * moved * moved, SHAPE_DRIFT + moved * moved / 4);
    observe(costs, rows, seconds);
    costs->context = context;
    costs->has_scale = true;
    for (int knot = 1; knot < KNOTS; knot++) {
        double shape = costs->log_seconds[knot] - costs->log_seconds[0];
        costs->log_seconds[knot] += FORGETTING * (log(PRIOR[knot]) - shape);
        costs->steps[knot] = fmax(exp(shape), costs->steps[knot - 1]);
    }
}

void gorgon_costs_record_level(Costs *costs, int32_t rows, double share) {
    if (!(share > 0 && isfinite(share))) return;
    double error = log(share * gorgon_step_cost(costs, rows) / costs->level);
    double weight = fmax(1.0 / (costs->levels_seen + 2), LEVEL_SMOOTHING), bound = OUTLIER * sqrt(weight);
    costs->level *= exp(weight * fmax(-bound, fmin(error, bound)));
    costs->levels_seen += weight > LEVEL_SMOOTHING;
}
