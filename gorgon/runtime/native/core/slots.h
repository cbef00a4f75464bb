/* Each session's text, K/V pages and recurrent state. A slot is its session's prefix cache: a prompt reuses what it
 * has in common with the text before it. Callers hold the model's lock. */
#ifndef GORGON_SLOTS_H
#define GORGON_SLOTS_H

#include "memory_plan.h"
#include "tensors.h"

typedef struct {
    int32_t index;
    bool taken;     /* by a session */
    bool answering; /* and so not to be evicted */
    uint64_t last_use;
    int32_t *tokens;  /* its row of that tensor */
    int32_t length;   /* of `tokens` */
    int32_t computed; /* tokens that the state includes */
    int32_t drafted;  /* tokens that a draft model has read */
    bool decoding;    /* its last token was sampled in this answer */

    bool has_fixed; /* it holds its ring and its recurrent blocks */
    int32_t pages;
    int32_t oldest;      /* the first position that is still in the ring */
    int32_t snapshot;    /* tokens that the recurrent state's snapshot includes */
    int32_t snapshot_at; /* where to take the next snapshot, or 0 */
} Slot;

typedef struct {
    const Tensors *tensors;
    MemoryPlan plan;
    Slot *slots;
    int32_t *returned_pages; /* a stack of free pages */
    int32_t returned_count;
    int32_t fresh_page; /* pages from here on have never been used */
    uint64_t free_bytes;
    uint64_t uses; /* the clock of `last_use` */
} Slots;

/* `slots` starts zeroed, and is to be closed in any case. */
gorgon_status gorgon_slots_open(const Tensors *tensors, const MemoryPlan *plan, Slots *slots);
void gorgon_slots_close(Slots *slots);

/* Returns a free slot, or NULL if all are taken. */
Slot *gorgon_slot_take(Slots *slots);
/* Forgets the slot's text, and gives its memory back. */
void gorgon_slot_clear(Slots *slots, Slot *slot);

/* Makes `prompt` the slot's text, and keeps as much of its state as is right for that. */
void gorgon_slot_begin(Slots *slots, Slot *slot, const int32_t *prompt, int32_t length);
/* Finds the memory for the next step, if need be by clearing idle slots, and says how many tokens the step runs. */
gorgon_status gorgon_slot_prepare(Slots *slots, Slot *slot, int32_t *rows);
/* Records a step that ran `rows` of the slot's tokens and added `sampled` more. */
void gorgon_slot_advance(Slots *slots, Slot *slot, int32_t rows, int32_t sampled);

#endif
