/* The thread pool under every compiled library. */
#ifndef GORGON_POOL_H
#define GORGON_POOL_H

#include <stdint.h>

typedef struct GorgonPool GorgonPool;

/* A library's entry point takes its tensors in the manifest's order, and the sizes that vary between calls. */
typedef int32_t (*GorgonEntry)(void **tensors, const int32_t *sizes);

/* Returns a number of threads, up to `most`, that suits the cores of this machine: as a rule, its performance cores. */
int32_t gorgon_pool_default_threads(int32_t most);

/* `threads` counts the caller, which takes part in the work. Returns NULL if they cannot be started. */
GorgonPool *gorgon_pool_create(int32_t threads);
void gorgon_pool_destroy(GorgonPool *pool);

/* Calls the entry point with its parallel loops spread over the pool, which serves one caller at a time. */
int32_t gorgon_pool_run(GorgonPool *pool, GorgonEntry entry_point, void **tensors, const int32_t *sizes);

typedef struct {
    const char *name; /* NULL ends a table */
    int64_t calls;
    int64_t rows;
    double seconds;
} GorgonKernelTime;

/* Starts timing each kernel from zero, or stops. The table is the pool's; read it while no entry point runs. */
const GorgonKernelTime *gorgon_pool_profile(GorgonPool *pool, int32_t on);

#endif
