/* Prints the cores, the memory, and those of the named CPU features that are present. */
#include <stdio.h>

#include "platform/platform.h"

int main(int count, char **names) {
    printf("%d %llu", gorgon_available_cores(), (unsigned long long)gorgon_available_memory());
    for (int index = 1; index < count; index++) {
        if (gorgon_cpu_has(names[index])) printf(" %s", names[index]);
    }
    return 0;
}
