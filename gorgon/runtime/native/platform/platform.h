/* All that the runtime asks of an operating system, beside the thread pool's threads. */
#ifndef GORGON_PLATFORM_H
#define GORGON_PLATFORM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char *bytes;
    size_t size;
    /* With the size, these tell this version of the file from any other. Times are in nanoseconds since 1970. */
    int64_t modified;
    int64_t changed;
    uint64_t inode;
} Mapping;

/* Maps a file for reading. Returns NULL, or the reason why it cannot. */
const char *gorgon_map_file(const char *path, Mapping *mapping);
void gorgon_unmap_file(Mapping mapping);
/* Hints that all of the file will be read soon. */
void gorgon_prefetch(Mapping mapping);

/* Puts a new file in that place, making its folders if need be. Whoever has the old one mapped keeps it. */
bool gorgon_write_file(const char *path, const char *text);
/* Writes the path of GORGON_HOME, or of Gorgon's folder among the user's caches. Returns false if there is none. */
bool gorgon_home_folder(char *path, size_t size);

/* Returns zeroed address space, or NULL. A range is committed before use, and takes memory only as it is touched. */
void *gorgon_reserve(size_t size, bool huge_pages);
bool gorgon_commit(void *start, size_t size);
/* Gives a range's memory back. Once committed again, each of its bytes is zero or what it was. */
void gorgon_discard(void *start, size_t size);
void gorgon_release(void *start, size_t size);

typedef void (*AnyFunction)(void);

/* Loads a shared library. Returns NULL, or the reason why it cannot. */
const char *gorgon_load_code(const char *path, void **code);
AnyFunction gorgon_find_function(void *code, const char *name);
void gorgon_unload_code(void *code);

/* A ticket lock, which threads get in the order in which they asked. */
typedef struct Lock Lock;
Lock *gorgon_lock_create(void);
void gorgon_lock_destroy(Lock *lock);
void gorgon_lock(Lock *lock);
void gorgon_unlock(Lock *lock);

int64_t gorgon_process_id(void);
/* Returns a monotonic time. */
double gorgon_seconds(void);
/* Returns random bits for seeds and identifiers, not for secrets. */
uint64_t gorgon_random(void);

/* These keep within the limits that are set on this process. */
int32_t gorgon_available_cores(void);
uint64_t gorgon_available_memory(void);
/* Returns the bytes that may still be mapped or reserved, whether or not they are touched, or UINT64_MAX. */
uint64_t gorgon_address_space(void);

/* Returns whether both the CPU and the system support a feature, by its name in a manifest. */
bool gorgon_cpu_has(const char *feature);

#endif
