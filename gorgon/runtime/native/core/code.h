/* A model's entry points for this CPU, linked in or loaded from its bundle, and the threads that run them. */
#ifndef GORGON_CODE_H
#define GORGON_CODE_H

#include "bundle.h"
#include "../platform/thread_pool.h"

typedef int32_t (*PoolRunner)(GorgonPool *pool, GorgonEntry entry, void **tensors, const int32_t *sizes);

typedef struct {
    const char *isa;
    GorgonEntry plant, choose, verify, accept, commit;
    GorgonEntry read; /* the drafter's `catch_up` or `observe` */
    GorgonEntry levels[MAX_LEVELS];

    void *loaded; /* the bundle's library, which has a pool of its own */
    GorgonPool *pool;
    PoolRunner run;
    void (*destroy_pool)(GorgonPool *pool);
} Code;

/* `code` starts zeroed, and is to be closed whether or not this succeeds. */
gorgon_status gorgon_code_open(const Bundle *bundle, int32_t threads, Code *code);
void gorgon_code_close(Code *code);

#endif
