/* Detects CPU features, under numpy's names for those that it knows. */
#include <string.h>

#include "platform.h"

#if defined(__x86_64__) || defined(_M_X64)
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif

enum { EAX, EBX, ECX, EDX };
enum { OSXSAVE_BIT = 27 };
enum { AVX_STATE = 0x06, AVX512_STATE = 0xE6 }; /* the bits of XCR0 for their registers */

/* Each feature's bit in CPUID, and the registers that the system must save for it. */
static const struct {
    const char *name;
    uint32_t leaf;
    uint32_t subleaf;
    uint32_t word;
    uint32_t bit;
    uint32_t state;
} FEATURES[] = {
    {"AVX", 1, 0, ECX, 28, AVX_STATE},          {"FMA3", 1, 0, ECX, 12, AVX_STATE},
    {"F16C", 1, 0, ECX, 29, AVX_STATE},         {"AVX2", 7, 0, EBX, 5, AVX_STATE},
    {"AVX512F", 7, 0, EBX, 16, AVX512_STATE},   {"AVX512DQ", 7, 0, EBX, 17, AVX512_STATE},
    {"AVX512CD", 7, 0, EBX, 28, AVX512_STATE},  {"AVX512BW", 7, 0, EBX, 30, AVX512_STATE},
    {"AVX512VL", 7, 0, EBX, 31, AVX512_STATE},  {"AVX512VNNI", 7, 0, ECX, 11, AVX512_STATE},
    {"AVX512VBMI", 7, 0, ECX, 1, AVX512_STATE}, {"AVXVNNI", 7, 1, EAX, 4, AVX_STATE},
};

static uint32_t cpu_word(uint32_t leaf, uint32_t subleaf, uint32_t word) {
#ifdef _MSC_VER
    int words[4];
    __cpuidex(words, (int)leaf, (int)subleaf);
#else
    unsigned int words[4];
    __cpuid_count(leaf, subleaf, words[EAX], words[EBX], words[ECX], words[EDX]);
#endif
    return (uint32_t)words[word];
}

/* Returns the registers that the system saves when it switches threads. */
static uint32_t saved_state(void) {
    if (!((cpu_word(1, 0, ECX) >> OSXSAVE_BIT) & 1)) return 0;
#if defined(_MSC_VER) && !defined(__clang__)
    uint32_t state = (uint32_t)_xgetbv(0);
#else
    uint32_t state;
    __asm__("xgetbv" : "=a"(state) : "c"(0) : "edx");
#endif
#ifdef __APPLE__ /* which enables AVX-512 at a thread's first use of it */
    int present = 0;
    size_t size = sizeof present;
    if (!sysctlbyname("hw.optional.avx512f", &present, &size, NULL, 0) && present) state |= AVX512_STATE;
#endif
    return state;
}

bool gorgon_cpu_has(const char *feature) {
    for (size_t index = 0; index < sizeof FEATURES / sizeof *FEATURES; index++) {
        if (strcmp(FEATURES[index].name, feature)) continue;
        uint32_t leaf = FEATURES[index].leaf;
        uint32_t subleaf = FEATURES[index].subleaf;
        uint32_t state = FEATURES[index].state;
        if (leaf > cpu_word(0, 0, EAX)) return false;
        if (subleaf && subleaf > cpu_word(leaf, 0, EAX)) return false;
        bool present = (cpu_word(leaf, subleaf, FEATURES[index].word) >> FEATURES[index].bit) & 1;
        return present && (saved_state() & state) == state;
    }
    return false;
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool system_flag(const char *name) {
    int present = 0;
    size_t size = sizeof present;
    return !sysctlbyname(name, &present, &size, NULL, 0) && present;
}

bool gorgon_cpu_has(const char *feature) {
    if (!strcmp(feature, "ASIMDDP")) return system_flag("hw.optional.arm.FEAT_DotProd");
    if (!strcmp(feature, "I8MM")) return system_flag("hw.optional.arm.FEAT_I8MM");
    return !strcmp(feature, "ASIMD");
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

enum { ASIMDDP_BIT = 20, I8MM_BIT = 13 };

bool gorgon_cpu_has(const char *feature) {
    if (!strcmp(feature, "ASIMDDP")) return (getauxval(AT_HWCAP) >> ASIMDDP_BIT) & 1;
    if (!strcmp(feature, "I8MM")) return (getauxval(AT_HWCAP2) >> I8MM_BIT) & 1;
    return !strcmp(feature, "ASIMD");
}

#else
bool gorgon_cpu_has(const char *feature) {
    (void)feature;
    return false;
}
#endif
