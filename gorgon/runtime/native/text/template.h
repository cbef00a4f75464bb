/* The chat format: a Jinja template that the exporter has reduced to a tree of simple operations.
 *
 * An operation either gives what Python would give, or fails. */
#ifndef GORGON_TEXT_TEMPLATE_H
#define GORGON_TEXT_TEMPLATE_H

#include "table.h"

/* The comments list the children, then after a semicolon the node's own value. */
typedef enum {
    GT_OP_NOTHING, /* row 0, which stands for a missing child: None, or no statement */
    GT_OP_CHAIN,   /* one item or statement, the rest */
    /* Statements */
    GT_OP_WRITE, /* value */
    GT_OP_IF,    /* test, then, else */
    GT_OP_FOR,   /* list, body, else; variable */
    GT_OP_BREAK,
    GT_OP_CONTINUE,
    GT_OP_SET,       /* value; variable */
    GT_OP_SET_FIELD, /* namespace, name, value */
    /* Expressions that choose what to evaluate */
    GT_OP_AND,
    GT_OP_OR,
    GT_OP_CHOOSE,   /* test, then, else */
    GT_OP_COLLECT,  /* chain of items, or of keys and values; GtKind */
    GT_OP_SELECT,   /* list, test, result; variable */
    GT_OP_CAPTURE,  /* body, run in a scope of its own */
    GT_OP_MACRO,    /* body */
    GT_OP_CALL,     /* macro, chain of GT_OP_SET for its parameters */
    GT_OP_VARIABLE, /* ; variable */
    /* Expressions of their children's values */
    GT_OP_UNSUPPORTED, /* ; string that names the feature */
    GT_OP_RAISE,       /* message */
    GT_OP_CONSTANT,    /* ; GtKind that needs no data */
    GT_OP_INTEGER,     /* ; the integer */
    GT_OP_STRING,      /* ; string */
    GT_OP_IS,          /* value; a bit for each GtKind */
    GT_OP_NOT,
    GT_OP_EQUAL,
    GT_OP_LESS,
    GT_OP_IN,
    GT_OP_ADD,
    GT_OP_SUBTRACT,
    GT_OP_MULTIPLY,
    GT_OP_DIVIDE,
    GT_OP_MODULO,
    GT_OP_ITEM,  /* container, key; whether Python might find a method of that name instead */
    GT_OP_GET,   /* dict, key, default */
    GT_OP_SLICE, /* sequence, list of start and stop, step */
    GT_OP_RANGE, /* start, stop, step */
    GT_OP_LENGTH,
    GT_OP_LIST,
    GT_OP_TEXT,  /* value, as Python's str() */
    GT_OP_STRIP, /* string, characters; 1 for the left end, 2 for the right, 3 for both */
    GT_OP_AFFIX, /* string, affix; 0 for startswith, 1 for endswith */
    GT_OP_SPLIT, /* string, separator, most cuts */
    GT_OP_JOIN,  /* list, separator */
    GT_OP_CASE,  /* string; 1 for a capital first letter, 2 for capitals after it, 3 for both */
    GT_OP_DATE,  /* format */
    GT_OP_COUNT
} GtOperation;

/* A node's three children are earlier rows, and the last row is the root. */
typedef struct {
    uint32_t operation;
    uint32_t value;
    uint32_t first;
    uint32_t second;
    uint32_t third;
} GtNode;

enum { GT_VARIABLE_MESSAGES, GT_VARIABLE_LOOP_ITEMS, GT_VARIABLE_LOOP_INDEX, GT_FIXED_VARIABLES };

typedef enum {
    GT_KIND_UNDEFINED,
    GT_KIND_NONE,
    GT_KIND_FALSE,
    GT_KIND_TRUE,
    GT_KIND_INTEGER,
    GT_KIND_STRING,
    GT_KIND_LIST,
    GT_KIND_DICT,
    GT_KIND_NAMESPACE,
    GT_KIND_MACRO,
} GtKind;

typedef struct GtValue {
    GtKind kind;
    uint32_t size; /* in bytes or items */
    union {
        int64_t integer; /* also a boolean's 0 or 1, and a macro's body */
        const char *bytes;
        struct GtValue *items; /* a dict's keys and values alternate; a namespace has one item, its current dict */
    };
} GtValue;

#define GT_UNDEFINED ((GtValue){.kind = GT_KIND_UNDEFINED})
enum { GT_MAX_DEPTH = 128, GT_MAX_QUOTED = 140 };
enum { GT_MASK_LENGTH = 40 }; /* about as many characters as a mask has in the Python engine */

typedef struct {
    const GorgonText *text;
    GtTask *task;
    const struct tm *now;
    struct tm clock;      /* `now`, once it has been read from the system */
    GtBuffer allocations; /* pointers, all released at the end */
    GtValue *globals;
    int depth;
    bool aliasing; /* the format's own strings give their control tokens as aliases */
} GtRenderer;

static inline GtNode gt_node(const GorgonText *text, uint32_t row) {
    const uint32_t *words = gt_row(text, GT_NODES, row);
    return (GtNode){words[0], words[1], words[2], words[3], words[4]};
}

static inline GtSpan gt_control_text(const GorgonText *text, uint32_t row) {
    return gt_string(text, gt_row(text, GT_CONTROLS, row)[0]);
}

/* Returns how much of the text fits in an error. */
static inline int gt_quoted_size(GtSpan text) { return text.size < GT_MAX_QUOTED ? (int)text.size : GT_MAX_QUOTED; }

static inline GtValue gt_text_value(GtSpan span) {
    return (GtValue){.kind = GT_KIND_STRING, .size = (uint32_t)span.size, .bytes = span.bytes};
}

static inline bool gt_is_number(GtValue value) { return value.kind >= GT_KIND_FALSE && value.kind <= GT_KIND_INTEGER; }

static inline GtValue gt_boolean(bool truth) {
    return (GtValue){.kind = truth ? GT_KIND_TRUE : GT_KIND_FALSE, .integer = truth};
}

/* render.c */
void gt_render(GtRenderer *renderer, GtValue messages, GtBuffer *output);

/* values.c. After a failure these give undefined, or something empty. */
GtValue gt_unsupported(GtRenderer *renderer, const char *feature);
GtValue gt_new_items(GtRenderer *renderer, GtKind kind, size_t count);
/* Returns the buffer's text as a value, and takes over its memory. */
GtValue gt_keep_string(GtRenderer *renderer, GtBuffer *buffer);
void gt_release_values(GtRenderer *renderer);
GtValue gt_integer(GtRenderer *renderer, int64_t integer);
int64_t gt_as_integer(GtRenderer *renderer, GtValue value);
GtSpan gt_as_string(GtRenderer *renderer, GtValue value);
GtValue gt_as_list(GtRenderer *renderer, GtValue value);
bool gt_is_true(GtValue value);
bool gt_equal(GtRenderer *renderer, GtValue left, GtValue right);
/* Returns a dict's or namespace's value for the key, or NULL. */
GtValue *gt_field(GtRenderer *renderer, GtValue container, GtValue key);
void gt_set_field(GtRenderer *renderer, GtValue container, GtValue key, GtValue value);

/* operations.c */
GtValue gt_apply(GtRenderer *renderer, GtNode node, GtValue first, GtValue second, GtValue third);

/* controls.c */
bool gt_has_mask(GtSpan text);
/* Steps past a control token's text and gives its row, or past one character and gives GT_NONE. */
uint32_t gt_next_control(const GorgonText *text, GtSpan input, size_t *position);
/* Writes each control token's text as the character `first_stand_in` + its row, and each mask as its text. */
void gt_swap_controls(const GorgonText *text, GtTask *task, GtSpan input, uint32_t first_stand_in, GtBuffer *output);

/* strings.c */
void gt_write(GtRenderer *renderer, GtValue value, GtBuffer *output);
GtValue gt_characters(GtRenderer *renderer, GtSpan text);
GtValue gt_strip(GtRenderer *renderer, GtSpan text, GtValue characters, bool left, bool right);
GtValue gt_split(GtRenderer *renderer, GtSpan text, GtSpan separator, int64_t most_cuts);
GtValue gt_join(GtRenderer *renderer, GtValue list, GtSpan separator);
GtValue gt_change_case(GtRenderer *renderer, GtSpan text, bool capital_first, bool capital_rest);

/* date.c */
GtValue gt_format_date(GtRenderer *renderer, GtSpan format);

#endif
