/* Calls a library's functions on the memory of a shared file, for emulator.py. Usage: runner LIBRARY MEMORY
 *
 * Each line of input is SYMBOL THREADS FIXUPS COUNT, then FIXUPS offsets of words in the file that hold offsets and
 * must become pointers, then COUNT arguments: "=N" for a number and "@N" for an offset. The reply is the result. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "platform/thread_pool.h"

#define FOUR(a, i) a[i], a[i + 1], a[i + 2], a[i + 3]
#define SIXTEEN(a, i) FOUR(a, i), FOUR(a, i + 4), FOUR(a, i + 8), FOUR(a, i + 12)
#define FIND(name) ((__typeof__(name) *)dlsym(library, #name))

enum { MOST_ARGUMENTS = 64 };
static int64_t arguments[MOST_ARGUMENTS];
static int32_t (*function)(int64_t, ...);

/* On Linux, variadic integers travel as named ones do, and a function ignores those that it does not take. */
static int32_t call(void **tensors, const int32_t *sizes) {
    return function(SIXTEEN(arguments, 0), SIXTEEN(arguments, 16), SIXTEEN(arguments, 32), SIXTEEN(arguments, 48));
}

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library) return fprintf(stderr, "%s\n", dlerror()), 1;
    int file = open(argv[2], O_RDWR), threads, fixups, count;
    printf("0\n"), fflush(stdout);
    for (char symbol[256], kind; scanf("%255s %d %d %d", symbol, &threads, &fixups, &count) == 4;) {
        size_t bytes = lseek(file, 0, SEEK_END);
        char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        function = dlsym(library, symbol);
        if (memory == MAP_FAILED || !function || count > MOST_ARGUMENTS) return 2;
        for (long offset; fixups-- && scanf("%ld", &offset) == 1;) *(int64_t *)(memory + offset) += (int64_t)memory;
        for (int index = 0; index < count && scanf(" %c%ld", &kind, &arguments[index]) == 2; index++) {
            if (kind == '@') arguments[index] += (int64_t)memory;
        }
        GorgonPool *pool = threads ? FIND(gorgon_pool_create)(threads) : NULL;
        if (threads && !pool) return 3;
        int32_t result = FIND(gorgon_pool_run)(pool, call, NULL, NULL);
        FIND(gorgon_pool_destroy)(pool);
        munmap(memory, bytes);
        printf("%d\n", result), fflush(stdout);
    }
    return 0;
}
