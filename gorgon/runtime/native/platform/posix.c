/* Files, memory and shared libraries on Linux, Android, macOS and iOS. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "platform.h"

#ifndef _WIN32
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { ANONYMOUS = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE };
enum { INODE_BITS = 64 };

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec); /* a far date wraps around */
}

static const char *map_descriptor(int descriptor, Mapping *mapping) {
    struct stat status;
    if (fstat(descriptor, &status)) return strerror(errno);
    if (!S_ISREG(status.st_mode)) return "it is not a file";
    size_t size = (size_t)status.st_size;
    const void *bytes = size ? mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0) : "";
    if (bytes == MAP_FAILED) return strerror(errno);
#ifdef MADV_HUGEPAGE
    if (size) madvise((void *)bytes, size, MADV_HUGEPAGE); /* each step streams the weights through the TLB */
#endif
    *mapping = (Mapping){bytes, size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim), status.st_ino};
    return NULL;
}

const char *gorgon_map_file(const char *path, Mapping *mapping) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return strerror(errno);
    const char *reason = map_descriptor(descriptor, mapping);
    close(descriptor);
    return reason;
}

void gorgon_unmap_file(Mapping mapping) {
    if (mapping.size) munmap((void *)mapping.bytes, mapping.size);
}

void gorgon_prefetch(Mapping mapping) { madvise((void *)mapping.bytes, mapping.size, MADV_WILLNEED); }

static void make_folders(const char *file) {
    char *path = strdup(file);
    for (char *end = path; end && (end = strchr(end + 1, '/'));) {
        *end = '\0';
        mkdir(path, 0777);
        *end = '/';
    }
    free(path);
}

bool gorgon_write_file(const char *path, const char *text) {
    make_folders(path);
    unlink(path);
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor < 0) return false;
    bool written = write(descriptor, text, strlen(text)) == (ssize_t)strlen(text);
    return !close(descriptor) && written;
}

bool gorgon_home_folder(char *path, size_t size) {
    static const char *const PLACES[][2] = {
        {"GORGON_HOME", ""},
        {"XDG_CACHE_HOME", "/gorgon"},
#ifdef __APPLE__
        {"HOME", "/Library/Caches/gorgon"}, /* on iOS, inside the app's container */
#else
        {"HOME", "/.cache/gorgon"},
#endif
    };
    for (size_t index = 0; index < sizeof PLACES / sizeof *PLACES; index++) {
        const char *folder = getenv(PLACES[index][0]);
        if (folder && *folder == '/') return (size_t)snprintf(path, size, "%s%s", folder, PLACES[index][1]) < size;
    }
    return false;
}

void *gorgon_reserve(size_t size, bool huge_pages) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    if (huge_pages) madvise(start, size, MADV_HUGEPAGE);
#else
    (void)huge_pages;
#endif
    return start;
}

bool gorgon_commit(void *start, size_t size) {
    (void)start;
    (void)size;
    return true;
}

void gorgon_discard(void *start, size_t size) {
    uintptr_t mask = (uintptr_t)sysconf(_SC_PAGESIZE) - 1;
    uintptr_t first = ((uintptr_t)start + mask) & ~mask;
    uintptr_t end = ((uintptr_t)start + size) & ~mask;
    if (first >= end) return;
#ifdef __linux__
    madvise((void *)first, end - first, MADV_DONTNEED);
#else /* where advice alone leaves the memory charged to the process */
    mmap((void *)first, end - first, PROT_READ | PROT_WRITE, ANONYMOUS | MAP_FIXED, -1, 0);
#endif
}

void gorgon_release(void *start, size_t size) { munmap(start, size); }

const char *gorgon_load_code(const char *path, void **code) {
    /* The loader knows libraries by name, and would hand back one that this file has since replaced. So the name
     * spells out the file's identity, with a "./" for each set bit and a ".//" for each clear one. */
    struct stat status;
    if (stat(path, &status)) return strerror(errno);
    const char *name = strrchr(path, '/') + 1;
    char *spelling = malloc(strlen(path) + strlen(".//") * INODE_BITS + 1);
    if (!spelling) return strerror(ENOMEM);
    char *end = spelling + sprintf(spelling, "%.*s", (int)(name - path), path);
    for (uint64_t bits = status.st_ino; bits; bits >>= 1) end = stpcpy(end, bits & 1 ? "./" : ".//");
    strcpy(end, name);
    *code = dlopen(spelling, RTLD_NOW | RTLD_LOCAL);
    const char *reason = *code ? NULL : dlerror();
    size_t length = strlen(spelling);
    /* The caller's message names the file, so that spelling is left out. */
    if (reason && !strncmp(reason, spelling, length) && reason[length] == ':') reason += length + strlen(": ");
    free(spelling);
    return reason;
}

AnyFunction gorgon_find_function(void *code, const char *name) { return (AnyFunction)(uintptr_t)dlsym(code, name); }

void gorgon_unload_code(void *code) { dlclose(code); }

int64_t gorgon_process_id(void) { return getpid(); }

uint64_t gorgon_random(void) {
    uint64_t bits = 0;
#if defined(__APPLE__) || defined(__ANDROID__)
    arc4random_buf(&bits, sizeof bits);
#else
    if (getentropy(&bits, sizeof bits)) bits = (uint64_t)(gorgon_seconds() * 1e9) ^ (uint64_t)getpid() << 40;
#endif
    return bits;
}
#endif
