/* The steps from text to ids. Each follows the `tokenizers` library, corner cases included. */
#ifndef GORGON_TEXT_ENCODER_H
#define GORGON_TEXT_ENCODER_H

#include "table.h"

typedef struct {
    const GorgonText *text;
    GtTask task;
    bool guarded; /* only aliases give control tokens */
    GtBuffer ids;
    GtBuffer symbols; /* this and the next are gt_merge_word's, kept from word to word */
    GtBuffer candidates;
} GtEncoder;

/* Runs every stage on `input`, which is UTF-8 with aliases. */
void gt_encode(GtEncoder *encoder, GtSpan input);
/* Hands over the ids, or releases them after a failure. */
bool gt_finish(GtEncoder *encoder, GorgonTextIds *ids);
/* Adds a token that stands for text. */
void gt_emit(GtEncoder *encoder, uint32_t id);

void gt_merge_word(GtEncoder *encoder, GtSpan word);
void gt_normalize_nfc(const GorgonText *text, GtTask *task, GtSpan input, GtBuffer *output);
/* Returns where the pattern's match at `position` ends, or GT_NOWHERE. */
size_t gt_match(const GorgonText *text, GtTask *task, uint32_t pattern, GtSpan input, size_t position);

#endif
