/* Byte-pair encoding (BPE) of one word, with a linked list of symbols and a heap of the pairs that could merge. */
#include "encoder.h"

typedef struct {
    uint32_t id; /* GT_NONE once the symbol has merged into its left neighbour */
    uint32_t previous;
    uint32_t next;
} Symbol;

enum { MERGE_RIGHT, MERGE_RANK, MERGE_RESULT }; /* the columns of GT_MERGES */

typedef struct {
    uint32_t rank;
    uint32_t position;
    uint32_t merged;
} Candidate;

static void add_symbol(GtEncoder *encoder, uint32_t id) {
    uint32_t index = (uint32_t)(encoder->symbols.size / sizeof(Symbol));
    Symbol *symbol = gt_grow(&encoder->task, &encoder->symbols, sizeof *symbol);
    if (!symbol) return;
    *symbol = (Symbol){id, index ? index - 1 : GT_NONE, GT_NONE};
    if (index) symbol[-1].next = index;
}

static uint32_t byte_id(const GorgonText *text, char byte) { return *gt_row(text, GT_BYTE_IDS, (uint8_t)byte); }

/* Byte fallback: spells a character that the vocabulary lacks as its bytes, if it has them all. */
static bool add_bytes(GtEncoder *encoder, GtSpan bytes) {
    for (size_t index = 0; index < bytes.size; index++) {
        if (byte_id(encoder->text, bytes.bytes[index]) == GT_NONE) return false;
    }
    for (size_t index = 0; index < bytes.size; index++) add_symbol(encoder, byte_id(encoder->text, bytes.bytes[index]));
    return true;
}

/* Makes the word's first symbols, one for each byte or character. */
static void spell(GtEncoder *encoder, GtSpan word) {
    const GorgonText *text = encoder->text;
    const GtSettings *settings = &text->settings;
    bool unknown_waits = false; /* as in `tokenizers`, it lets bytes that stand in for a character go first */
    for (size_t position = 0; position < word.size;) {
        size_t start = position;
        uint32_t id = settings->byte_level ? byte_id(text, word.bytes[position++])
                                           : gt_look_up(text, GT_CHARACTER_IDS, gt_next(word, &position));
        if (id != GT_NONE) {
            if (unknown_waits) add_symbol(encoder, settings->unknown_id);
            unknown_waits = false;
            add_symbol(encoder, id);
        } else if (!add_bytes(encoder, gt_slice(word, start, position)) && settings->unknown_id != GT_NONE) {
            if (unknown_waits && !settings->fuse_unknown) add_symbol(encoder, settings->unknown_id);
            unknown_waits = true;
        }
    }
    if (unknown_waits) add_symbol(encoder, settings->unknown_id);
}

/* Returns the row of GT_MERGES for the symbol at `position` and the next, or NULL. */
static const uint32_t *find_merge(const GorgonText *text, const Symbol *symbols, uint32_t position) {
    if (position == GT_NONE || symbols[position].id == GT_NONE || symbols[position].next == GT_NONE) return NULL;
    uint32_t right = symbols[symbols[position].next].id;
    const uint32_t *starts = gt_row(text, GT_MERGE_STARTS, symbols[position].id);
    uint32_t row = gt_lower_bound(text, GT_MERGES, starts[0], starts[1], MERGE_RIGHT, right);
    return row < starts[1] && gt_row(text, GT_MERGES, row)[MERGE_RIGHT] == right ? gt_row(text, GT_MERGES, row) : NULL;
}

static bool goes_before(Candidate left, Candidate right) {
    return left.rank != right.rank ? left.rank < right.rank : left.position < right.position;
}

/* Pushes the pair at `position` on the heap, if it has a merge. */
static void offer(GtEncoder *encoder, const Symbol *symbols, uint32_t position) {
    const uint32_t *merge = find_merge(encoder->text, symbols, position);
    size_t hole = encoder->candidates.size / sizeof(Candidate);
    if (!merge || !gt_grow(&encoder->task, &encoder->candidates, sizeof(Candidate))) return;
    Candidate *heap = (void *)encoder->candidates.bytes;
    Candidate candidate = {merge[MERGE_RANK], position, merge[MERGE_RESULT]};
    while (hole > 0) {
        size_t parent = (hole - 1) / 2;
        if (!goes_before(candidate, heap[parent])) break;
        heap[hole] = heap[parent];
        hole = parent;
    }
    heap[hole] = candidate;
}

static Candidate take_best(GtBuffer *candidates) {
    candidates->size -= sizeof(Candidate);
    size_t count = candidates->size / sizeof(Candidate);
    size_t hole = 0;
    Candidate *heap = (void *)candidates->bytes;
    Candidate best = heap[0];
    Candidate last = heap[count];
    for (size_t child = 1; child < count; child = 2 * hole + 1) {
        if (child + 1 < count && goes_before(heap[child + 1], heap[child])) child++;
        if (!goes_before(heap[child], last)) break;
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = last;
    return best;
}

static uint32_t whole_word_id(const GorgonText *text, GtSpan word) {
    uint32_t low = 0;
    uint32_t high = gt_rows(text, GT_WORDS);
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        const uint32_t *row = gt_row(text, GT_WORDS, middle);
        int order = gt_compare(gt_string(text, row[0]), word);
        if (order == 0) return row[1];
        if (order < 0) low = middle + 1;
        else high = middle;
    }
    return GT_NONE;
}

void gt_merge_word(GtEncoder *encoder, GtSpan word) {
    uint32_t whole = whole_word_id(encoder->text, word);
    if (whole != GT_NONE) {
        gt_emit(encoder, whole);
        return;
    }
    encoder->symbols.size = 0;
    encoder->candidates.size = 0;
    spell(encoder, word);
    Symbol *symbols = (void *)encoder->symbols.bytes;
    uint32_t count = (uint32_t)(encoder->symbols.size / sizeof *symbols);
    for (uint32_t position = 0; position < count; position++) offer(encoder, symbols, position);
    while (encoder->candidates.size > 0) {
        Candidate best = take_best(&encoder->candidates);
        const uint32_t *merge = find_merge(encoder->text, symbols, best.position);
        if (!merge || merge[MERGE_RESULT] != best.merged) continue; /* a neighbour has changed since the offer */
        Symbol *left = &symbols[best.position];
        Symbol *right = &symbols[left->next];
        left->id = best.merged;
        left->next = right->next;
        right->id = GT_NONE;
        if (left->next != GT_NONE) symbols[left->next].previous = best.position;
        offer(encoder, symbols, left->previous);
        offer(encoder, symbols, best.position);
    }
    for (uint32_t position = 0; position < count; position = symbols[position].next) {
        gt_emit(encoder, symbols[position].id);
    }
}
