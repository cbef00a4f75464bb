/* libFuzzer targets. FUZZ_TARGET names one, and FUZZ_BUNDLE the bundle that serves requests. */
#include <stdlib.h>
#include <string.h>

#include "core/model.h"

static gorgon_session *session;

static void require(bool condition) {
    if (!condition) abort();
}

static void fuzz_manifest(const char *bytes, size_t size) {
    Manifest manifest;
    MemoryPlan plan;
    Tensors tensors = {0};
    if (!gorgon_manifest_parse(bytes, size, "manifest", &manifest) &&
        !gorgon_plan_memory(&manifest, 0, 1 << 28, 1 << 29, &plan)) {
        require(plan.sessions > 0 && plan.context > 0);
        const void **weights = calloc(manifest.tensor_count, sizeof *weights);
        for (size_t index = 0; index < manifest.tensor_count; index++) weights[index] = bytes;
        gorgon_tensors_open(&manifest, "manifest", weights, plan.blocks, &tensors);
        gorgon_tensors_close(&tensors);
        free(weights);
    }
    gorgon_manifest_free(&manifest);
}

static void fuzz_weights(const char *bytes, size_t size) {
    Weights weights;
    if (!gorgon_weights_parse((Mapping){.bytes = bytes, .size = size}, "weights", &weights)) {
        for (const Weight *weight = weights.tensors; weight < weights.tensors + weights.count; weight++) {
            TensorSpec spec = {weight->name, ROLE_WEIGHT, weight->dtype, weight->shape, weight->bytes};
            const char *data = gorgon_weights_find(&weights, &spec);
            require(!data || (data >= bytes && data + weight->bytes <= bytes + size));
        }
    }
    gorgon_weights_free(&weights);
}

/* Checks that what is sent is JSON, and cuts long answers short. */
static bool check_json(const char *json, size_t length, void *count) {
    JsonDocument document;
    require(gorgon_json_parse(json, length, &document));
    gorgon_json_free(&document);
    return ++*(int *)count < 4;
}

static void fuzz_request(const char *bytes, size_t size) {
    if (!session) {
        gorgon_model *model;
        gorgon_model_options options = {.size = sizeof options, .threads = 1, .context_size = 40};
        require(!gorgon_open(getenv("FUZZ_BUNDLE"), &options, &model) && !gorgon_session_open(model, &session));
        gorgon_close(model);
    }
    char *json = calloc(size + 1, 1);
    memcpy(json, bytes, size);
    int count = 0;
    gorgon_status status = gorgon_request(session, json, check_json, &count);
    require(status <= GORGON_ERROR_ARGUMENT || status == GORGON_ERROR_CONTEXT);
    free(json);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    const char *target = getenv("FUZZ_TARGET");
    if (!strcmp(target, "manifest")) fuzz_manifest((const char *)bytes, size);
    else if (!strcmp(target, "weights")) fuzz_weights((const char *)bytes, size);
    else fuzz_request((const char *)bytes, size);
    return 0;
}
