/* The lock and the clock, on every system. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "platform.h"
#include "threading.h"

struct Lock {
    Monitor monitor;
    uint32_t next_ticket;
    uint32_t serving;
};

Lock *gorgon_lock_create(void) {
    Lock *lock = calloc(1, sizeof *lock);
    if (lock) monitor_create(&lock->monitor);
    return lock;
}

void gorgon_lock_destroy(Lock *lock) {
    if (lock) monitor_destroy(&lock->monitor);
    free(lock);
}

void gorgon_lock(Lock *lock) {
    monitor_enter(&lock->monitor);
    uint32_t ticket = lock->next_ticket++;
    while (ticket != lock->serving) monitor_wait(&lock->monitor);
    monitor_leave(&lock->monitor);
}

void gorgon_unlock(Lock *lock) {
    monitor_enter(&lock->monitor);
    lock->serving++;
    monitor_wake_all(&lock->monitor);
    monitor_leave(&lock->monitor);
}

double gorgon_seconds(void) { return monotonic_seconds(); }
