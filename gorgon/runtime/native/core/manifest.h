/* A bundle's manifest.json; see gorgon/formats/manifest.py. */
#ifndef GORGON_MANIFEST_H
#define GORGON_MANIFEST_H

#include "gorgon.h"
#include "json.h"

#define MANIFEST_FILE "manifest.json"
#define LIBRARY_FILE "model.so"
#define TARGET_WEIGHTS_FILE "weights.safetensors"
#define DRAFT_WEIGHTS_FILE "draft.safetensors"
#define VISION_WEIGHTS_FILE "vision.safetensors"
#define EMBEDDER_FILE "embedder.safetensors"
#define LEARNED_FILE "learned.bin"

/* Bounds on a manifest's limits, well above what the compiler writes. */
enum { MAX_LEVELS = 64, MAX_SLOTS = 1024, MAX_ROWS = 4096 };

typedef enum { ROLE_WEIGHT, ROLE_STATE, ROLE_ARENA, ROLE_PAGES, ROLE_WINDOW_PAGES, ROLE_RECURRENT, ROLES } Role;

typedef struct {
    const char *name; /* numpy's */
    const char *code; /* safetensors' */
    uint64_t size;
} Dtype;

typedef struct {
    const char *name;
    Role role;
    const Dtype *dtype;
    const Json *shape;
    uint64_t bytes; /* of one block, for the roles whose count the host chooses */
} TensorSpec;

typedef struct {
    int32_t sequences;
    int32_t rows;    /* in one step */
    int32_t outputs; /* rows that may get logits */
    int32_t context;
    int32_t vocabulary;
    int32_t page;  /* cells in a K/V page, and the most nodes in a draft tree */
    int32_t depth; /* of a draft tree */
    int32_t proposals;
    int32_t biases;
    int32_t window; /* the sliding window's length, or 0 */
} Limits;

typedef struct {
    JsonDocument document; /* owns every string and Json here */
    const char *model;
    const char *quantization;
    const char *symbol_prefix;
    const Json *variants;
    const Json *files;
    const Json *capabilities; /* a list of names, or NULL */
    Limits limits;
    const char *drafter; /* its kind, or NULL */
    bool drafter_reads_text;
    const char *levels[MAX_LEVELS]; /* the entry point that grows the tree from each depth */
    int32_t level_count;
    TensorSpec *tensors;
    size_t tensor_count;
} Manifest;

/* `path` is for messages. The manifest is to be freed whether or not this succeeds. */
gorgon_status gorgon_manifest_parse(const char *text, size_t size, const char *path, Manifest *manifest);
void gorgon_manifest_free(Manifest *manifest);
gorgon_status gorgon_manifest_damaged(const char *path, const char *part);

bool gorgon_has_capability(const Manifest *manifest, const char *name);
/* Returns the bytes of all tensors of a role, counting one block of each pooled one. */
uint64_t gorgon_role_bytes(const Manifest *manifest, Role role);

/* Returns the dtype of that name or code, or NULL. */
const Dtype *gorgon_find_dtype(const char *name);
/* Returns false if `shape` is not a list of sizes, or the tensor is absurdly large. */
bool gorgon_tensor_bytes(const Json *shape, const Dtype *dtype, uint64_t *bytes);

#endif
