/* The table of tensors that entry points take, and the host's view of the loop's state among them. */
#ifndef GORGON_TENSORS_H
#define GORGON_TENSORS_H

#include "manifest.h"
#include "state.h"

enum { MAX_TOP_LOGPROBS = 20 }; /* the likeliest tokens that are reported beside a chosen one */

typedef struct {
    const Manifest *manifest;
    void **table;
    uint64_t blocks[ROLES];
    State state;
} Tensors;

/* Reserves `blocks` of each role but the weights. `tensors` starts zeroed, and is to be closed in any case. */
gorgon_status gorgon_tensors_open(const Manifest *manifest, const char *manifest_path, const void *const *weights,
                                  const uint64_t blocks[ROLES], Tensors *tensors);
void gorgon_tensors_close(Tensors *tensors);

/* These act on the same blocks in every tensor of a role. */
gorgon_status gorgon_tensors_commit(const Tensors *tensors, Role role, size_t first, size_t count);
void gorgon_tensors_discard(const Tensors *tensors, Role role, size_t first, size_t count);
void gorgon_tensors_copy(const Tensors *tensors, Role role, size_t source, size_t target);

#endif
