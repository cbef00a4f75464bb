#include "bundle.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "sha256.h"
#include "verified.h"

enum { MAX_NAME_BYTES = 255 };
static const char *const WEIGHT_FILES[WEIGHT_FILE_COUNT] = {TARGET_WEIGHTS_FILE, DRAFT_WEIGHTS_FILE};

Path gorgon_bundle_path(const Bundle *bundle, const char *name) {
    Path path = bundle->folder;
    size_t length = strlen(path.text);
    const char *separator = path.text[length - 1] == '/' ? "" : "/";
    snprintf(path.text + length, sizeof path.text - length, "%s%s", separator, name);
    return path;
}

static gorgon_status map(const char *path, Mapping *file) {
    const char *reason = gorgon_map_file(path, file);
    if (!reason) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_BUNDLE, "cannot read %s: %s; give the folder of a complete bundle", path, reason);
}

static gorgon_status damaged(const char *path) {
    return gorgon_fail(GORGON_ERROR_BUNDLE, "%s is damaged, or from another bundle; copy the bundle again", path);
}

gorgon_status gorgon_bundle_check(const Bundle *bundle, const char *name) {
    Path path = gorgon_bundle_path(bundle, name);
    Mapping file;
    char digest[SHA256_DIGITS + 1];
    TRY(map(path.text, &file));
    gorgon_sha256(file.bytes, file.size, digest);
    gorgon_unmap_file(file);
    return strcmp(digest, gorgon_json_get(bundle->manifest.files, name)->text) ? damaged(path.text) : GORGON_OK;
}

static gorgon_status read_manifest(Bundle *bundle) {
    Path path = gorgon_bundle_path(bundle, MANIFEST_FILE);
    Mapping file;
    TRY(map(path.text, &file));
    gorgon_status status = gorgon_manifest_parse(file.bytes, file.size, path.text, &bundle->manifest);
    gorgon_unmap_file(file);
    return status;
}

/* Checks the small files. The weights are checked once they are mapped, and the library only if it is loaded. */
static gorgon_status check_files(const Bundle *bundle) {
    const Json *files = bundle->manifest.files;
    const char *folder = bundle->folder.text;
    if (!gorgon_json_get(files, TARGET_WEIGHTS_FILE)) {
        return gorgon_fail(GORGON_ERROR_BUNDLE, "%s has no " TARGET_WEIGHTS_FILE "; add it with `gorgon convert`",
                           folder);
    }
    if (!gorgon_json_get(files, GORGON_TEXT_FILE)) {
        if (gorgon_json_get(files, EMBEDDER_FILE)) { /* one that generates too has a text table */
            return gorgon_fail(GORGON_ERROR_BUNDLE, "%s is of an embedder and this runtime only generates text; %s",
                               folder, "embed or rerank with it in Python");
        }
        return gorgon_fail(GORGON_ERROR_BUNDLE, "%s has no " GORGON_TEXT_FILE "; make it with `gorgon package`",
                           folder);
    }
    JSON_EACH(file, files) {
        bool holds_weights = !strcmp(file->key, TARGET_WEIGHTS_FILE) || !strcmp(file->key, DRAFT_WEIGHTS_FILE);
        if (holds_weights || !strcmp(file->key, LIBRARY_FILE)) continue;
        if (!strcmp(file->key, VISION_WEIGHTS_FILE)) continue; /* this runtime takes no images */
        TRY(gorgon_bundle_check(bundle, file->key));
    }
    return GORGON_OK;
}

static gorgon_status find_weights(Bundle *bundle, size_t file_count, Weights files[WEIGHT_FILE_COUNT]) {
    const Manifest *manifest = &bundle->manifest;
    for (size_t file = 0; file < file_count; file++) {
        Path path = gorgon_bundle_path(bundle, WEIGHT_FILES[file]);
        TRY(map(path.text, &bundle->weight_files[file]));
        TRY(gorgon_weights_parse(bundle->weight_files[file], path.text, &files[file]));
    }
    for (size_t index = 0; index < manifest->tensor_count; index++) {
        const TensorSpec *spec = &manifest->tensors[index];
        if (spec->role != ROLE_WEIGHT) continue;
        for (size_t file = 0; file < file_count && !bundle->weights[index]; file++) {
            bundle->weights[index] = gorgon_weights_find(&files[file], spec);
        }
        if (bundle->weights[index]) continue;
        bool of_drafter = !strncmp(spec->name, "draft.", strlen("draft."));
        const char *name = of_drafter ? DRAFT_WEIGHTS_FILE : TARGET_WEIGHTS_FILE;
        return gorgon_fail(GORGON_ERROR_BUNDLE, "%s lacks %s as " MANIFEST_FILE " describes it; copy the bundle again",
                           gorgon_bundle_path(bundle, name).text, spec->name);
    }
    return GORGON_OK;
}

static gorgon_status map_weights(Bundle *bundle) {
    bundle->weights = calloc(bundle->manifest.tensor_count, sizeof *bundle->weights);
    if (!bundle->weights) return gorgon_out_of_memory();
    Weights files[WEIGHT_FILE_COUNT] = {0};
    gorgon_status status = find_weights(bundle, bundle->manifest.drafter ? WEIGHT_FILE_COUNT : 1, files);
    for (size_t file = 0; file < WEIGHT_FILE_COUNT; file++) gorgon_weights_free(&files[file]);
    return status;
}

static gorgon_status check_weights(const Bundle *bundle) {
    for (size_t file = 0; file < WEIGHT_FILE_COUNT && bundle->weight_files[file].size; file++) {
        const char *name = WEIGHT_FILES[file];
        const Json *digest = gorgon_json_get(bundle->manifest.files, name);
        if (!digest || !gorgon_verified(bundle, name, bundle->weight_files[file], digest->text)) {
            return damaged(gorgon_bundle_path(bundle, name).text);
        }
    }
    return GORGON_OK;
}

static gorgon_status open_text(Bundle *bundle) {
    Path path = gorgon_bundle_path(bundle, GORGON_TEXT_FILE);
    GorgonTextError error;
    TRY(map(path.text, &bundle->text_file));
    bundle->text = gorgon_text_open(bundle->text_file.bytes, bundle->text_file.size, &error);
    return bundle->text ? GORGON_OK : gorgon_fail(GORGON_ERROR_BUNDLE, "%s: %s", path.text, error.message);
}

gorgon_status gorgon_bundle_open(const char *folder, Bundle *bundle) {
    size_t longest_path = strlen(folder) + strlen("/") + MAX_NAME_BYTES;
    if (!*folder || longest_path >= MAX_PATH_BYTES) {
        return gorgon_fail(GORGON_ERROR_ARGUMENT, "the bundle's path has %zu bytes; give its folder", strlen(folder));
    }
    memcpy(bundle->folder.text, folder, strlen(folder) + 1);
    TRY(read_manifest(bundle));
    TRY(check_files(bundle));
    TRY(map_weights(bundle));
    TRY(check_weights(bundle));
    return open_text(bundle);
}

void gorgon_bundle_close(Bundle *bundle) {
    if (bundle->text) gorgon_text_close(bundle->text);
    gorgon_unmap_file(bundle->text_file);
    for (size_t file = 0; file < WEIGHT_FILE_COUNT; file++) gorgon_unmap_file(bundle->weight_files[file]);
    free(bundle->weights);
    gorgon_manifest_free(&bundle->manifest);
}
