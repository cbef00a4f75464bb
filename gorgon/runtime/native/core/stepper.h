/* One step of the one loop, for one sequence: gorgon/runtime/speculation/stepper.py. Callers hold the model's lock. */
#ifndef GORGON_STEPPER_H
#define GORGON_STEPPER_H

#include "library.h"
#include "planner.h"
#include "slots.h"

typedef struct {
    bool lookup, drafter;
    bool forced;  /* draft on every step, whether or not it pays */
    int32_t rows; /* root included; 0 leaves it to the planner */
} DraftPolicy;

typedef struct {
    const Library *library;
    const Tensors *tensors;
    DraftPolicy policy;
    Planner planner;
    int32_t failure; /* the first status other than 0 that an entry point has returned in this step */
} Stepper;

/* Runs `rows` of the slot's tokens. What it samples is in `accepted_count` and `accepted_tokens`. */
gorgon_status gorgon_step(Stepper *stepper, Slot *slot, int32_t rows);

#endif
