/* Stands in for Windows' header. The variable CORES lists "class:mask" for each core, and ALLOWED is the affinity. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef uint8_t BYTE;
typedef uint32_t DWORD;
typedef unsigned long DWORD_PTR;
enum { RelationProcessorCore };

typedef struct {
    DWORD Size;
    struct {
        BYTE Flags;
        BYTE EfficiencyClass;
        struct {
            DWORD_PTR Mask;
        } GroupMask[1];
    } Processor;
} SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;

static DWORD_PTR all_processors;

static int GetLogicalProcessorInformationEx(int relation, SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX *out, DWORD *bytes) {
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX record = {sizeof record};
    DWORD_PTR *mask = &record.Processor.GroupMask[0].Mask;
    const char *text = getenv("CORES");
    DWORD count = 0;
    for (int used; sscanf(text, "%hhu:%lu%n", &record.Processor.EfficiencyClass, mask, &used) == 2; text += used) {
        all_processors |= *mask;
        if (out) out[count] = record;
        count++;
    }
    *bytes = count * sizeof record;
    return out != NULL;
}

static void *GetCurrentProcess(void) { return NULL; }

static int GetProcessAffinityMask(void *process, DWORD_PTR *allowed, DWORD_PTR *system) {
    *system = all_processors;
    *allowed = getenv("ALLOWED") ? strtoul(getenv("ALLOWED"), NULL, 10) : all_processors;
    return 1;
}
