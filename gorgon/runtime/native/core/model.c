#include "model.h"

#include <stdlib.h>

#include "error.h"
#include "learned.h"
#include "options.h"
#include "ranges.h"
#include "sized.h"

const char *gorgon_version(void) { return "0.1.0"; }

static gorgon_status read_options(const gorgon_model_options *given, gorgon_model_options *options) {
    *options = (gorgon_model_options){0};
    if (!given) return GORGON_OK;
    TRY(gorgon_read_sized("options", given, SIZE_THROUGH(gorgon_model_options, draft_rows), options, sizeof *options));
    TRY(gorgon_check_range("threads", options->threads, 0, MAX_THREADS));
    TRY(gorgon_check_range("context_size", options->context_size, 0, INT32_MAX));
    TRY(gorgon_check_range("speculation", (int32_t)options->speculation, 0, GORGON_SPECULATION_DRAFTER));
    TRY(gorgon_check_range("no_learning", options->no_learning, 0, 1));
    TRY(gorgon_check_range("reserved", options->reserved, 0, 0));
    return gorgon_check_range("draft_rows", options->draft_rows, 0, MAX_DRAFT_ROWS);
}

static gorgon_status choose_policy(const gorgon_model *model, const gorgon_model_options *options,
                                   DraftPolicy *policy) {
    const Manifest *manifest = &model->bundle.manifest;
    gorgon_speculation speculation = options->speculation;
    if (speculation == GORGON_SPECULATION_DRAFTER && !manifest->drafter) {
        return gorgon_fail(GORGON_ERROR_ARGUMENT, "%s has no drafter; leave speculation automatic, or package one",
                           model->bundle.folder.text);
    }
    bool automatic = speculation == GORGON_SPECULATION_AUTO;
    *policy = (DraftPolicy){
        .lookup = automatic || speculation == GORGON_SPECULATION_LOOKUP,
        .drafter = manifest->drafter && (automatic || speculation == GORGON_SPECULATION_DRAFTER),
        .learned = automatic && gorgon_has_capability(manifest, CAPABILITY_LEARNING),
        .learns = !options->no_learning,
        .forced = !automatic && speculation != GORGON_SPECULATION_OFF,
        .rows = options->draft_rows,
    };
    return GORGON_OK;
}

static gorgon_status load(gorgon_model *model, const char *folder, const gorgon_model_options *options) {
    Bundle *bundle = &model->bundle;
    const Manifest *manifest = &bundle->manifest;
    MemoryPlan plan;
    DraftPolicy policy;
    model->turn = gorgon_lock_create();
    if (!model->turn) return gorgon_out_of_memory();
    model->threads = options->threads ? options->threads : gorgon_pool_default_threads(gorgon_available_cores());
    uint64_t address_space = gorgon_address_space(); /* before the weights take their part */
    TRY(gorgon_bundle_open(folder, bundle));
    TRY(choose_policy(model, options, &policy));
    uint64_t available = options->max_memory ? options->max_memory : gorgon_available_memory();
    TRY(gorgon_plan_memory(manifest, options->context_size, available, address_space, &plan));
    Path path = gorgon_bundle_path(bundle, MANIFEST_FILE);
    TRY(gorgon_tensors_open(manifest, path.text, bundle->weights, plan.blocks, &model->tensors));
    TRY(gorgon_slots_open(&model->tensors, &plan, &model->slots));
    TRY(gorgon_library_open(bundle, model->threads, &model->library));
    for (size_t file = 0; file < WEIGHT_FILE_COUNT; file++) gorgon_prefetch(bundle->weight_files[file]);

    int32_t known = gorgon_text_size(bundle->text);
    model->token_limit = known < manifest->limits.vocabulary ? known : manifest->limits.vocabulary;
    *model->tensors.state.token_limit = model->token_limit;
    *model->tensors.state.context_size = plan.context;
    if (policy.learned) TRY(gorgon_learned_start(bundle, &model->tensors));
    return gorgon_stepper_start(&model->library, &model->tensors, policy, &model->stepper);
}

gorgon_status gorgon_open(const char *bundle_folder, const gorgon_model_options *given, gorgon_model **result) {
    if (!result) return gorgon_null_argument("model");
    *result = NULL;
    if (!bundle_folder) return gorgon_null_argument("bundle_folder");
    gorgon_model_options options;
    TRY(read_options(given, &options));
    gorgon_model *model = calloc(1, sizeof *model);
    if (!model) return gorgon_out_of_memory();
    atomic_init(&model->references, 1);
    model->process = gorgon_process_id();
    gorgon_status status = load(model, bundle_folder, &options);
    if (status == GORGON_OK) {
        *result = model;
    } else {
        gorgon_close(model);
    }
    return status;
}

gorgon_status gorgon_check_process(const gorgon_model *model) {
    if (model->process == gorgon_process_id()) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_ARGUMENT, "the model's threads did not survive a fork; open it in each process");
}

void gorgon_close(gorgon_model *model) {
    if (!model || gorgon_check_process(model) != GORGON_OK) return;
    if (atomic_fetch_sub(&model->references, 1) > 1) return;
    gorgon_library_close(&model->library);
    gorgon_slots_close(&model->slots);
    gorgon_tensors_close(&model->tensors);
    gorgon_bundle_close(&model->bundle);
    gorgon_lock_destroy(model->turn);
    free(model);
}

gorgon_status gorgon_get_model_info(const gorgon_model *model, gorgon_model_info *result) {
    if (!model) return gorgon_null_argument("model");
    const Manifest *manifest = &model->bundle.manifest;
    gorgon_model_info info = {
        .name = manifest->model,
        .quantization = manifest->quantization,
        .drafter = manifest->drafter ? manifest->drafter : "",
        .isa = model->library.isa,
        .context_size = model->slots.plan.context,
        .vocabulary_size = model->token_limit,
        .threads = model->threads,
        .max_sessions = model->slots.plan.sessions,
    };
    return gorgon_write_sized("info", result, SIZE_THROUGH(gorgon_model_info, max_sessions), &info, sizeof info);
}
