/* A mapped safetensors file whose header has been checked against its size. */
#ifndef GORGON_WEIGHTS_H
#define GORGON_WEIGHTS_H

#include "../platform/platform.h"
#include "manifest.h"

typedef struct {
    const char *name;
    const Dtype *dtype;
    const Json *shape;
    const char *data;
    uint64_t bytes;
} Weight;

typedef struct {
    JsonDocument header;
    Weight *tensors; /* sorted by name */
    size_t count;
} Weights;

/* `path` is for messages. The weights are to be freed whether or not this succeeds; their data outlives them. */
gorgon_status gorgon_weights_parse(Mapping file, const char *path, Weights *weights);
void gorgon_weights_free(Weights *weights);

/* Returns the tensor's data, or NULL unless the file has it with that dtype and shape. */
const void *gorgon_weights_find(const Weights *weights, const TensorSpec *spec);

#endif
