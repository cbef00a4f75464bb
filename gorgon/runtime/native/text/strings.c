/* Python's string methods, for a chat format. */
#include <stdio.h>
#include <string.h>

#include "template.h"

void gt_write(GtRenderer *renderer, GtValue value, GtBuffer *output) {
    char digits[24];
    const char *word = digits;
    switch (value.kind) {
    case GT_KIND_STRING: gt_append(renderer->task, output, gt_as_string(renderer, value)); return;
    case GT_KIND_UNDEFINED: return;
    case GT_KIND_NONE: word = "None"; break;
    case GT_KIND_FALSE: word = "False"; break;
    case GT_KIND_TRUE: word = "True"; break;
    case GT_KIND_INTEGER: snprintf(digits, sizeof digits, "%ld", (long)value.integer); break;
    default: gt_unsupported(renderer, "a list, dict or macro as text"); return;
    }
    gt_append(renderer->task, output, (GtSpan){word, strlen(word)});
}

GtValue gt_characters(GtRenderer *renderer, GtSpan text) {
    GtValue list = gt_new_items(renderer, GT_KIND_LIST, text.size);
    if (renderer->task->failed) return GT_UNDEFINED;
    if (gt_has_mask(text)) {
        return gt_unsupported(renderer, "the characters of a message that holds a control token's text");
    }
    list.size = 0;
    for (size_t end = 0; end < text.size;) {
        size_t start = end;
        gt_next(text, &end);
        list.items[list.size++] = gt_text_value(gt_slice(text, start, end));
    }
    return list;
}

static bool is_stripped(GtRenderer *renderer, GtValue characters, uint32_t character) {
    if (characters.kind == GT_KIND_NONE) {
        return gt_spend(renderer->task, 1) &&
               gt_in_class(renderer->text, renderer->text->settings.trim_class, character);
    }
    GtSpan set = gt_as_string(renderer, characters);
    for (size_t position = 0; position < set.size && gt_spend(renderer->task, 1);) {
        if (gt_next(set, &position) == character) return true;
    }
    return false;
}

GtValue gt_strip(GtRenderer *renderer, GtSpan text, GtValue characters, bool left, bool right) {
    if (characters.kind != GT_KIND_NONE) gt_as_string(renderer, characters); /* fails unless it is one */
    while (left && text.size) {
        size_t after = 0;
        if (!is_stripped(renderer, characters, gt_next(text, &after))) break;
        text = gt_slice(text, after, text.size);
    }
    while (right && text.size) {
        size_t before = text.size;
        if (!is_stripped(renderer, characters, gt_previous(text, &before))) break;
        text.size = before;
    }
    return gt_text_value(text);
}

GtValue gt_split(GtRenderer *renderer, GtSpan text, GtSpan separator, int64_t most_cuts) {
    if (separator.size == 0) return gt_unsupported(renderer, "an empty separator");
    int64_t cuts = 0;
    for (size_t from = 0; cuts != most_cuts; cuts++) {
        size_t found = gt_find(renderer->task, text, separator, from);
        if (found == GT_NOWHERE) break;
        from = found + separator.size;
    }
    GtValue parts = gt_new_items(renderer, GT_KIND_LIST, (size_t)cuts + 1);
    size_t start = 0;
    for (uint32_t index = 0; index < parts.size; index++) {
        size_t end = index < cuts ? gt_find(renderer->task, text, separator, start) : text.size;
        if (end == GT_NOWHERE) return GT_UNDEFINED;
        parts.items[index] = gt_text_value(gt_slice(text, start, end));
        start = end + separator.size;
    }
    return parts;
}

GtValue gt_join(GtRenderer *renderer, GtValue list, GtSpan separator) {
    GtBuffer joined = {0};
    for (uint32_t index = 0; index < list.size && gt_spend(renderer->task, 1); index++) {
        if (index > 0) gt_append(renderer->task, &joined, separator);
        gt_write(renderer, list.items[index], &joined);
    }
    return gt_keep_string(renderer, &joined);
}

GtValue gt_change_case(GtRenderer *renderer, GtSpan text, bool capital_first, bool capital_rest) {
    GtBuffer changed = {0};
    for (size_t position = 0; position < text.size && !renderer->task->failed;) {
        bool capital = position == 0 ? capital_first : capital_rest;
        uint32_t character = gt_next(text, &position);
        if (character >= 0x80 && character < GT_FIRST_MASK) gt_unsupported(renderer, "a change of case beyond ASCII");
        if (capital && character >= 'a' && character <= 'z') character -= 'a' - 'A';
        if (!capital && character >= 'A' && character <= 'Z') character += 'a' - 'A';
        gt_append_character(renderer->task, &changed, character);
    }
    return gt_keep_string(renderer, &changed);
}
