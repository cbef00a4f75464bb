/* Stands in for Apple's header. Each key is an environment variable. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static int sysctlbyname(const char *key, void *value, size_t *size, void *new_value, size_t new_size) {
    const char *text = getenv(key);
    if (!text) return -1;
    if (sscanf(text, "%d", (int32_t *)value) != 1) snprintf(value, *size, "%s", text);
    return 0;
}
