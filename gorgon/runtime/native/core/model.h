/* An open model, which its sessions share. */
#ifndef GORGON_MODEL_H
#define GORGON_MODEL_H

#include <stdatomic.h>

#include "stepper.h"

struct gorgon_model {
    atomic_int references; /* the caller's handle, and each session */
    int64_t process;       /* which has its threads */
    Bundle bundle;
    Library library;
    Tensors tensors;
    int32_t threads;
    int32_t token_limit; /* ids from here on are never sampled */

    Lock *turn; /* guards the rest, and what the tensors hold */
    Slots slots;
    Stepper stepper;
};

/* Fails in a forked child, where the model's threads are gone and its locks may be held for ever. */
gorgon_status gorgon_check_process(const gorgon_model *model);

#endif
