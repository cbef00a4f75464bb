/* Reads JSON as Python's json module does, NaN and Infinity included. */
#ifndef GORGON_JSON_H
#define GORGON_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { JSON_NULL, JSON_BOOLEAN, JSON_INTEGER, JSON_REAL, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonKind;

typedef struct Json {
    JsonKind kind;
    const char *key;          /* within an object */
    const char *text;         /* of a string: UTF-8, then a zero byte */
    size_t size;              /* a string's bytes, or a container's items */
    double number;            /* of a number; 0 or 1 for a boolean */
    uint64_t bits;            /* an integer, modulo 2^64 */
    const struct Json *first; /* of a container's items */
    const struct Json *next;  /* in the container that holds this value */
} Json;

typedef struct {
    const Json *root;
    size_t stopped_at; /* after a failure, the offset of the fault */
    bool out_of_memory;
    char *strings;
    struct JsonBlock *blocks;
} JsonDocument;

/* The document is to be freed whether or not this succeeds. It does not refer to `text`. */
bool gorgon_json_parse(const char *text, size_t size, JsonDocument *document);
void gorgon_json_free(JsonDocument *document);

/* These take NULL for any value. A member that is null counts as absent, and the last of a repeated key wins. */
const Json *gorgon_json_get(const Json *object, const char *key);
/* Returns NULL unless the value is a string without a zero byte. */
const char *gorgon_json_string(const Json *value);
/* Returns false unless the value is an integer in that range, which must lie within 2^53. */
bool gorgon_json_integer(const Json *value, int64_t lowest, int64_t highest, int64_t *result);

static inline bool gorgon_json_is(const Json *value, JsonKind kind) { return value && value->kind == kind; }

#define JSON_EACH(item, container) for (const Json *item = (container)->first; item; item = item->next)

#endif
