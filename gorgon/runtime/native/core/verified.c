#include "verified.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "sha256.h"

enum { RECORD_VERSION = 1, MAX_RECORD_BYTES = 192, MAX_RECORD_NAME_BYTES = 96 };
enum { ALWAYS_HASH_BYTES = 4 << 20 }; /* a file up to this size takes milliseconds, and gets no record */

static bool has_digest(Mapping file, const char *digest) {
    char found[SHA256_DIGITS + 1];
    gorgon_sha256(file.bytes, file.size, found);
    return !strcmp(found, digest);
}

static bool holds(const char *path, const char *record) {
    Mapping file;
    if (gorgon_map_file(path, &file)) return false;
    bool same = file.size == strlen(record) && !memcmp(file.bytes, record, file.size);
    gorgon_unmap_file(file);
    return same;
}

bool gorgon_verified(const Bundle *bundle, const char *name, Mapping file, const char *digest) {
    if (file.size <= ALWAYS_HASH_BYTES) return has_digest(file, digest);
    char record[MAX_RECORD_BYTES];
    snprintf(record, sizeof record, "gorgon-verified %d %.64s %" PRIu64 " %" PRId64 " %" PRId64 " %" PRIu64 "\n",
             RECORD_VERSION, digest, (uint64_t)file.size, file.modified, file.changed, file.inode);

    char record_name[MAX_RECORD_NAME_BYTES];
    snprintf(record_name, sizeof record_name, ".%s.verified", name);
    Path in_bundle = gorgon_bundle_path(bundle, record_name);
    Path in_home;
    snprintf(record_name, sizeof record_name, "/verified/%" PRIu64 "-%" PRIu64, file.inode, (uint64_t)file.size);
    bool has_home = gorgon_home_folder(in_home.text, sizeof in_home.text - sizeof record_name);
    if (has_home) strcat(in_home.text, record_name);

    if ((has_home && holds(in_home.text, record)) || holds(in_bundle.text, record)) return true;
    if (!has_digest(file, digest)) return false;
    if (!has_home || !gorgon_write_file(in_home.text, record)) gorgon_write_file(in_bundle.text, record);
    return true;
}
