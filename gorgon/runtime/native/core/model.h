/* An open model, which its sessions share. */
#ifndef GORGON_MODEL_H
#define GORGON_MODEL_H

#include <stdatomic.h>

#include "stepper.h"

struct gorgon_model {
    atomic_int references; /* the caller's handle, and each session */
    Bundle bundle;
    Library library;
    Tensors tensors;
    int32_t threads;
    int32_t token_limit; /* ids from here on are never sampled */

    Lock *turn; /* guards the rest, and what the tensors hold */
    Slots slots;
    Stepper stepper;
};

#endif
