/* Passes text through the table's stages: added tokens, normalisers and pre-tokenisers. */
#include <stdlib.h>

#include "encoder.h"

enum { WORK_PER_BYTE = 1024, WORK_PER_CALL = 1 << 16 }; /* far above what any real tokenizer needs */

typedef struct {
    GtSpan span;
    uint32_t stage; /* the next to run */
    bool at_start;  /* of the whole input */
} Piece;

static void run_stage(GtEncoder *encoder, Piece piece);

/* Hands a part of the piece to the next stage, unless it is empty. */
static void pass_on(GtEncoder *encoder, Piece piece, size_t start, size_t end) {
    if (start < end) {
        run_stage(encoder, (Piece){gt_slice(piece.span, start, end), piece.stage + 1, piece.at_start && start == 0});
    }
}

static void pass_on_rewritten(GtEncoder *encoder, Piece piece, GtBuffer *rewritten) {
    piece.span = gt_contents(rewritten);
    pass_on(encoder, piece, 0, piece.span.size);
    free(rewritten->bytes);
}

static void append_id(GtEncoder *encoder, uint32_t id) {
    int32_t *slot = gt_grow(&encoder->task, &encoder->ids, sizeof *slot);
    if (slot) *slot = (int32_t)id;
}

void gt_emit(GtEncoder *encoder, uint32_t id) {
    const GorgonText *text = encoder->text;
    uint32_t rows = encoder->guarded ? gt_rows(text, GT_RESPELLINGS) : 0;
    uint32_t first = gt_lower_bound(text, GT_RESPELLINGS, 0, rows, 0, id);
    uint32_t row = first;
    for (; row < rows && gt_row(text, GT_RESPELLINGS, row)[0] == id; row++) {
        uint32_t piece = gt_row(text, GT_RESPELLINGS, row)[1];
        if (piece != GT_NONE) append_id(encoder, piece);
    }
    if (row == first) append_id(encoder, id);
}

static bool touches_word(const GorgonText *text, GtSpan span, size_t start, size_t end) {
    return (start > 0 && gt_in_class(text, text->settings.word_class, gt_previous(span, &start))) ||
           (end < span.size && gt_in_class(text, text->settings.word_class, gt_next(span, &end)));
}

static size_t spaces_before(const GorgonText *text, GtSpan span, size_t position, size_t limit) {
    for (size_t before = position; position > limit; position = before) {
        if (!gt_in_class(text, text->settings.space_class, gt_previous(span, &before))) break;
    }
    return position > limit ? position : limit;
}

static size_t spaces_after(const GorgonText *text, GtSpan span, size_t position) {
    for (size_t after = position; position < span.size; position = after) {
        if (!gt_in_class(text, text->settings.space_class, gt_next(span, &after))) break;
    }
    return position;
}

/* Emits the added tokens in the piece, and passes on the text between them. */
static void split_added(GtEncoder *encoder, Piece piece, GtSectionName section) {
    const GorgonText *text = encoder->text;
    GtSpan span = piece.span;
    size_t done = 0;
    size_t stripped_to = 0;
    for (size_t position = 0; position < span.size && !encoder->task.failed;) {
        uint32_t row = gt_longest_prefix(text, section, gt_slice(span, position, span.size));
        if (row == GT_NONE) {
            position++;
            continue;
        }
        GtAddedToken token = gt_added_token(text, section, row);
        uint32_t flags = token.flags;
        size_t start = position;
        size_t end = position + token.text.size;
        position = end; /* stripped spaces are searched too, and may hold tokens of their own */
        if (encoder->guarded && (flags & GT_SPECIAL)) continue;
        if ((flags & GT_SINGLE_WORD) && touches_word(text, span, start, end)) continue;
        if (flags & GT_LSTRIP) start = spaces_before(text, span, start, done);
        if (flags & GT_RSTRIP) {
            end = spaces_after(text, span, end > stripped_to ? end : stripped_to);
            stripped_to = end;
        }
        pass_on(encoder, piece, done, start);
        if (start < end && (flags & GT_ALIAS)) {
            append_id(encoder, token.id);
        } else if (start < end) {
            gt_emit(encoder, token.id);
        }
        done = end;
    }
    pass_on(encoder, piece, done, span.size);
}

typedef struct {
    Piece piece;
    uint32_t flags;
    size_t start; /* of what is waiting to be passed on */
    size_t end;
    bool ends_in_match;
} Splitter;

/* Takes the match or the gap that reaches to `end`, and joins it to what is waiting if the flags say so. */
static void add_part(GtEncoder *encoder, Splitter *splitter, size_t end, bool is_match) {
    if (end == splitter->end) return;
    uint32_t join = GT_JOIN_MATCH_GAP;
    if (is_match) join = splitter->ends_in_match ? GT_JOIN_MATCHES : GT_JOIN_GAP_MATCH;
    if (!(splitter->flags & join)) {
        pass_on(encoder, splitter->piece, splitter->start, splitter->end);
        splitter->start = splitter->end;
    }
    if (splitter->flags & (is_match ? GT_DROP_MATCHES : GT_DROP_GAPS)) splitter->start = end;
    splitter->end = end;
    splitter->ends_in_match = is_match;
}

static void split(GtEncoder *encoder, Piece piece, uint32_t pattern, uint32_t flags) {
    Splitter splitter = {.piece = piece, .flags = flags};
    for (size_t position = 0; position < piece.span.size && !encoder->task.failed;) {
        size_t end = gt_match(encoder->text, &encoder->task, pattern, piece.span, position);
        if (end == GT_NOWHERE || end <= position) {
            gt_next(piece.span, &position);
            continue;
        }
        add_part(encoder, &splitter, position, false);
        add_part(encoder, &splitter, end, true);
        position = end;
    }
    add_part(encoder, &splitter, piece.span.size, false);
    pass_on(encoder, piece, splitter.start, splitter.end);
}

/* A byte that starts no word is passed on alone. */
static void split_longest(GtEncoder *encoder, Piece piece) {
    const GorgonText *text = encoder->text;
    for (size_t position = 0; position < piece.span.size && !encoder->task.failed;) {
        uint32_t row = gt_longest_prefix(text, GT_WORDS, gt_slice(piece.span, position, piece.span.size));
        size_t end = position + (row == GT_NONE ? 1 : gt_string(text, gt_row(text, GT_WORDS, row)[0]).size);
        pass_on(encoder, piece, position, end);
        position = end;
    }
}

static void replace(GtTask *task, GtSpan input, GtSpan old_text, GtSpan new_text, GtBuffer *output) {
    size_t done = 0;
    size_t found;
    while ((found = gt_find(task, input, old_text, done)) != GT_NOWHERE) {
        gt_append(task, output, gt_slice(input, done, found));
        gt_append(task, output, new_text);
        done = found + old_text.size;
    }
    gt_append(task, output, gt_slice(input, done, input.size));
}

static void prepend(GtTask *task, Piece piece, GtSpan prefix, uint32_t flags, GtBuffer *output) {
    bool wanted = gt_starts_with(piece.span, prefix) ? !(flags & GT_UNLESS_PRESENT) : !(flags & GT_IF_PRESENT);
    if (wanted && (piece.at_start || !(flags & GT_ONLY_AT_START))) gt_append(task, output, prefix);
    gt_append(task, output, piece.span);
}

static void run_stage(GtEncoder *encoder, Piece piece) {
    const GorgonText *text = encoder->text;
    GtTask *task = &encoder->task;
    if (!gt_spend(task, piece.span.size)) return;
    if (piece.stage == gt_rows(text, GT_STAGES)) {
        gt_merge_word(encoder, piece.span);
        return;
    }
    GtStage stage = gt_stage(text, piece.stage);
    GtBuffer rewritten = {0};
    switch (stage.kind) {
    case GT_STAGE_ADDED: split_added(encoder, piece, GT_ADDED); return;
    case GT_STAGE_ADDED_NORMAL: split_added(encoder, piece, GT_ADDED_NORMAL); return;
    case GT_STAGE_SPLIT: split(encoder, piece, stage.first, stage.second); return;
    case GT_STAGE_LONGEST: split_longest(encoder, piece); return;
    case GT_STAGE_NFC: gt_normalize_nfc(text, task, piece.span, &rewritten); break;
    case GT_STAGE_PREPEND: prepend(task, piece, gt_string(text, stage.first), stage.second, &rewritten); break;
    default: replace(task, piece.span, gt_string(text, stage.first), gt_string(text, stage.second), &rewritten);
    }
    pass_on_rewritten(encoder, piece, &rewritten);
}

void gt_encode(GtEncoder *encoder, GtSpan input) {
    encoder->task.budget = WORK_PER_CALL + (uint64_t)input.size * WORK_PER_BYTE;
    if (input.size > 0) run_stage(encoder, (Piece){input, 0, true});
}

bool gt_finish(GtEncoder *encoder, GorgonTextIds *ids) {
    free(encoder->symbols.bytes);
    free(encoder->candidates.bytes);
    if (encoder->task.failed) {
        free(encoder->ids.bytes);
        encoder->ids = (GtBuffer){0};
    }
    *ids = (GorgonTextIds){(void *)encoder->ids.bytes, encoder->ids.size / sizeof(int32_t)};
    return !encoder->task.failed;
}

static void append_section(GtEncoder *encoder, GtSectionName name) {
    for (uint32_t row = 0; row < gt_rows(encoder->text, name); row++) {
        append_id(encoder, *gt_row(encoder->text, name, row));
    }
}

bool gorgon_text_encode(const GorgonText *text, GorgonTextSpan input, GorgonTextIds *ids, GorgonTextError *error) {
    GtEncoder encoder = {.text = text, .task = {.error = error, .budget = WORK_PER_CALL}};
    if (gt_accept_text(&encoder.task, &input, "the text")) {
        append_section(&encoder, GT_PREFIX_IDS);
        gt_encode(&encoder, input);
        append_section(&encoder, GT_SUFFIX_IDS);
    }
    return gt_finish(&encoder, ids);
}
