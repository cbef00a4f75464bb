/* Opens a table. The checksum catches damage; the other checks make every index in the table safe to follow. */
#include "table.h"

#include <stdlib.h>
#include <string.h>

#include "template.h"

enum { VERSION_WORD = 2, SIZE_WORD, CHECKSUM_WORD, HEADER_WORDS };
enum { WORD_BYTES = 4, FIRST_VERSION = 1, LONGEST_VERSION = 3 };
static const char MAGIC[] = "GORGONTX";

/* A letter per column: s is a string, i an id and c a class; capitals may also be GT_NONE; a dot is not an index. */
static const char *const COLUMNS[GT_SECTION_COUNT] = {
    [GT_SETTINGS] = "..Iccc.", [GT_DEFAULTS] = "..........", [GT_STRING_BYTES] = ".",
    [GT_STRING_STARTS] = ".",  [GT_BOUNDARIES] = ".",        [GT_CLASSES] = "..",
    [GT_TOKENS] = "SS",        [GT_STOP_IDS] = ".",          [GT_PREFIX_IDS] = "i",
    [GT_SUFFIX_IDS] = "i",     [GT_STAGES] = "...",          [GT_ADDED] = "si.",
    [GT_ADDED_NORMAL] = "si.", [GT_PATTERNS] = "....",       [GT_DECOMPOSITIONS] = ".s",
    [GT_COMBINING] = "..",     [GT_COMPOSITIONS] = "...",    [GT_BYTE_IDS] = "I",
    [GT_CHARACTER_IDS] = ".i", [GT_MERGE_STARTS] = ".",      [GT_MERGES] = "i.i",
    [GT_WORDS] = "si",         [GT_CONTROLS] = "si",         [GT_RESPELLINGS] = "iI",
    [GT_NODES] = ".....",      [GT_SUPPRESSED_IDS] = "i",
};

static uint32_t string_count(const GorgonText *text) { return gt_rows(text, GT_STRING_STARTS) - 1; }

/* Odd weights make any change to one word show. */
static uint32_t checksum(const uint32_t *words, uint32_t count) {
    uint32_t sum = 0;
    for (uint32_t index = 0; index < count; index++) sum += words[index] * (2 * index + 1);
    return sum;
}

static bool find_sections(GorgonText *text, const uint32_t *words, uint32_t count, uint32_t version) {
    uint32_t listed = version == FIRST_VERSION ? GT_SUPPRESSED_IDS : GT_SECTION_COUNT;
    if (count < listed) return false;
    uint32_t used = listed;
    for (uint32_t name = 0; name < GT_SECTION_COUNT; name++) {
        uint32_t rows = name < listed ? words[name] : 0;
        uint32_t width = (uint32_t)strlen(COLUMNS[name]);
        if (rows > (count - used) / width) return false;
        text->sections[name] = (GtSection){words + used, rows, width};
        used += rows * width;
    }
    return used == count && gt_rows(text, GT_SETTINGS) == 1 && gt_rows(text, GT_DEFAULTS) == 1 &&
           gt_rows(text, GT_STRING_STARTS) > 0 && gt_rows(text, GT_BYTE_IDS) == 256 &&
           gt_rows(text, GT_MERGE_STARTS) == gt_rows(text, GT_TOKENS) + 1 &&
           gt_rows(text, GT_STAGES) <= GT_MAX_STAGES && gt_rows(text, GT_CONTROLS) <= GT_MAX_CONTROLS;
}

/* Returns whether a section of one column never falls, and ends at `limit` or below. */
static bool rises_to(const GorgonText *text, GtSectionName name, uint64_t limit) {
    const GtSection *section = &text->sections[name];
    for (uint32_t row = 1; row < section->rows; row++) {
        if (section->words[row] < section->words[row - 1]) return false;
    }
    return section->rows == 0 || section->words[section->rows - 1] <= limit;
}

static bool column_is_valid(const GorgonText *text, GtSectionName name, int column) {
    char kind = COLUMNS[name][column];
    if (kind == '.') return true;
    bool optional = kind == 'S' || kind == 'I';
    uint32_t limit = gt_rows(text, kind == 'c' ? GT_CLASSES : GT_TOKENS);
    if (kind == 's' || kind == 'S') limit = string_count(text);
    for (uint32_t row = 0; row < gt_rows(text, name); row++) {
        uint32_t value = gt_row(text, name, row)[column];
        if (value >= limit && !(optional && value == GT_NONE)) return false;
    }
    return true;
}

static bool class_is_valid(const GorgonText *text, uint32_t row) {
    const uint32_t *bounds = gt_row(text, GT_CLASSES, row);
    return (uint64_t)bounds[0] + bounds[1] <= gt_rows(text, GT_BOUNDARIES);
}

static bool stage_is_valid(const GorgonText *text, uint32_t row) {
    GtStage stage = gt_stage(text, row);
    switch (stage.kind) {
    case GT_STAGE_ADDED:
    case GT_STAGE_ADDED_NORMAL:
    case GT_STAGE_LONGEST:
    case GT_STAGE_NFC: return true;
    case GT_STAGE_REPLACE:
        return stage.first < string_count(text) && stage.second < string_count(text) &&
               gt_string(text, stage.first).size > 0;
    case GT_STAGE_PREPEND: return stage.first < string_count(text);
    case GT_STAGE_SPLIT: return stage.first < gt_rows(text, GT_PATTERNS);
    default: return false;
    }
}

static bool step_is_valid(const GorgonText *text, uint32_t row) {
    GtStep step = gt_step(text, row);
    uint32_t rows = gt_rows(text, GT_PATTERNS);
    switch (step.kind) {
    case GT_STEP_ACCEPT: return true;
    case GT_STEP_REPEAT:
    case GT_STEP_NOT_AHEAD: return step.operand < gt_rows(text, GT_CLASSES) && row + 1 < rows;
    case GT_STEP_FORK:
    case GT_STEP_JUMP: return step.operand > row && step.operand < rows;
    default: return false;
    }
}

static bool node_is_valid(const GorgonText *text, uint32_t row) {
    GtNode node = gt_node(text, row);
    if (row == 0) return node.operation == GT_OP_NOTHING && !(node.first | node.second | node.third);
    if (node.first >= row || node.second >= row || node.third >= row) return false;
    switch (node.operation) {
    case GT_OP_STRING:
    case GT_OP_UNSUPPORTED: return node.value < string_count(text);
    case GT_OP_VARIABLE:
    case GT_OP_SET:
    case GT_OP_FOR:
    case GT_OP_SELECT: return node.value < text->settings.variable_count;
    default: return node.operation < GT_OP_COUNT;
    }
}

static bool every_row(const GorgonText *text, GtSectionName name, bool (*is_valid)(const GorgonText *, uint32_t)) {
    for (uint32_t row = 0; row < gt_rows(text, name); row++) {
        if (!is_valid(text, row)) return false;
    }
    return true;
}

static bool has_stage(const GorgonText *text, GtStageKind kind) {
    for (uint32_t row = 0; row < gt_rows(text, GT_STAGES); row++) {
        if (gt_stage(text, row).kind == (uint32_t)kind) return true;
    }
    return false;
}

static bool read_sections(GorgonText *text, const uint32_t *words, uint32_t count, uint32_t version) {
    if (!find_sections(text, words, count, version)) return false;
    /* The checksum leaves out the version, and nothing else tells this one from the one before. */
    if (has_stage(text, GT_STAGE_LONGEST) != (version == LONGEST_VERSION)) return false;
    memcpy(&text->settings, gt_row(text, GT_SETTINGS, 0), sizeof text->settings);
    if (text->settings.variable_count < GT_FIXED_VARIABLES || text->settings.variable_count > GT_MAX_VARIABLES ||
        !rises_to(text, GT_STRING_STARTS, (uint64_t)gt_rows(text, GT_STRING_BYTES) * WORD_BYTES) ||
        !rises_to(text, GT_MERGE_STARTS, gt_rows(text, GT_MERGES)) || !rises_to(text, GT_STOP_IDS, INT32_MAX) ||
        !rises_to(text, GT_SUPPRESSED_IDS, INT32_MAX)) {
        return false;
    }
    for (int name = 0; name < GT_SECTION_COUNT; name++) {
        for (int column = 0; COLUMNS[name][column]; column++) {
            if (!column_is_valid(text, (GtSectionName)name, column)) return false;
        }
    }
    for (uint32_t index = 0; index < 2 * gt_rows(text, GT_TOKENS); index++) {
        uint32_t string = text->sections[GT_TOKENS].words[index];
        size_t size = string == GT_NONE ? 0 : gt_string(text, string).size;
        if (size > text->longest_token) text->longest_token = size;
    }
    return every_row(text, GT_CLASSES, class_is_valid) && every_row(text, GT_STAGES, stage_is_valid) &&
           every_row(text, GT_PATTERNS, step_is_valid) && every_row(text, GT_NODES, node_is_valid);
}

static bool read_table(GtTask *task, GorgonText *text, const void *table, size_t size) {
    if (!table || size < HEADER_WORDS * WORD_BYTES || memcmp(table, MAGIC, strlen(MAGIC)) != 0) {
        return gt_fail(task, "not a Gorgon text table; package the model again");
    }
    if ((uintptr_t)table % WORD_BYTES) {
        return gt_fail(task, "the text table is not aligned; load it at a multiple of 4 bytes");
    }
    const uint32_t *words = table;
    if (words[VERSION_WORD] < FIRST_VERSION || words[VERSION_WORD] > GT_VERSION) {
        return gt_fail(task,
                       "the text table has format version %lu, and this runtime reads %d; package the model again",
                       (unsigned long)words[VERSION_WORD], GT_VERSION);
    }
    if ((uint64_t)words[SIZE_WORD] * WORD_BYTES != size) {
        return gt_fail(task, "the text table is cut short or too long; copy it again, or package the model again");
    }
    uint32_t count = words[SIZE_WORD] - HEADER_WORDS;
    if (checksum(words + HEADER_WORDS, count) != words[CHECKSUM_WORD] ||
        !read_sections(text, words + HEADER_WORDS, count, words[VERSION_WORD])) {
        return gt_fail(task, "the text table is damaged; copy it again, or package the model again");
    }
    return true;
}

GorgonText *gorgon_text_open(const void *table, size_t size, GorgonTextError *error) {
    GtTask task = {.error = error};
    GorgonText *text = calloc(1, sizeof *text);
    if (!text) gt_out_of_memory(&task);
    if (text && read_table(&task, text, table, size)) return text;
    free(text);
    return NULL;
}

void gorgon_text_close(GorgonText *text) { free(text); }

int32_t gorgon_text_size(const GorgonText *text) { return (int32_t)gt_rows(text, GT_TOKENS); }

const int32_t *gorgon_text_stop_ids(const GorgonText *text, size_t *count) {
    *count = gt_rows(text, GT_STOP_IDS);
    return (const int32_t *)gt_row(text, GT_STOP_IDS, 0);
}

const int32_t *gorgon_text_suppressed_ids(const GorgonText *text, size_t *count) {
    *count = gt_rows(text, GT_SUPPRESSED_IDS);
    return (const int32_t *)gt_row(text, GT_SUPPRESSED_IDS, 0);
}

GorgonTextDefaults gorgon_text_defaults(const GorgonText *text) {
    GorgonTextDefaults defaults;
    memcpy(&defaults, gt_row(text, GT_DEFAULTS, 0), sizeof defaults);
    return defaults;
}

bool gorgon_text_has_chat(const GorgonText *text) { return gt_rows(text, GT_NODES) > 0; }
