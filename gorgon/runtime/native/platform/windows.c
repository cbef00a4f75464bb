/* The whole platform layer on Windows 10 and later. */
#include "platform.h"

#ifdef _WIN32
#define _CRT_RAND_S
#define WIN32_LEAN_AND_MEAN
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <windows.h>

#if defined(GORGON_LINKED_MODELS) && defined(__MINGW64__) && defined(__x86_64__)
/* Model objects probe the stack under MSVC's name. */
__asm__(".text\n.globl __chkstk\n__chkstk: jmp ___chkstk_ms");
#endif

enum { MEMORY_PAGE = 4096 };

static const char *last_reason(void) {
    static _Thread_local char reason[32];
    DWORD code = GetLastError();
    if (code == ERROR_FILE_NOT_FOUND || code == ERROR_PATH_NOT_FOUND) return "no such file or folder";
    if (code == ERROR_ACCESS_DENIED) return "access is denied";
    snprintf(reason, sizeof reason, "Windows error %lu", code);
    return reason;
}

/* Returns the path in UTF-16, which the caller frees, or NULL. */
static wchar_t *widen(const char *path) {
    int length = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
    wchar_t *wide = length ? malloc((size_t)length * sizeof *wide) : NULL;
    if (wide) MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
    return wide;
}

static uint64_t joined(DWORD high, DWORD low) { return (uint64_t)high << 32 | low; }

static int64_t nanoseconds(FILETIME time) {
    const uint64_t ticks_before_1970 = 116444736000000000; /* of 100 ns, since 1601 */
    return (int64_t)((joined(time.dwHighDateTime, time.dwLowDateTime) - ticks_before_1970) * 100);
}

static const char *map_handle(HANDLE file, Mapping *mapping) {
    BY_HANDLE_FILE_INFORMATION about;
    if (!GetFileInformationByHandle(file, &about)) return last_reason();
    Mapping mapped = {
        .bytes = "",
        .size = (size_t)joined(about.nFileSizeHigh, about.nFileSizeLow),
        .modified = nanoseconds(about.ftLastWriteTime),
        .changed = nanoseconds(about.ftCreationTime), /* as Python's st_ctime is here */
        .inode = joined(about.nFileIndexHigh, about.nFileIndexLow),
    };
    if (!mapped.size) {
        *mapping = mapped;
        return NULL;
    }
    HANDLE section = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
    if (!section) return last_reason();
    mapped.bytes = MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0);
    const char *reason = mapped.bytes ? NULL : last_reason();
    CloseHandle(section);
    if (mapped.bytes) *mapping = mapped;
    return reason;
}

const char *gorgon_map_file(const char *path, Mapping *mapping) {
    wchar_t *wide = widen(path);
    if (!wide) return "its name is not UTF-8";
    HANDLE file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING, 0, NULL);
    const char *reason = file == INVALID_HANDLE_VALUE ? last_reason() : map_handle(file, mapping);
    if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
    free(wide);
    return reason;
}

void gorgon_unmap_file(Mapping mapping) {
    if (mapping.size) UnmapViewOfFile(mapping.bytes);
}

void gorgon_prefetch(Mapping mapping) {
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)mapping.bytes, mapping.size};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
}

static void make_folders(wchar_t *file) {
    for (wchar_t *end = file; *end; end++) {
        wchar_t separator = *end;
        if (separator != L'/' && separator != L'\\') continue;
        *end = L'\0';
        CreateDirectoryW(file, NULL);
        *end = separator;
    }
}

bool gorgon_write_file(const char *path, const char *text) {
    wchar_t *wide = widen(path);
    if (!wide) return false;
    make_folders(wide);
    DeleteFileW(wide);
    HANDLE file = CreateFileW(wide, GENERIC_WRITE, FILE_SHARE_READ, NULL, CREATE_NEW, 0, NULL);
    free(wide);
    if (file == INVALID_HANDLE_VALUE) return false;
    DWORD count;
    bool written = WriteFile(file, text, (DWORD)strlen(text), &count, NULL) && count == strlen(text);
    return CloseHandle(file) && written;
}

bool gorgon_home_folder(char *path, size_t size) {
    const char *below = "";
    const wchar_t *folder = _wgetenv(L"GORGON_HOME");
    if (!folder || !*folder) {
        folder = _wgetenv(L"LOCALAPPDATA");
        below = "/gorgon/Cache";
    }
    if (!folder || !*folder) return false;
    if (!WideCharToMultiByte(CP_UTF8, 0, folder, -1, path, (int)(size - strlen(below)), NULL, NULL)) return false;
    strcat(path, below);
    return true;
}

void *gorgon_reserve(size_t size, bool huge_pages) {
    (void)huge_pages;
    return VirtualAlloc(NULL, size, MEM_RESERVE, PAGE_READWRITE);
}

bool gorgon_commit(void *start, size_t size) { return !size || VirtualAlloc(start, size, MEM_COMMIT, PAGE_READWRITE); }

void gorgon_discard(void *start, size_t size) {
    uintptr_t mask = MEMORY_PAGE - 1;
    uintptr_t first = ((uintptr_t)start + mask) & ~mask;
    uintptr_t end = ((uintptr_t)start + size) & ~mask;
    if (first < end) VirtualFree((void *)first, end - first, MEM_DECOMMIT);
}

void gorgon_release(void *start, size_t size) {
    (void)size;
    VirtualFree(start, 0, MEM_RELEASE);
}

const char *gorgon_load_code(const char *path, void **code) {
    wchar_t *wide = widen(path);
    if (!wide) return "its name is not UTF-8";
    *code = LoadLibraryW(wide);
    const char *reason = *code ? NULL : last_reason();
    free(wide);
    return reason;
}

AnyFunction gorgon_find_function(void *code, const char *name) { return (AnyFunction)GetProcAddress(code, name); }

void gorgon_unload_code(void *code) { FreeLibrary(code); }

int64_t gorgon_process_id(void) { return GetCurrentProcessId(); }

uint64_t gorgon_random(void) {
    unsigned int low = 0;
    unsigned int high = 0;
    rand_s(&low);
    rand_s(&high);
    return (uint64_t)high << 32 | low;
}

int32_t gorgon_available_cores(void) {
    DWORD_PTR process;
    DWORD_PTR system;
    int32_t cores = 0;
    if (GetProcessAffinityMask(GetCurrentProcess(), &process, &system)) {
        for (; process; process &= process - 1) cores++;
    }
    return cores ? cores : (int32_t)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

uint64_t gorgon_available_memory(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    return GlobalMemoryStatusEx(&status) ? status.ullAvailPhys : 0;
}

uint64_t gorgon_address_space(void) { return UINT64_MAX; }
#endif
