/* Prints the best read bandwidth, in bytes per second, that argv[1] threads reach on 1 GiB. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { BYTES = 1 << 30, LINE = 64, MAX_THREADS = 1024 };
static size_t share, streams;

static void *read_share(void *start) {
    const char *data = start;
    size_t length = share / streams;
    uint64_t sum = 0;
    for (size_t offset = 0; offset < length; offset += LINE) {
        for (size_t stream = 0; stream < streams; stream++) {
            __builtin_prefetch(data + stream * length + offset + 4096, 0, 2);
            sum += *(const uint64_t *)(data + stream * length + offset);
        }
    }
    return (void *)(uintptr_t)sum;
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
    int threads = argc > 1 ? atoi(argv[1]) : 1;
    char *data = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (threads < 1 || threads > MAX_THREADS || data == MAP_FAILED) return 1;
#ifdef MADV_HUGEPAGE
    madvise(data, BYTES, MADV_HUGEPAGE);
#endif
    memset(data, 1, BYTES);
    share = BYTES / threads / 4096 * 4096;
    double best = 0;
    for (int round = 0; round < 12; round++) {
        pthread_t workers[MAX_THREADS];
        streams = (size_t)1 << round % 4;
        double began = seconds();
        for (int index = 0; index < threads; index++) pthread_create(&workers[index], NULL, read_share, data + index * share);
        for (int index = 0; index < threads; index++) pthread_join(workers[index], NULL);
        double rate = (double)share * threads / (seconds() - began);
        if (rate > best) best = rate;
    }
    printf("%.0f\n", best);
    return 0;
}
