/* The cores and memory that this process may use, on systems other than Windows. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "platform.h"

#if defined(__APPLE__)
#include <TargetConditionals.h>
#include <sys/sysctl.h>
#if TARGET_OS_IPHONE && !TARGET_OS_MACCATALYST
#include <os/proc.h>
#endif

static uint64_t system_value(const char *name) {
    uint64_t value = 0; /* a 32-bit value fills its low half */
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}

int32_t gorgon_available_cores(void) {
    uint64_t cores = system_value("hw.logicalcpu");
    return cores ? (int32_t)cores : 1;
}

uint64_t gorgon_available_memory(void) {
#if TARGET_OS_IPHONE && !TARGET_OS_MACCATALYST
    uint64_t allowed = os_proc_available_memory(); /* 0 in the simulator */
    if (allowed) return allowed;
#endif
    return system_value("hw.memsize");
}

uint64_t gorgon_address_space(void) { return UINT64_MAX; }

#elif !defined(_WIN32)
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#ifndef GORGON_SYSTEM_ROOT
#define GORGON_SYSTEM_ROOT ""
#endif

enum { LINE = 4096 }; /* bytes; as long as a path may be */

static uint64_t least(uint64_t first, uint64_t second) { return first < second ? first : second; }

/* Returns how many of two positive numbers the file starts with. "max" and -1 mean no limit. */
static int read_numbers(const char *folder, const char *name, int64_t numbers[2]) {
    char path[2 * LINE + 64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return 0;
    int count = 0;
    while (count < 2 && fscanf(file, "%" SCNd64, &numbers[count]) == 1 && numbers[count] > 0) count++;
    fclose(file);
    return count;
}

/* These two return the limit that a control group's folder sets, in the files of version 2 or else of version 1. */
static uint64_t core_limit(const char *folder) {
    int64_t quota[2];
    int64_t period[2];
    if (read_numbers(folder, "cpu.max", quota) == 2) return (uint64_t)((quota[0] - 1) / quota[1] + 1);
    bool limited = read_numbers(folder, "cpu.cfs_quota_us", quota) && read_numbers(folder, "cpu.cfs_period_us", period);
    return limited ? (uint64_t)((quota[0] - 1) / period[0] + 1) : UINT64_MAX;
}

static uint64_t memory_limit(const char *folder) {
    int64_t bytes[2];
    bool limited = read_numbers(folder, "memory.max", bytes) || read_numbers(folder, "memory.limit_in_bytes", bytes);
    return limited ? (uint64_t)bytes[0] : UINT64_MAX;
}

/* Returns whether a comma-separated list, which it overwrites, has that name. */
static bool lists(char *names, const char *wanted) {
    char *rest;
    for (char *name = strtok_r(names, ",", &rest); name; name = strtok_r(NULL, ",", &rest)) {
        if (!strcmp(name, wanted)) return true;
    }
    return false;
}

/* Returns the tightest limit of this process's control groups and their ancestors, of version 1 or 2. */
static uint64_t group_limit(const char *controller, uint64_t (*limit_of)(const char *folder)) {
    uint64_t limit = UINT64_MAX;
    FILE *file = fopen(GORGON_SYSTEM_ROOT "/proc/self/cgroup", "re");
    if (!file) return limit;
    char line[LINE];
    char folder[2 * LINE];
    while (fgets(line, sizeof line, file)) { /* each is "id:controllers:group" */
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        if (!controllers) continue;
        controllers++;
        char *group = strchr(controllers, ':');
        if (!group) continue;
        *group++ = '\0';
        bool unified = !*controllers;
        if (!unified && !lists(controllers, controller)) continue;
        for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
            *end = '\0';
            snprintf(folder, sizeof folder, GORGON_SYSTEM_ROOT "/sys/fs/cgroup/%s%s", unified ? "" : controller, group);
            limit = least(limit, limit_of(folder));
        }
    }
    fclose(file);
    return limit;
}

int32_t gorgon_available_cores(void) {
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    return (int32_t)least(cores > 1 ? (uint64_t)cores : 1, group_limit("cpu", core_limit));
}

/* Returns the bytes of a line such as "MemAvailable: 2000 kB", or `otherwise`. */
static uint64_t read_size(const char *path, const char *label, uint64_t otherwise) {
    uint64_t bytes = otherwise;
    uint64_t kibibytes;
    FILE *file = fopen(path, "re");
    char line[LINE];
    while (file && fgets(line, sizeof line, file)) {
        bool labelled = !strncmp(line, label, strlen(label));
        if (labelled && sscanf(line + strlen(label), "%" SCNu64, &kibibytes) == 1) bytes = kibibytes * 1024;
    }
    if (file) fclose(file);
    return bytes;
}

uint64_t gorgon_available_memory(void) {
    uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t bytes = read_size(GORGON_SYSTEM_ROOT "/proc/meminfo", "MemAvailable:", physical);
    return least(bytes, group_limit("memory", memory_limit));
}

static uint64_t left_under(int resource, const char *label) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) || limit.rlim_cur == RLIM_INFINITY) return UINT64_MAX;
    return limit.rlim_cur - least(limit.rlim_cur, read_size("/proc/self/status", label, 0));
}

uint64_t gorgon_address_space(void) { /* `ulimit -v` and `ulimit -d` */
    return least(left_under(RLIMIT_AS, "VmSize:"), left_under(RLIMIT_DATA, "VmData:"));
}
#endif
