#include "json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "error.h"
#include "unicode.h"

enum {
    MAX_NESTING = 128,     /* bounds the parser's recursion */
    BLOCK_VALUES = 256,    /* allocated at once */
    KEPT_DIGITS = 40,      /* of a number; a double has 17 */
    MAX_EXPONENT = 100000, /* any larger one gives the same infinity or zero */
};
enum { HIGH_SURROGATES = 0xD800, LOW_SURROGATES = 0xDC00, SURROGATES_END = 0xE000, REPLACEMENT_CHARACTER = 0xFFFD };

struct JsonBlock {
    struct JsonBlock *previous;
    size_t used;
    Json values[BLOCK_VALUES];
};

typedef struct {
    const char *at;
    const char *end;
    char *strings; /* where the next one goes; none is longer than its source */
    JsonDocument *document;
} Parser;

/* Steps past `word` if it comes next. The other take_ functions likewise return whether they found their text. */
static bool take(Parser *parser, const char *word) {
    size_t length = strlen(word);
    if ((size_t)(parser->end - parser->at) < length || memcmp(parser->at, word, length)) return false;
    parser->at += length;
    return true;
}

static void skip_space(Parser *parser) {
    while (parser->at < parser->end && *parser->at && strchr(" \t\r\n", *parser->at)) parser->at++;
}

static bool take_mark(Parser *parser, const char *mark) {
    skip_space(parser);
    return take(parser, mark);
}

static bool at_digit(const Parser *parser) {
    return parser->at < parser->end && *parser->at >= '0' && *parser->at <= '9';
}

static bool take_hex(Parser *parser, uint32_t *unit) {
    *unit = 0;
    for (int count = 0; count < 4; count++) {
        int letter = parser->at < parser->end ? *parser->at | 0x20 : 0; /* in lower case */
        if (!at_digit(parser) && (letter < 'a' || letter > 'f')) return false;
        *unit = *unit << 4 | (uint32_t)(letter >= 'a' ? letter - 'a' + 10 : letter - '0');
        parser->at++;
    }
    return true;
}

static void put_character(Parser *parser, uint32_t code) {
    static const uint8_t LEADS[] = {0x00, 0xC0, 0xE0, 0xF0};
    int followers = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *parser->strings++ = (char)(LEADS[followers] | (code >> (6 * followers)));
    while (followers--) *parser->strings++ = (char)(0x80 | ((code >> (6 * followers)) & 0x3F));
}

/* Returns the character of a UTF-16 surrogate and the escape after it, or U+FFFD if they are not a pair. */
static uint32_t complete_surrogate(Parser *parser, uint32_t first) {
    const char *after = parser->at;
    uint32_t second;
    bool has_second = first < LOW_SURROGATES && take(parser, "\\u") && take_hex(parser, &second);
    if (has_second && second >= LOW_SURROGATES && second < SURROGATES_END) {
        return 0x10000 + ((first - HIGH_SURROGATES) << 10) + (second - LOW_SURROGATES);
    }
    parser->at = after;
    return REPLACEMENT_CHARACTER;
}

static bool parse_escape(Parser *parser) {
    static const char WRITTEN[] = "\"\\/bfnrt";
    static const char MEANT[] = "\"\\/\b\f\n\r\t";
    if (!take(parser, "u")) {
        const char *found = parser->at < parser->end && *parser->at ? strchr(WRITTEN, *parser->at++) : NULL;
        if (found) *parser->strings++ = MEANT[found - WRITTEN];
        return found;
    }
    uint32_t code;
    if (!take_hex(parser, &code)) return false;
    if (code >= HIGH_SURROGATES && code < SURROGATES_END) code = complete_surrogate(parser, code);
    put_character(parser, code);
    return true;
}

/* Parses a string whose opening quote has been taken. */
static bool parse_string(Parser *parser, const char **text, size_t *size) {
    *text = parser->strings;
    while (!take(parser, "\"")) {
        if (take(parser, "\\")) {
            if (!parse_escape(parser)) return false;
            continue;
        }
        if (parser->at == parser->end || (unsigned char)*parser->at < ' ') return false;
        size_t length = gorgon_utf8_length(parser->at, (size_t)(parser->end - parser->at));
        if (!length) return false;
        while (length--) *parser->strings++ = *parser->at++;
    }
    *size = (size_t)(parser->strings - *text);
    *parser->strings++ = '\0';
    return true;
}

/* A number without its point, which strtod would expect to be the locale's. */
typedef struct {
    char digits[KEPT_DIGITS + 32];
    size_t count;
    long long exponent;
    uint64_t bits; /* the digits as an integer, modulo 2^64 */
} Decimal;

static bool take_digits(Parser *parser, Decimal *decimal, bool fraction) {
    if (!at_digit(parser)) return false;
    for (; at_digit(parser); parser->at++) {
        decimal->bits = decimal->bits * 10 + (uint64_t)(*parser->at - '0');
        if (decimal->count == KEPT_DIGITS) decimal->exponent++; /* this digit is dropped */
        if (fraction) decimal->exponent--;
        bool significant = decimal->count || *parser->at != '0';
        if (significant && decimal->count < KEPT_DIGITS) decimal->digits[decimal->count++] = *parser->at;
    }
    return true;
}

static bool take_exponent(Parser *parser, Decimal *decimal) {
    bool negative = !take(parser, "+") && take(parser, "-");
    if (!at_digit(parser)) return false;
    long long exponent = 0;
    for (; at_digit(parser); parser->at++) {
        if (exponent < MAX_EXPONENT) exponent = exponent * 10 + (*parser->at - '0');
    }
    decimal->exponent += negative ? -exponent : exponent;
    return true;
}

static bool parse_number(Parser *parser, Json *value) {
    Decimal decimal = {0};
    bool negative = take(parser, "-");
    if (!take(parser, "0") && !take_digits(parser, &decimal, false)) return false;
    const char *integer_end = parser->at;
    if (take(parser, ".") && !take_digits(parser, &decimal, true)) return false;
    if ((take(parser, "e") || take(parser, "E")) && !take_exponent(parser, &decimal)) return false;
    snprintf(decimal.digits + decimal.count, sizeof decimal.digits - decimal.count, "e%lld", decimal.exponent);
    double magnitude = decimal.count ? strtod(decimal.digits, NULL) : 0.0;
    value->kind = parser->at == integer_end ? JSON_INTEGER : JSON_REAL;
    value->number = negative ? -magnitude : magnitude;
    value->bits = negative ? 0 - decimal.bits : decimal.bits;
    return true;
}

static bool parse_word(Parser *parser, Json *value) {
    const struct {
        const char *word;
        JsonKind kind;
        double number;
    } words[] = {
        {"null", JSON_NULL, 0},  {"false", JSON_BOOLEAN, 0},        {"true", JSON_BOOLEAN, 1},
        {"NaN", JSON_REAL, NAN}, {"Infinity", JSON_REAL, INFINITY}, {"-Infinity", JSON_REAL, -INFINITY},
    };
    for (size_t index = 0; index < COUNT_OF(words); index++) {
        if (!take(parser, words[index].word)) continue;
        value->kind = words[index].kind;
        value->number = words[index].number;
        return true;
    }
    return false;
}

static Json *new_value(JsonDocument *document) {
    if (!document->blocks || document->blocks->used == BLOCK_VALUES) {
        struct JsonBlock *block = calloc(1, sizeof *block);
        document->out_of_memory = !block;
        if (!block) return NULL;
        block->previous = document->blocks;
        document->blocks = block;
    }
    return &document->blocks->values[document->blocks->used++];
}

static bool parse_key(Parser *parser, Json *member) {
    size_t size;
    if (!take_mark(parser, "\"") || !parse_string(parser, &member->key, &size)) return false;
    if (strlen(member->key) != size) member->key = ""; /* so that it matches no shorter name */
    return take_mark(parser, ":");
}

static bool parse_value(Parser *parser, Json *value, int depth);

static bool parse_items(Parser *parser, Json *container, JsonKind kind, int depth) {
    const char *closing = kind == JSON_OBJECT ? "}" : "]";
    container->kind = kind;
    if (depth == MAX_NESTING) return false;
    if (take_mark(parser, closing)) return true;
    const Json **link = &container->first;
    do {
        Json *item = new_value(parser->document);
        if (!item || (kind == JSON_OBJECT && !parse_key(parser, item))) return false;
        if (!parse_value(parser, item, depth + 1)) return false;
        *link = item;
        link = &item->next;
        container->size++;
    } while (take_mark(parser, ","));
    return take(parser, closing);
}

static bool parse_value(Parser *parser, Json *value, int depth) {
    if (take_mark(parser, "{")) return parse_items(parser, value, JSON_OBJECT, depth);
    if (take(parser, "[")) return parse_items(parser, value, JSON_ARRAY, depth);
    if (!take(parser, "\"")) return parse_word(parser, value) || parse_number(parser, value);
    value->kind = JSON_STRING;
    return parse_string(parser, &value->text, &value->size);
}

bool gorgon_json_parse(const char *text, size_t size, JsonDocument *document) {
    *document = (JsonDocument){.strings = malloc(size + 1)};
    Json *root = document->strings ? new_value(document) : NULL;
    document->out_of_memory = !root;
    if (!root) return false;
    Parser parser = {text, text + size, document->strings, document};
    take(&parser, "\xEF\xBB\xBF"); /* a byte-order mark */
    bool parsed = parse_value(&parser, root, 0);
    if (parsed) skip_space(&parser);
    document->stopped_at = (size_t)(parser.at - text);
    document->root = parsed && parser.at == parser.end ? root : NULL;
    return document->root;
}

void gorgon_json_free(JsonDocument *document) {
    while (document->blocks) {
        struct JsonBlock *block = document->blocks;
        document->blocks = block->previous;
        free(block);
    }
    free(document->strings);
    *document = (JsonDocument){0};
}

const Json *gorgon_json_get(const Json *object, const char *key) {
    if (!gorgon_json_is(object, JSON_OBJECT)) return NULL;
    const Json *found = NULL;
    JSON_EACH(member, object) {
        if (!strcmp(member->key, key)) found = member;
    }
    return gorgon_json_is(found, JSON_NULL) ? NULL : found;
}

const char *gorgon_json_string(const Json *value) {
    return gorgon_json_is(value, JSON_STRING) && strlen(value->text) == value->size ? value->text : NULL;
}

bool gorgon_json_integer(const Json *value, int64_t lowest, int64_t highest, int64_t *result) {
    if (!gorgon_json_is(value, JSON_INTEGER)) return false;
    if (value->number < (double)lowest || value->number > (double)highest) return false;
    *result = (int64_t)value->number;
    return true;
}
