/* Prints the default number of threads. It takes their limit, and on Linux the CPUs that the process may use. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "platform/thread_pool.h"

static cpu_set_t allowed;

int sched_getaffinity(pid_t process, size_t size, cpu_set_t *set) {
    *set = allowed;
    return 0;
}

int main(int count, char **arguments) {
    for (int index = 2; index < count; index++) CPU_SET(atoi(arguments[index]), &allowed);
    printf("%d", gorgon_pool_default_threads(atoi(arguments[1])));
    return 0;
}
