/* A work-stealing thread pool for the kernels' parallel loops.
 *
 * Each thread owns a run of consecutive tasks, so that it streams weights forwards, and steals from the far end of
 * other runs when its own is done. A loop ends when its tasks do: nobody waits for a thread that is merely late. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "thread_pool.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>

#include "threading.h"

enum {
    CACHE_LINE = 128,                       /* the largest in use, which is Apple's */
    STACK_BYTES = 8 << 20,                  /* kernels keep scratch arrays on the stack */
    SPINS_PER_CHECK = 256,                  /* between an idle worker's readings of the clock */
    SPINS_PER_YIELD = 16 * SPINS_PER_CHECK, /* while the caller waits for the last tasks */
    MOST_KERNELS = 256,                     /* that a profile tells apart */
};
static const double IDLE_SECONDS = 1e-3; /* long enough to bridge the host's work between two steps */

typedef struct {
    void *barrier;
    int32_t tasks;
} TaskGroup; /* TVMParallelGroupEnv */
typedef int (*Task)(int index, TaskGroup *group, void *closure);

typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t unclaimed; /* first task in the low half, end in the high half */
    GorgonPool *pool;
    Thread thread;
} Worker;

struct GorgonPool {
    alignas(CACHE_LINE) _Atomic uint32_t generation; /* counts the loops */
    Task task;
    void *closure;
    TaskGroup group;
    int32_t threads;
    int32_t started;
    atomic_bool closing;
    alignas(CACHE_LINE) _Atomic int32_t unfinished;
    alignas(CACHE_LINE) _Atomic int32_t sleepers;
    Monitor monitor;
    atomic_bool profiling;
    GorgonKernelTime *running; /* the kernel being timed */
    GorgonKernelTime times[MOST_KERNELS + 1];
    double running_since;
    Worker workers[];
};

static _Thread_local GorgonPool *current_pool;
static _Thread_local int32_t expected_tasks;

/* Returns a task's index, or -1. Holding a task keeps the loop open, so the pool's fields are then safe to read. */
static int32_t claim(Worker *owner, bool steal) {
    uint64_t run = atomic_load_explicit(&owner->unclaimed, memory_order_relaxed);
    while ((uint32_t)run < (uint32_t)(run >> 32)) {
        uint64_t rest = steal ? run - ((uint64_t)1 << 32) : run + 1;
        if (atomic_compare_exchange_weak(&owner->unclaimed, &run, rest)) {
            return (int32_t)(steal ? rest >> 32 : run);
        }
    }
    return -1;
}

/* Runs the thread's own tasks, then whatever it can steal from each other thread in turn. */
static void work(GorgonPool *pool, int32_t self) {
    int32_t finished = 0;
    for (int32_t distance = 0; distance < pool->threads; distance++) {
        Worker *owner = &pool->workers[(self + distance) % pool->threads];
        int32_t index;
        while ((index = claim(owner, distance > 0)) >= 0) {
            pool->task(index, &pool->group, pool->closure);
            finished++;
        }
    }
    if (finished) atomic_fetch_sub(&pool->unfinished, finished);
}

/* Spins until the next loop starts, and after IDLE_SECONDS sleeps instead. */
static void await_change(GorgonPool *pool, uint32_t seen) {
    double deadline = 0;
    for (uint32_t spins = 1; atomic_load(&pool->generation) == seen; spins++) {
        spin_once();
        if (spins % SPINS_PER_CHECK) continue;
        if (!deadline) deadline = monotonic_seconds() + IDLE_SECONDS;
        if (monotonic_seconds() < deadline) continue;
        monitor_enter(&pool->monitor);
        atomic_fetch_add(&pool->sleepers, 1);
        while (atomic_load(&pool->generation) == seen) monitor_wait(&pool->monitor);
        atomic_fetch_sub(&pool->sleepers, 1);
        monitor_leave(&pool->monitor);
    }
}

static void announce(GorgonPool *pool) {
    atomic_fetch_add(&pool->generation, 1);
    if (atomic_load(&pool->sleepers)) {
        monitor_enter(&pool->monitor);
        monitor_wake_all(&pool->monitor);
        monitor_leave(&pool->monitor);
    }
}

static ThreadResult serve(void *argument) {
    Worker *worker = argument;
    GorgonPool *pool = worker->pool;
    for (;;) {
        uint32_t seen = atomic_load(&pool->generation);
        if (atomic_load(&pool->closing)) return 0;
        work(pool, (int32_t)(worker - pool->workers));
        await_change(pool, seen);
    }
}

/* Runs one parallel loop, with the caller as thread 0. */
static int launch(Task task, void *closure, int unused) {
    (void)unused;
    GorgonPool *pool = current_pool;
    TaskGroup group = {NULL, expected_tasks};
    if (group.tasks <= 0) return 0;
    if (!pool || pool->threads == 1 || group.tasks == 1) {
        group.tasks = 1;
        return task(0, &group, closure);
    }
    pool->task = task;
    pool->closure = closure;
    pool->group = group;
    atomic_store_explicit(&pool->unfinished, group.tasks, memory_order_relaxed);
    uint64_t threads = (uint64_t)pool->threads;
    uint64_t first = 0;
    for (uint64_t index = 0; index < threads; index++) {
        uint64_t end = ((uint64_t)group.tasks * (index + 1) + threads - 1) / threads;
        atomic_store_explicit(&pool->workers[index].unclaimed, (end << 32) | first, memory_order_release);
        first = end;
    }
    announce(pool);
    work(pool, 0);
    for (uint32_t spins = 1; atomic_load(&pool->unfinished); spins++) {
        spin_once();
        if (spins % SPINS_PER_YIELD == 0) yield_core(); /* the last task's thread may be waiting for it */
    }
    return 0;
}

/* Compiled kernels announce a parallel loop's extent, then launch it through this pointer. */
int32_t gorgon_pool_expect(int32_t tasks) {
    expected_tasks = tasks;
    return tasks;
}

int (*__TVMBackendParallelLaunch)(Task, void *, int) = launch;

/* An entry point names each kernel before it calls it. A NULL name only ends the last one's time. */
int32_t gorgon_pool_mark(const char *name, int64_t rows) {
    GorgonPool *pool = current_pool;
    if (!pool) return 0;
    if (pool->running) pool->running->seconds += monotonic_seconds() - pool->running_since;
    pool->running = NULL;
    if (!name || !atomic_load_explicit(&pool->profiling, memory_order_acquire)) return 0;
    for (GorgonKernelTime *time = pool->times; time < pool->times + MOST_KERNELS; time++) {
        if (time->name && time->name != name) continue;
        *time = (GorgonKernelTime){name, time->calls + 1, time->rows + rows, time->seconds};
        pool->running = time;
        pool->running_since = monotonic_seconds();
        break;
    }
    return 0;
}

const GorgonKernelTime *gorgon_pool_profile(GorgonPool *pool, int32_t on) {
    if (on) memset(pool->times, 0, sizeof pool->times);
    atomic_store(&pool->profiling, on != 0);
    return pool->times;
}

GorgonPool *gorgon_pool_create(int32_t threads) {
    if (threads < 1) return NULL;
    size_t bytes = sizeof(GorgonPool) + (size_t)threads * sizeof(Worker);
    void *memory = allocate_aligned(CACHE_LINE, bytes);
    if (!memory) return NULL;
    GorgonPool *pool = memset(memory, 0, bytes);
    pool->threads = threads;
    monitor_create(&pool->monitor);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if (!thread_start(&worker->thread, STACK_BYTES, serve, worker)) break;
    }
    if (pool->started == threads) return pool;
    gorgon_pool_destroy(pool);
    return NULL;
}

void gorgon_pool_destroy(GorgonPool *pool) {
    if (!pool) return;
    atomic_store(&pool->closing, true);
    announce(pool);
    for (int32_t index = 1; index < pool->started; index++) thread_join(pool->workers[index].thread);
    monitor_destroy(&pool->monitor);
    free_aligned(pool);
}

int32_t gorgon_pool_run(GorgonPool *pool, GorgonEntry entry_point, void **tensors, const int32_t *sizes) {
    current_pool = pool;
    int32_t status = entry_point(tensors, sizes);
    gorgon_pool_mark(NULL, 0);
    current_pool = NULL;
    return status;
}
