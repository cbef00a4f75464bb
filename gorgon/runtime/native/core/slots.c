#include "slots.h"

#include <stdlib.h>
#include <string.h>

#include "error.h"

/* The recurrent state's snapshot is taken this many tokens before a prompt's end, since the next turn's prompt may
 * tokenise that end differently, or drop an empty reasoning block from it. */
enum { SNAPSHOT_MARGIN = 8 };

static int32_t least(int32_t first, int32_t second) { return first < second ? first : second; }

static const Limits *limits_of(const Slots *slots) { return &slots->tensors->manifest->limits; }

static int32_t *row_of(const Slots *slots, int32_t *table, const Slot *slot) {
    return table + (size_t)slot->index * slots->tensors->state.widths.pages;
}

static size_t first_window_page(const Slots *slots, const Slot *slot) {
    return (size_t)slot->index * (size_t)slots->plan.ring;
}

static size_t live_block(const Slot *slot) { return (size_t)slot->index * RECURRENT_BLOCKS; }
static size_t snapshot_block(const Slot *slot) { return live_block(slot) + 1; }

gorgon_status gorgon_slots_open(const Tensors *tensors, const MemoryPlan *plan, Slots *slots) {
    *slots = (Slots){.tensors = tensors, .plan = *plan, .free_bytes = plan->room};
    slots->slots = calloc((size_t)plan->sessions, sizeof *slots->slots);
    slots->returned_pages = calloc((size_t)plan->blocks[ROLE_PAGES] + 1, sizeof *slots->returned_pages);
    return slots->slots && slots->returned_pages ? GORGON_OK : gorgon_out_of_memory();
}

void gorgon_slots_close(Slots *slots) {
    free(slots->slots);
    free(slots->returned_pages);
}

Slot *gorgon_slot_take(Slots *slots) {
    const State *state = &slots->tensors->state;
    for (int32_t index = 0; index < slots->plan.sessions; index++) {
        Slot *slot = &slots->slots[index];
        if (slot->taken) continue;
        *slot = (Slot){.index = index, .taken = true, .tokens = state->tokens + (size_t)index * state->widths.tokens};
        state->state_table[index] = (int32_t)live_block(slot);
        return slot;
    }
    return NULL;
}

/* Frees the slot's pages from the end, until at most `count` are left. */
static void keep_pages(Slots *slots, Slot *slot, int32_t count) {
    const int32_t *table = row_of(slots, slots->tensors->state.page_table, slot);
    for (; slot->pages > count; slot->pages--) {
        if (!slots->plan.page_bytes) continue;
        int32_t page = table[slot->pages - 1];
        slots->returned_pages[slots->returned_count++] = page;
        gorgon_tensors_discard(slots->tensors, ROLE_PAGES, (size_t)page, 1);
        slots->free_bytes += slots->plan.page_bytes;
    }
}

void gorgon_slot_clear(Slots *slots, Slot *slot) {
    keep_pages(slots, slot, 0);
    if (slot->has_fixed) {
        size_t ring = (size_t)slots->plan.ring;
        gorgon_tensors_discard(slots->tensors, ROLE_WINDOW_PAGES, first_window_page(slots, slot), ring);
        gorgon_tensors_discard(slots->tensors, ROLE_RECURRENT, live_block(slot), RECURRENT_BLOCKS);
        slots->free_bytes += slots->plan.fixed_bytes;
    }
    *slot = (Slot){.index = slot->index, .taken = slot->taken, .tokens = slot->tokens};
}

/* Evicts idle slots, least recently used first, until that many bytes are free. */
static gorgon_status make_room(Slots *slots, uint64_t bytes) {
    while (slots->free_bytes < bytes) {
        Slot *stalest = NULL;
        for (Slot *slot = slots->slots; slot < slots->slots + slots->plan.sessions; slot++) {
            bool evictable = slot->has_fixed && !slot->answering;
            if (evictable && (!stalest || slot->last_use < stalest->last_use)) stalest = slot;
        }
        if (!stalest) {
            return gorgon_fail(GORGON_ERROR_RESOURCES,
                               "the answers in progress fill the model's memory; "
                               "try again when one has ended, or raise max_memory");
        }
        gorgon_slot_clear(slots, stalest);
    }
    return GORGON_OK;
}

static gorgon_status take_fixed(Slots *slots, Slot *slot) {
    size_t ring = (size_t)slots->plan.ring;
    TRY(make_room(slots, slots->plan.fixed_bytes));
    TRY(gorgon_tensors_commit(slots->tensors, ROLE_WINDOW_PAGES, first_window_page(slots, slot), ring));
    TRY(gorgon_tensors_commit(slots->tensors, ROLE_RECURRENT, live_block(slot), RECURRENT_BLOCKS));
    slots->free_bytes -= slots->plan.fixed_bytes;
    slot->has_fixed = true;
    return GORGON_OK;
}

static gorgon_status add_page(Slots *slots, Slot *slot) {
    const State *state = &slots->tensors->state;
    if (slots->plan.page_bytes) {
        TRY(make_room(slots, slots->plan.page_bytes));
        int32_t page = slots->returned_count ? slots->returned_pages[slots->returned_count - 1] : slots->fresh_page;
        TRY(gorgon_tensors_commit(slots->tensors, ROLE_PAGES, (size_t)page, 1));
        if (slots->returned_count) {
            slots->returned_count--;
        } else {
            slots->fresh_page++;
        }
        slots->free_bytes -= slots->plan.page_bytes;
        row_of(slots, state->page_table, slot)[slot->pages] = page;
    }
    if (slots->plan.ring) {
        int32_t page = (int32_t)first_window_page(slots, slot) + slot->pages % slots->plan.ring;
        row_of(slots, state->window_table, slot)[slot->pages] = page;
    }
    slot->pages++;
    return GORGON_OK;
}

/* Returns how many of the first `common` tokens need not run again. */
static int32_t reusable(const Slots *slots, const Slot *slot, int32_t common) {
    int32_t kept = least(common, slot->computed);
    /* A recurrent state cannot be cut short, only restored from its snapshot. */
    if (slots->plan.recurrent && kept < slot->computed) kept = slot->snapshot <= kept ? slot->snapshot : 0;
    bool window_lost = slot->oldest > 0 && kept - limits_of(slots)->window + 1 < slot->oldest;
    return window_lost ? 0 : kept;
}

static void snapshot_if_due(Slots *slots, Slot *slot) {
    if (!slot->snapshot_at || slot->snapshot_at != slot->computed) return;
    gorgon_tensors_copy(slots->tensors, ROLE_RECURRENT, live_block(slot), snapshot_block(slot));
    slot->snapshot = slot->snapshot_at;
    slot->snapshot_at = 0;
}

void gorgon_slot_begin(Slots *slots, Slot *slot, const int32_t *prompt, int32_t length) {
    int32_t common = 0;
    int32_t most = least(slot->length, length - 1); /* the last token always runs, for its logits */
    while (common < most && slot->tokens[common] == prompt[common]) common++;
    int32_t kept = reusable(slots, slot, common);
    if (slots->plan.recurrent && kept && kept < slot->computed) {
        gorgon_tensors_copy(slots->tensors, ROLE_RECURRENT, snapshot_block(slot), live_block(slot));
    }
    if (!kept) {
        slot->oldest = 0;
        slot->snapshot = 0;
    }
    memcpy(slot->tokens, prompt, (size_t)length * sizeof *prompt);
    slot->length = length;
    slot->computed = kept;
    slot->drafted = least(slot->drafted, kept);
    slot->decoding = false;
    slot->answering = true;
    slot->last_use = ++slots->uses;
    slot->snapshot_at = slots->plan.recurrent ? length - least(SNAPSHOT_MARGIN, length - kept) : 0;
    snapshot_if_due(slots, slot);
    keep_pages(slots, slot, gorgon_pages_for(limits_of(slots), length));
}

gorgon_status gorgon_slot_prepare(Slots *slots, Slot *slot, int32_t *rows) {
    if (!slot->has_fixed) TRY(take_fixed(slots, slot));
    while (slot->pages < gorgon_pages_for(limits_of(slots), slot->length)) TRY(add_page(slots, slot));
    int32_t end = slot->snapshot_at ? slot->snapshot_at : slot->length;
    *rows = least(end - slot->computed, limits_of(slots)->rows);
    return GORGON_OK;
}

void gorgon_slot_advance(Slots *slots, Slot *slot, int32_t rows, int32_t sampled) {
    int32_t page = limits_of(slots)->page;
    int32_t reach = slot->computed + rows + page; /* past any cell of the step's tree */
    int32_t overwritten = reach - slots->plan.ring * page;
    if (slots->plan.ring && overwritten > slot->oldest) slot->oldest = overwritten;
    slot->length += sampled;
    slot->computed += rows + (sampled ? sampled - 1 : 0); /* the last sampled token has yet to run */
    slot->decoding = sampled > 0;
    snapshot_if_due(slots, slot);
}
