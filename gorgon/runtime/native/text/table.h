/* The table's layout, which gorgon/packaging/apps/text_export/table.py writes.
 *
 * All of it is little-endian 32-bit words: the magic (two words), the version, the size in words, the checksum, each
 * section's number of rows, then the sections' rows. Rows that are searched are sorted by their first columns. */
#ifndef GORGON_TEXT_TABLE_H
#define GORGON_TEXT_TABLE_H

#include "support.h"

#define GT_NONE UINT32_MAX
enum { GT_VERSION = 3, GT_MAX_STAGES = 32, GT_MAX_VARIABLES = 1024, GT_MAX_CONTROLS = 0x40000 };

/* A chat's control tokens pass as characters beyond Unicode, which no input holds: masks stand for their text in a
 * message, and aliases for the tokens themselves. Both count from here, by the row of GT_CONTROLS. */
enum { GT_FIRST_MASK = 0x140000, GT_FIRST_ALIAS = GT_FIRST_MASK + GT_MAX_CONTROLS };

typedef enum {
    GT_SETTINGS,       /* one GtSettings */
    GT_DEFAULTS,       /* one GorgonTextDefaults */
    GT_STRING_BYTES,   /* four bytes */
    GT_STRING_STARTS,  /* where each string starts, and the last one ends */
    GT_BOUNDARIES,     /* a character at which a class starts or stops holding */
    GT_CLASSES,        /* first boundary, number of boundaries */
    GT_TOKENS,         /* by id: its text, and its text when it comes first; GT_NONE if it has none */
    GT_STOP_IDS,       /* id */
    GT_PREFIX_IDS,     /* id put before raw text */
    GT_SUFFIX_IDS,     /* id put after raw text */
    GT_STAGES,         /* GtStageKind, two operands */
    GT_ADDED,          /* text, id, GtAddedFlags: matched before normalising */
    GT_ADDED_NORMAL,   /* the same, matched after normalising */
    GT_PATTERNS,       /* GtPatternStep, three operands */
    GT_DECOMPOSITIONS, /* character, its canonical decomposition */
    GT_COMBINING,      /* character, the rank of its combining class */
    GT_COMPOSITIONS,   /* two characters, their composite */
    GT_BYTE_IDS,       /* by byte: id or GT_NONE */
    GT_CHARACTER_IDS,  /* character, id */
    GT_MERGE_STARTS,   /* by left id: its first row of GT_MERGES; then the number of rows */
    GT_MERGES,         /* right id, rank, merged id */
    GT_WORDS,          /* text, id: words that are looked up whole before any merging */
    GT_CONTROLS,       /* text, id */
    GT_RESPELLINGS,    /* a control token's id, one of the ids that spell its text or GT_NONE */
    GT_NODES,          /* one GtNode of the chat format */
    GT_SUPPRESSED_IDS, /* id that no answer may hold; version 1 lacks this section */
    GT_SECTION_COUNT
} GtSectionName;

typedef struct {
    uint32_t byte_level;
    uint32_t fuse_unknown;
    uint32_t unknown_id;
    uint32_t space_class; /* what an added token may strip beside itself */
    uint32_t word_class;  /* what a single-word added token may not touch */
    uint32_t trim_class;  /* what a chat format trims */
    uint32_t variable_count;
} GtSettings;

/* Each stage turns a piece of text into pieces for the next. The last one's pieces are words, which are merged. */
typedef enum {
    GT_STAGE_ADDED,
    GT_STAGE_ADDED_NORMAL,
    GT_STAGE_NFC,
    GT_STAGE_REPLACE, /* old text, new text */
    GT_STAGE_PREPEND, /* text, GtPrependFlags */
    GT_STAGE_SPLIT,   /* first row of GT_PATTERNS, GtSplitFlags */
    GT_STAGE_LONGEST, /* cuts off the longest of GT_WORDS, again and again; only in version 3 */
} GtStageKind;

typedef enum { GT_UNLESS_PRESENT = 1, GT_ONLY_AT_START = 2, GT_IF_PRESENT = 4 } GtPrependFlags;

/* A pattern cuts text into matches and the gaps between them. These say which neighbours stay one piece. */
typedef enum {
    GT_JOIN_GAP_MATCH = 1,
    GT_JOIN_MATCH_GAP = 2,
    GT_JOIN_MATCHES = 4,
    GT_DROP_GAPS = 8,
    GT_DROP_MATCHES = 16,
} GtSplitFlags;

typedef enum { GT_LSTRIP = 1, GT_RSTRIP = 2, GT_SINGLE_WORD = 4, GT_SPECIAL = 8, GT_ALIAS = 16 } GtAddedFlags;

typedef enum {
    GT_STEP_ACCEPT,
    GT_STEP_REPEAT,    /* class, fewest, most: greedy */
    GT_STEP_NOT_AHEAD, /* class */
    GT_STEP_FORK,      /* a later row, tried if the next one fails */
    GT_STEP_JUMP,      /* a later row */
} GtPatternStep;

typedef struct {
    const uint32_t *words;
    uint32_t rows;
    uint32_t width;
} GtSection;

struct GorgonText {
    GtSection sections[GT_SECTION_COUNT];
    GtSettings settings;
    size_t longest_token;
};

static inline uint32_t gt_rows(const GorgonText *text, GtSectionName name) { return text->sections[name].rows; }

static inline const uint32_t *gt_row(const GorgonText *text, GtSectionName name, uint32_t row) {
    return text->sections[name].words + (size_t)row * text->sections[name].width;
}

static inline GtSpan gt_string(const GorgonText *text, uint32_t index) {
    const uint32_t *starts = gt_row(text, GT_STRING_STARTS, index);
    return (GtSpan){(const char *)text->sections[GT_STRING_BYTES].words + starts[0], starts[1] - starts[0]};
}

/* A row of GT_ADDED or GT_ADDED_NORMAL. */
typedef struct {
    GtSpan text;
    uint32_t id;
    uint32_t flags;
} GtAddedToken;

static inline GtAddedToken gt_added_token(const GorgonText *text, GtSectionName name, uint32_t row) {
    const uint32_t *words = gt_row(text, name, row);
    return (GtAddedToken){gt_string(text, words[0]), words[1], words[2]};
}

/* A row of GT_STAGES. GtStageKind says what the operands are. */
typedef struct {
    uint32_t kind;
    uint32_t first;
    uint32_t second;
} GtStage;

static inline GtStage gt_stage(const GorgonText *text, uint32_t row) {
    const uint32_t *words = gt_row(text, GT_STAGES, row);
    return (GtStage){words[0], words[1], words[2]};
}

/* A row of GT_PATTERNS. GtPatternStep says what the operand is. */
typedef struct {
    uint32_t kind;
    uint32_t operand;
    uint32_t fewest;
    uint32_t most;
} GtStep;

static inline GtStep gt_step(const GorgonText *text, uint32_t row) {
    const uint32_t *words = gt_row(text, GT_PATTERNS, row);
    return (GtStep){words[0], words[1], words[2], words[3]};
}

/* Returns the first row in [low, high) whose `column` is at least `key`, or `high`. */
uint32_t gt_lower_bound(const GorgonText *text, GtSectionName name, uint32_t low, uint32_t high, int column,
                        uint32_t key);
/* Returns the second column of the row that starts with `key`, or GT_NONE. */
uint32_t gt_look_up(const GorgonText *text, GtSectionName name, uint32_t key);
/* Returns the row with the longest text that `input` starts with, or GT_NONE. */
uint32_t gt_longest_prefix(const GorgonText *text, GtSectionName name, GtSpan input);
bool gt_in_class(const GorgonText *text, uint32_t class_index, uint32_t character);

#endif
