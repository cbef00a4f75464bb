/* Chooses the default number of threads from the kinds of cores that the process may use.
 *
 * No thread is pinned. Systems move busy threads to their fastest free cores, and the pool's work stealing gives each
 * thread as much as it gets done. Every library links this file beside the pool, so it has to build alone. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <stdbool.h>
#include <stdlib.h>

#include "thread_pool.h"

enum {
    MOST_CORES = 1024, /* as many as Linux's affinity mask holds */
    ENOUGH_CORES = 6,  /* so many performance cores are taken to use up the memory's bandwidth */
    FEW_THREADS = 4,   /* fewer leave bandwidth unused, so up to this many also run on a core's SMT siblings */
};

/* Shares of the fastest core's speed. Preferred cores and a phone's prime core lie within the first. A core below the
 * second would hold up the end of each loop by more than it contributes. */
static const float PERFORMANCE_SHARE = 0.67f;
static const float USEFUL_SHARE = 0.45f;

typedef struct {
    float speed;  /* in any unit */
    int32_t cpus; /* its hardware threads that the process may use; 0 if there is no such core */
} Core;

#if defined(__APPLE__)
#include <stdio.h>
#include <string.h>
#include <sys/sysctl.h>

static const float EFFICIENCY_SPEED = 0.33f;

static bool read_key(const char *group, const char *name, void *value, size_t size) {
    char key[64];
    snprintf(key, sizeof key, "%s.%s", group, name);
    return !sysctlbyname(key, value, &size, NULL, 0);
}

/* Adds the cores of a group of keys, and returns how many there now are. */
static int32_t add_cores(const char *group, Core *cores, int32_t count) {
    int32_t physical = 0;
    int32_t logical = 0;
    char name[32] = "";
    read_key(group, "physicalcpu", &physical, sizeof physical);
    read_key(group, "logicalcpu", &logical, sizeof logical);
    read_key(group, "name", name, sizeof name - 1);
    bool is_efficient = name[0] ? !strcmp(name, "Efficiency") : count > 0;
    for (int32_t core = 0; core < physical && count < MOST_CORES; core++) {
        cores[count++] = (Core){is_efficient ? EFFICIENCY_SPEED : 1, logical / physical};
    }
    return count;
}

static void find_cores(Core *cores) {
    int32_t levels = 0;
    int32_t count = 0;
    read_key("hw", "nperflevels", &levels, sizeof levels);
    for (int32_t level = 0; level < levels; level++) { /* the fastest is first */
        char group[32];
        snprintf(group, sizeof group, "hw.perflevel%d", (int)level);
        count = add_cores(group, cores, count);
    }
    if (!count) add_cores("hw", cores, 0); /* before macOS 12 and iOS 15 */
}

#elif defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

/* Windows only ranks the classes of cores. This is the speed of one class over the next higher one's. */
#if defined(_M_ARM64) || defined(__aarch64__)
static const float CLASS_STEP = 0.33f;
#else
static const float CLASS_STEP = 0.5f;
#endif

static void find_cores(Core *cores) {
    DWORD bytes = 0;
    GetLogicalProcessorInformationEx(RelationProcessorCore, NULL, &bytes);
    char *records = malloc(bytes);
    if (!records || !GetLogicalProcessorInformationEx(RelationProcessorCore, (void *)records, &bytes)) bytes = 0;
    DWORD_PTR allowed;
    DWORD_PTR system;
    /* The mask covers only one group of 64 processors, so it counts only if it restricts the process. */
    bool is_restricted = GetProcessAffinityMask(GetCurrentProcess(), &allowed, &system) && allowed != system;
    for (DWORD offset = 0, count = 0; offset < bytes && count < MOST_CORES; count++) {
        const SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *record = (void *)(records + offset);
        Core *core = &cores[count];
        core->speed = 1;
        BYTE efficiency_class = ((const BYTE *)&record->Processor)[1]; /* older MinGW headers have no name for it */
        for (BYTE rank = 0; rank < efficiency_class; rank++) core->speed /= CLASS_STEP;
        DWORD_PTR mask = record->Processor.GroupMask[0].Mask;
        for (mask = is_restricted ? mask & allowed : mask; mask; mask &= mask - 1) core->cpus++;
        offset += record->Size;
    }
    free(records);
}

#else
#include <sched.h>
#include <stdio.h>

#ifndef GORGON_SYSTEM_ROOT
#define GORGON_SYSTEM_ROOT ""
#endif

/* The work of a cycle, over that of a performance core's. */
static const float ATOM_WORK = 0.65f;
static const float IN_ORDER_WORK = 0.5f;

/* An ARM core's implementer and part: Cortex-A35, A53, A55, A510 and A520, and the Kryo Silvers made of them. */
static const unsigned long MIDR_MODEL = 0xFF00FFF0;
static const unsigned long IN_ORDER_MODELS[] = {0x4100D040, 0x4100D030, 0x4100D050, 0x4100D460,
                                                0x4100D800, 0x51008010, 0x51008030, 0x51008050};

/* Returns the number that one of a CPU's files starts with, or `missing`. */
static unsigned long read_number(int cpu, const char *name, unsigned long missing) {
    char path[sizeof GORGON_SYSTEM_ROOT + 128];
    char text[32];
    snprintf(path, sizeof path, GORGON_SYSTEM_ROOT "/sys/devices/system/cpu/cpu%d/%s", cpu, name);
    FILE *file = fopen(path, "re");
    if (!file) return missing;
    bool has_text = fgets(text, sizeof text, file);
    fclose(file);
    char *end = text;
    unsigned long number = has_text ? strtoul(text, &end, 0) : 0;
    return end == text ? missing : number;
}

/* Reads the list of Intel's efficiency cores, such as "4-11,14". */
static void find_atoms(cpu_set_t *atoms) {
    CPU_ZERO(atoms);
    FILE *file = fopen(GORGON_SYSTEM_ROOT "/sys/devices/cpu_atom/cpus", "re");
    if (!file) return;
    for (unsigned first; fscanf(file, "%u", &first) == 1; fgetc(file)) {
        unsigned last;
        if (fscanf(file, "-%u", &last) != 1) last = first;
        for (unsigned cpu = first; cpu <= last && cpu < MOST_CORES; cpu++) CPU_SET(cpu, atoms);
    }
    fclose(file);
}

static float work_per_cycle(int cpu, const cpu_set_t *atoms) {
    if (CPU_ISSET(cpu, atoms)) return ATOM_WORK;
    unsigned long model = read_number(cpu, "regs/identification/midr_el1", 0) & MIDR_MODEL;
    for (size_t index = 0; index < sizeof IN_ORDER_MODELS / sizeof *IN_ORDER_MODELS; index++) {
        if (model == IN_ORDER_MODELS[index]) return IN_ORDER_WORK;
    }
    return 1;
}

/* Returns whether every allowed CPU has that file, and their numbers differ. */
static bool tells_apart(const cpu_set_t *allowed, const char *name) {
    unsigned long previous = 0;
    bool differs = false;
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, allowed)) continue;
        unsigned long number = read_number(cpu, name, 0);
        if (!number) return false;
        differs |= previous && number != previous;
        previous = number;
    }
    return differs;
}

/* Puts each core at the index of its first CPU. */
static void find_cores(Core *cores) {
    static const char CAPACITY[] = "cpu_capacity";
    static const char FREQUENCY[] = "cpufreq/cpuinfo_max_freq";
    cpu_set_t allowed;
    cpu_set_t atoms;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    find_atoms(&atoms);
    /* Intel's capacities rate scalar code, and its efficiency cores are further behind with vectors. */
    bool by_capacity = !CPU_COUNT(&atoms) && tells_apart(&allowed, CAPACITY);
    bool by_frequency = !by_capacity && tells_apart(&allowed, FREQUENCY);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        Core *core = &cores[read_number(cpu, "topology/thread_siblings_list", (unsigned long)cpu) % MOST_CORES];
        core->cpus++;
        core->speed = by_capacity ? (float)read_number(cpu, CAPACITY, 0) : work_per_cycle(cpu, &atoms);
        if (by_frequency) core->speed *= (float)read_number(cpu, FREQUENCY, 0);
    }
}
#endif

/* Returns the number of cores that reach a speed, and that of their hardware threads in `cpus`. */
static int32_t count_cores(const Core *cores, float least_speed, int32_t *cpus) {
    int32_t count = 0;
    *cpus = 0;
    for (const Core *core = cores; core < cores + MOST_CORES; core++) {
        if (!core->cpus || core->speed < least_speed) continue;
        count++;
        *cpus += core->cpus;
    }
    return count;
}

int32_t gorgon_pool_default_threads(int32_t most) {
    Core cores[MOST_CORES] = {{0}};
    find_cores(cores);
    float fastest = 0;
    for (const Core *core = cores; core < cores + MOST_CORES; core++) {
        if (core->cpus && core->speed > fastest) fastest = core->speed;
    }
    int32_t cpus;
    int32_t threads = count_cores(cores, PERFORMANCE_SHARE * fastest, &cpus);
    if (threads < ENOUGH_CORES) threads = count_cores(cores, USEFUL_SHARE * fastest, &cpus);
    if (threads < FEW_THREADS) threads = cpus < FEW_THREADS ? cpus : FEW_THREADS;
    return threads && threads < most ? threads : most;
}
