#include "manifest.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "sha256.h"

enum { FORMAT_VERSION = 1, ABI_VERSION = 1, MAX_TENSORS = 1 << 20, MAX_COUNT = 1 << 24 };
static const int64_t MAX_TENSOR_BYTES = (int64_t)1 << 40; /* so that no sum of sizes overflows */

static const Dtype DTYPES[] = {
    {"bool", "BOOL", 1},   {"uint8", "U8", 1},    {"uint16", "U16", 2},    {"uint32", "U32", 4}, {"uint64", "U64", 8},
    {"int8", "I8", 1},     {"int16", "I16", 2},   {"int32", "I32", 4},     {"int64", "I64", 8},  {"float16", "F16", 2},
    {"float32", "F32", 4}, {"float64", "F64", 8}, {"bfloat16", "BF16", 2},
};
static const char *const ROLE_NAMES[ROLES] = {"weight", "state", "arena", "pages", "window_pages", "recurrent"};

const Dtype *gorgon_find_dtype(const char *name) {
    for (size_t index = 0; name && index < COUNT_OF(DTYPES); index++) {
        if (!strcmp(DTYPES[index].name, name) || !strcmp(DTYPES[index].code, name)) return &DTYPES[index];
    }
    return NULL;
}

bool gorgon_tensor_bytes(const Json *shape, const Dtype *dtype, uint64_t *bytes) {
    if (!dtype || !gorgon_json_is(shape, JSON_ARRAY)) return false;
    int64_t product = (int64_t)dtype->size;
    int64_t size;
    JSON_EACH(item, shape) {
        if (!gorgon_json_integer(item, 0, MAX_TENSOR_BYTES / (product ? product : 1), &size)) return false;
        product *= size;
    }
    *bytes = (uint64_t)product;
    return true;
}

uint64_t gorgon_role_bytes(const Manifest *manifest, Role role) {
    uint64_t bytes = 0;
    for (size_t index = 0; index < manifest->tensor_count; index++) {
        if (manifest->tensors[index].role == role) bytes += manifest->tensors[index].bytes;
    }
    return bytes;
}

bool gorgon_has_capability(const Manifest *manifest, const char *name) {
    if (!manifest->capabilities) return false;
    JSON_EACH(capability, manifest->capabilities) {
        if (!strcmp(capability->text, name)) return true;
    }
    return false;
}

static const char *string_at(const Json *object, const char *key) {
    return gorgon_json_string(gorgon_json_get(object, key));
}

static bool count_at(const Json *object, const char *key, int32_t lowest, int32_t highest, int32_t *count) {
    int64_t value;
    if (!gorgon_json_integer(gorgon_json_get(object, key), lowest, highest, &value)) return false;
    *count = (int32_t)value;
    return true;
}

static bool are_strings(const Json *list) {
    if (!gorgon_json_is(list, JSON_ARRAY)) return false;
    JSON_EACH(item, list) {
        if (!gorgon_json_string(item)) return false;
    }
    return true;
}

static bool read_outputs(const Json *object, Limits *limits) {
    if (gorgon_json_get(object, "outputs") && !count_at(object, "outputs", 0, MAX_ROWS, &limits->outputs)) return false;
    if (!limits->outputs) limits->outputs = limits->rows;
    return true;
}

static bool read_limits(const Json *object, Limits *limits) {
    return count_at(object, "sequences", 1, MAX_SLOTS, &limits->sequences) &&
           count_at(object, "rows", 1, MAX_ROWS, &limits->rows) && read_outputs(object, limits) &&
           count_at(object, "context", 1, MAX_COUNT, &limits->context) &&
           count_at(object, "page", 1, MAX_ROWS, &limits->page) &&
           count_at(object, "depth", 1, MAX_LEVELS, &limits->depth) &&
           count_at(object, "proposals", 1, MAX_COUNT, &limits->proposals) &&
           count_at(object, "biases", 1, MAX_COUNT, &limits->biases) &&
           (!gorgon_json_get(object, "window") || count_at(object, "window", 0, INT32_MAX, &limits->window));
}

static bool check_variants(const Json *variants) {
    if (!gorgon_json_is(variants, JSON_ARRAY) || !variants->size) return false;
    JSON_EACH(variant, variants) {
        if (!string_at(variant, "isa") || !are_strings(gorgon_json_get(variant, "cpu_features"))) return false;
    }
    return true;
}

/* A manifest that names no back end is for another one if it lists a library that is named after its platform. */
static bool is_for_cpu(const Json *root) {
    const char *backend = string_at(root, "backend");
    if (backend) return !strcmp(backend, "cpu");
    const char *platform = string_at(root, "platform");
    char library[64];
    snprintf(library, sizeof library, "model.%s", platform ? platform : "");
    return !gorgon_json_get(gorgon_json_get(root, "files"), library);
}

/* An encoder that has the model's own weights is the whole model. Any other is a vision tower, which text ignores. */
static bool is_only_an_encoder(const Json *root) {
    const char *origin = string_at(gorgon_json_get(root, "encoder"), "origin");
    return origin && !strcmp(origin, "target");
}

static bool check_files(const Json *files) {
    if (!gorgon_json_is(files, JSON_OBJECT)) return false;
    JSON_EACH(file, files) {
        if (!gorgon_json_string(file) || strpbrk(file->key, "/\\:")) return false;
    }
    return true;
}

static bool read_drafter(const Json *drafter, Manifest *manifest) {
    if (!drafter) return true;
    const Json *levels = gorgon_json_get(drafter, "levels");
    const Json *reads_text = gorgon_json_get(drafter, "reads_text");
    manifest->drafter = string_at(drafter, "kind");
    if (!manifest->drafter || !gorgon_json_is(reads_text, JSON_BOOLEAN)) return false;
    if (!are_strings(levels) || !levels->size || levels->size > (size_t)manifest->limits.depth) return false;
    manifest->drafter_reads_text = reads_text->number != 0;
    JSON_EACH(level, levels) manifest->levels[manifest->level_count++] = level->text;
    return true;
}

static bool read_tensor(const Json *object, const Limits *limits, TensorSpec *tensor) {
    const char *role = string_at(object, "role");
    tensor->name = string_at(object, "name");
    tensor->dtype = gorgon_find_dtype(string_at(object, "dtype"));
    tensor->shape = gorgon_json_get(object, "shape");
    if (!role || !tensor->name || !gorgon_tensor_bytes(tensor->shape, tensor->dtype, &tensor->bytes)) return false;
    while (tensor->role < ROLES && strcmp(ROLE_NAMES[tensor->role], role)) tensor->role++;
    return tensor->role < ROLES && (tensor->role != ROLE_WINDOW_PAGES || limits->window);
}

static gorgon_status read_tensors(const Json *list, const char *path, Manifest *manifest) {
    if (!gorgon_json_is(list, JSON_ARRAY) || !list->size || list->size > MAX_TENSORS) {
        return gorgon_manifest_damaged(path, "tensors");
    }
    manifest->tensors = calloc(list->size, sizeof *manifest->tensors);
    if (!manifest->tensors) return gorgon_out_of_memory();
    JSON_EACH(item, list) {
        TensorSpec *tensor = &manifest->tensors[manifest->tensor_count++];
        if (!read_tensor(item, &manifest->limits, tensor)) {
            return gorgon_manifest_damaged(path, tensor->name ? tensor->name : "tensors");
        }
    }
    return GORGON_OK;
}

static gorgon_status check_version(const Json *root, const char *key, int32_t supported, const char *path) {
    int32_t found;
    if (!count_at(root, key, 0, INT32_MAX, &found)) return gorgon_manifest_damaged(path, key);
    if (found == supported) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_BUNDLE,
                       "%s has %s %d and this runtime reads %d; make both with the same version of Gorgon", path, key,
                       found, supported);
}

/* A manifest may end with the SHA-256 of all that comes before. Returns false only if it does, and that differs. */
static bool checksum_holds(const char *text, size_t size) {
    static const char OPENING[] = ", \"checksum\": \"";
    static const char CLOSING[] = "\"}";
    size_t opening = strlen(OPENING);
    size_t ending = opening + SHA256_DIGITS + strlen(CLOSING);
    if (size < ending || memcmp(text + size - ending, OPENING, opening)) return true;
    char digest[SHA256_DIGITS + 1];
    gorgon_sha256(text, size - ending, digest);
    return !memcmp(digest, text + size - ending + opening, SHA256_DIGITS);
}

/* Reads all but the tensors. Returns the name of the first field that is malformed, or NULL. */
static const char *read_fields(const Json *root, Manifest *manifest) {
    manifest->model = string_at(root, "model");
    manifest->quantization = string_at(root, "quantization");
    manifest->symbol_prefix = string_at(root, "symbol_prefix");
    manifest->variants = gorgon_json_get(root, "variants");
    manifest->files = gorgon_json_get(root, "files");
    manifest->capabilities = gorgon_json_get(root, "capabilities");
    if (!manifest->model) return "model";
    if (!manifest->quantization) return "quantization";
    if (!manifest->symbol_prefix) return "symbol_prefix";
    if (!count_at(root, "vocabulary", 1, MAX_COUNT, &manifest->limits.vocabulary)) return "vocabulary";
    if (!read_limits(gorgon_json_get(root, "limits"), &manifest->limits)) return "limits";
    if (!check_variants(manifest->variants)) return "variants";
    if (!check_files(manifest->files)) return "files";
    if (!read_drafter(gorgon_json_get(root, "drafter"), manifest)) return "drafter";
    if (manifest->capabilities && !are_strings(manifest->capabilities)) return "capabilities";
    return NULL;
}

gorgon_status gorgon_manifest_parse(const char *text, size_t size, const char *path, Manifest *manifest) {
    *manifest = (Manifest){0};
    if (!gorgon_json_parse(text, size, &manifest->document)) {
        return manifest->document.out_of_memory ? gorgon_out_of_memory() : gorgon_manifest_damaged(path, "not JSON");
    }
    const Json *root = manifest->document.root;
    TRY(check_version(root, "format_version", FORMAT_VERSION, path));
    TRY(check_version(root, "abi_version", ABI_VERSION, path));
    if (!is_for_cpu(root)) {
        return gorgon_fail(GORGON_ERROR_BUNDLE, "%s is compiled for GPUs and this runtime uses the CPU; %s", path,
                           "make the bundle with `gorgon package`");
    }
    if (is_only_an_encoder(root)) {
        return gorgon_fail(GORGON_ERROR_BUNDLE, "%s is of an encoder and this runtime only generates text; %s", path,
                           "embed or rerank with it in Python");
    }
    const char *fault = read_fields(root, manifest);
    if (fault) return gorgon_manifest_damaged(path, fault);
    TRY(read_tensors(gorgon_json_get(root, "tensors"), path, manifest));
    return checksum_holds(text, size) ? GORGON_OK : gorgon_manifest_damaged(path, "checksum");
}

void gorgon_manifest_free(Manifest *manifest) {
    free(manifest->tensors);
    gorgon_json_free(&manifest->document);
}

gorgon_status gorgon_manifest_damaged(const char *path, const char *part) {
    return gorgon_fail(GORGON_ERROR_BUNDLE, "%s is damaged (%s); copy the bundle again, or make it again", path, part);
}
