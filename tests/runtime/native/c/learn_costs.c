/* Reads lines of "rows seconds level_seconds", and prints the costs learnt from them. */
#include <stdio.h>

#include "core/costs.h"

int main(void) {
    Costs costs;
    gorgon_costs_start(&costs, 0.05);
    int rows;
    for (double seconds, level_seconds; scanf("%d %lf %lf", &rows, &seconds, &level_seconds) == 3;) {
        gorgon_costs_record_step(&costs, rows, 100, seconds);
        gorgon_costs_record_level(&costs, rows, level_seconds / seconds);
    }
    for (rows = 1; rows <= 64; rows++) printf("%f ", gorgon_step_cost(&costs, rows));
    printf("%f", costs.level);
    return 0;
}
