/* One step of the one loop, for one sequence: gorgon/runtime/speculation/stepper.py. Callers hold the model's lock. */
#ifndef GORGON_STEPPER_H
#define GORGON_STEPPER_H

#include "fixed_policy.h"
#include "library.h"
#include "slots.h"

/* Who sizes the draft trees. */
typedef enum { SIZER_NONE, SIZER_PLANNER, SIZER_FIXED } Sizer;

typedef struct {
    const Library *library;
    const Tensors *tensors;
    DraftPolicy policy;
    Sizer sizer;
    FixedPolicy fixed; /* only for SIZER_FIXED */
    int32_t failure;   /* the first status other than 0 that an entry point has returned in this step */
} Stepper;

gorgon_status gorgon_stepper_start(const Library *library, const Tensors *tensors, DraftPolicy policy,
                                   Stepper *stepper);

/* Runs `rows` of the slot's tokens. What it samples is in `accepted_count` and `accepted_tokens`. */
gorgon_status gorgon_step(Stepper *stepper, Slot *slot, int32_t rows);

#endif
