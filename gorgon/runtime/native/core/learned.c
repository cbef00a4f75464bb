#include "learned.h"

#include <string.h>

#include "error.h"
#include "model.h"
#include "sized.h"

static const char MAGIC[8] = {'G', 'O', 'R', 'G', 'O', 'N', 'L', 'D'};
enum { VERSION = 1 };

typedef struct {
    char magic[sizeof MAGIC];
    uint32_t version;
    uint32_t vocabulary;
    uint32_t entries; /* of the tensor */
    uint32_t records;
} Header;

typedef struct {
    int32_t words[LEARNED_WORDS];
} Entry;

typedef struct {
    uint32_t index;
    Entry entry;
} Record;

static Header header_of(const Tensors *tensors) {
    Header header = {
        .version = VERSION,
        .vocabulary = (uint32_t)tensors->manifest->limits.vocabulary,
        .entries = (uint32_t)(LEARNED_TABLES * tensors->state.widths.learned_entries),
    };
    memcpy(header.magic, MAGIC, sizeof MAGIC);
    return header;
}

/* The bytes need not be aligned. */
static Record record_at(const char *bytes, size_t index) {
    Record record;
    memcpy(&record, bytes + sizeof(Header) + index * sizeof record, sizeof record);
    return record;
}

/* Returns what is wrong with the bytes, or else NULL once they have replaced the tables. */
static const char *restore(const Tensors *tensors, const char *bytes, size_t size) {
    Header own = header_of(tensors);
    Header given;
    if (size < sizeof given || memcmp(bytes, MAGIC, sizeof MAGIC)) return "is not from the learned drafter";
    memcpy(&given, bytes, sizeof given);
    if (given.version != VERSION) return "is from a newer Gorgon";
    if (given.vocabulary != own.vocabulary || given.entries != own.entries) return "is from another vocabulary";
    if (size != sizeof given + (uint64_t)given.records * sizeof(Record)) return "is damaged";
    for (size_t index = 0; index < given.records; index++) {
        if (record_at(bytes, index).index >= own.entries) return "is damaged";
    }
    Entry *entries = (Entry *)tensors->state.learned;
    memset(entries, 0, own.entries * sizeof *entries);
    for (size_t index = 0; index < given.records; index++) {
        Record record = record_at(bytes, index);
        entries[record.index] = record.entry;
    }
    return NULL;
}

gorgon_status gorgon_learned_start(const Bundle *bundle, const Tensors *tensors) {
    if (!gorgon_json_get(bundle->manifest.files, LEARNED_FILE)) return GORGON_OK;
    Path path = gorgon_bundle_path(bundle, LEARNED_FILE);
    Mapping file;
    const char *fault = "cannot be read";
    if (!gorgon_map_file(path.text, &file)) {
        fault = restore(tensors, file.bytes, file.size);
        gorgon_unmap_file(file);
    }
    return fault ? gorgon_fail(GORGON_ERROR_BUNDLE, "%s %s; copy the bundle again", path.text, fault) : GORGON_OK;
}

static gorgon_status check_model(const gorgon_model *model) {
    if (!model) return gorgon_null_argument("model");
    TRY(gorgon_check_process(model));
    if (model->stepper.policy.learned) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_ARGUMENT,
                       "the model runs without the learned drafter; leave speculation automatic, with a newer bundle");
}

gorgon_status gorgon_set_learned(gorgon_model *model, const void *bytes, size_t size) {
    TRY(check_model(model));
    if (!bytes) return gorgon_null_argument("bytes");
    gorgon_lock(model->turn);
    const char *fault = restore(&model->tensors, bytes, size);
    gorgon_unlock(model->turn);
    return fault ? gorgon_fail(GORGON_ERROR_ARGUMENT, "the learned data %s; go on without it", fault) : GORGON_OK;
}

gorgon_status gorgon_get_learned(gorgon_model *model, void *buffer, size_t capacity, size_t *size) {
    TRY(check_model(model));
    if (!size) return gorgon_null_argument("size");
    Header header = header_of(&model->tensors);
    size_t most = sizeof header + header.entries * sizeof(Record);
    *size = most;
    if (!buffer) return GORGON_OK;
    if (capacity < most) return gorgon_fail(GORGON_ERROR_ARGUMENT, "capacity is %zu; give %zu", capacity, most);

    static const Entry UNUSED;
    const Entry *entries = (const Entry *)model->tensors.state.learned;
    char *records = (char *)buffer + sizeof header;
    gorgon_lock(model->turn);
    for (uint32_t index = 0; index < header.entries; index++) {
        if (!memcmp(&entries[index], &UNUSED, sizeof UNUSED)) continue;
        Record record = {index, entries[index]};
        memcpy(records + header.records++ * sizeof record, &record, sizeof record);
    }
    gorgon_unlock(model->turn);
    memcpy(buffer, &header, sizeof header);
    *size = sizeof header + header.records * sizeof(Record);
    return GORGON_OK;
}
