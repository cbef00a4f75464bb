/* Fits the context, and the number of sessions and K/V pages, to a memory budget. */
#ifndef GORGON_MEMORY_PLAN_H
#define GORGON_MEMORY_PLAN_H

#include "manifest.h"

enum { RECURRENT_BLOCKS = 2 }; /* per session: the live state, and a snapshot to go back to */

typedef struct {
    int32_t context;
    int32_t sessions;
    int32_t ring;           /* sliding-window pages per session, which it reuses in a circle */
    uint64_t blocks[ROLES]; /* to reserve, by role */
    uint64_t room;          /* for all sessions, in bytes */
    uint64_t page_bytes;
    uint64_t fixed_bytes; /* of a session's ring and recurrent blocks */
    bool recurrent;       /* the model has recurrent layers */
} MemoryPlan;

/* A `context` of 0 is the model's own, or as much of it as fits. `available` bounds the memory that is touched, and
 * `address_space` all that is reserved. Both include the weights. */
gorgon_status gorgon_plan_memory(const Manifest *manifest, int32_t context, uint64_t available, uint64_t address_space,
                                 MemoryPlan *plan);

/* Returns the pages that a text needs. A draft tree may reach into the page after its last. */
static inline int32_t gorgon_pages_for(const Limits *limits, int32_t tokens) {
    return (tokens + limits->page - 1) / limits->page + 1;
}

#endif
