/* Threads and time on POSIX and Windows. Everything is inline, so that thread_pool.c builds alone. */
#ifndef GORGON_THREADING_H
#define GORGON_THREADING_H

#include <stdbool.h>
#include <stdlib.h>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

typedef HANDLE Thread;
typedef unsigned ThreadResult;
typedef struct {
    SRWLOCK mutex;
    CONDITION_VARIABLE condition;
} Monitor;

static inline bool thread_start(Thread *thread, size_t stack_bytes, ThreadResult (*run)(void *), void *argument) {
    *thread =
        (HANDLE)_beginthreadex(NULL, (unsigned)stack_bytes, run, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return *thread;
}

static inline void thread_join(Thread thread) {
    WaitForSingleObject(thread, INFINITE);
    CloseHandle(thread);
}

static inline void monitor_create(Monitor *monitor) {
    InitializeSRWLock(&monitor->mutex);
    InitializeConditionVariable(&monitor->condition);
}

static inline void monitor_destroy(Monitor *monitor) { (void)monitor; }
static inline void monitor_enter(Monitor *monitor) { AcquireSRWLockExclusive(&monitor->mutex); }
static inline void monitor_leave(Monitor *monitor) { ReleaseSRWLockExclusive(&monitor->mutex); }
static inline void monitor_wake_all(Monitor *monitor) { WakeAllConditionVariable(&monitor->condition); }
static inline void monitor_wait(Monitor *monitor) {
    SleepConditionVariableSRW(&monitor->condition, &monitor->mutex, INFINITE, 0);
}

static inline void spin_once(void) { YieldProcessor(); }
static inline void yield_core(void) { SwitchToThread(); }

static inline void *allocate_aligned(size_t alignment, size_t size) { return _aligned_malloc(size, alignment); }
static inline void free_aligned(void *memory) { _aligned_free(memory); }

static inline double monotonic_seconds(void) {
    LARGE_INTEGER ticks;
    LARGE_INTEGER frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
}

#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef pthread_t Thread;
typedef void *ThreadResult;
typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} Monitor;

static inline bool thread_start(Thread *thread, size_t stack_bytes, ThreadResult (*run)(void *), void *argument) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    bool started = !pthread_create(thread, &attributes, run, argument);
    pthread_attr_destroy(&attributes);
    return started;
}

static inline void thread_join(Thread thread) { pthread_join(thread, NULL); }

static inline void monitor_create(Monitor *monitor) {
    pthread_mutex_init(&monitor->mutex, NULL);
    pthread_cond_init(&monitor->condition, NULL);
}

static inline void monitor_destroy(Monitor *monitor) {
    pthread_cond_destroy(&monitor->condition);
    pthread_mutex_destroy(&monitor->mutex);
}

static inline void monitor_enter(Monitor *monitor) { pthread_mutex_lock(&monitor->mutex); }
static inline void monitor_leave(Monitor *monitor) { pthread_mutex_unlock(&monitor->mutex); }
static inline void monitor_wake_all(Monitor *monitor) { pthread_cond_broadcast(&monitor->condition); }
static inline void monitor_wait(Monitor *monitor) { pthread_cond_wait(&monitor->condition, &monitor->mutex); }

static inline void spin_once(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static inline void yield_core(void) { sched_yield(); }

static inline void *allocate_aligned(size_t alignment, size_t size) {
    void *memory;
    return posix_memalign(&memory, alignment, size) ? NULL : memory;
}

static inline void free_aligned(void *memory) { free(memory); }

static inline double monotonic_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
#endif

#endif
