/* Encodes a chat so that the text of a control token in a message stays text.
 *
 * Such text is masked while the chat format runs. Then the format's own control tokens become aliases, the masked
 * text is put back, and the prompt is encoded in one piece with only the aliases giving control tokens. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "encoder.h"
#include "template.h"

/* The work that a chat format may do, which is far above what any real one needs. */
enum { RENDERING_PER_BYTE = 256, RENDERING_PER_MESSAGE = 1 << 16, RENDERING_PER_CALL = 1 << 20 };

static bool is_role(GtSpan role) {
    for (size_t index = 0; index < role.size; index++) {
        char c = role.bytes[index];
        bool is_letter = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
        bool is_digit = c >= '0' && c <= '9';
        if (!is_letter && !is_digit && c != '_' && c != '-') return false;
    }
    return role.size > 0;
}

static GtValue masked(GtRenderer *renderer, GtSpan input) {
    GtBuffer buffer = {0};
    renderer->task->budget += (uint64_t)input.size * RENDERING_PER_BYTE;
    gt_swap_controls(renderer->text, renderer->task, input, GT_FIRST_MASK, &buffer);
    return gt_keep_string(renderer, &buffer);
}

static GtValue read_message(GtRenderer *renderer, GorgonTextMessage message, size_t index) {
    char name[48];
    snprintf(name, sizeof name, "messages[%lu]", (unsigned long)index);
    GtTask *task = renderer->task;
    if (!gt_accept_text(task, &message.role, name) || !gt_accept_text(task, &message.content, name)) {
        return GT_UNDEFINED;
    }
    if (!is_role(message.role)) gt_fail(task, "%s has an invalid role; give one such as 'user'", name);
    GtValue fields = gt_new_items(renderer, GT_KIND_DICT, 4);
    if (task->failed) return GT_UNDEFINED;
    fields.items[0] = gt_text_value((GtSpan){"role", strlen("role")});
    fields.items[1] = masked(renderer, message.role);
    fields.items[2] = gt_text_value((GtSpan){"content", strlen("content")});
    fields.items[3] = masked(renderer, message.content);
    return fields;
}

static void render_chat(GtRenderer *renderer, const GorgonTextMessage *messages, size_t count, GtBuffer *prompt) {
    GtTask *task = renderer->task;
    if (!gorgon_text_has_chat(renderer->text)) {
        gt_fail(task, "the model has no chat template; send raw text, or use an instruction-tuned model");
    }
    if (!messages || count == 0) gt_fail(task, "a chat needs at least one message; give one with the role 'user'");
    task->budget = RENDERING_PER_CALL + (uint64_t)count * RENDERING_PER_MESSAGE;
    GtValue list = gt_new_items(renderer, GT_KIND_LIST, count);
    for (size_t index = 0; index < count && !task->failed; index++) {
        list.items[index] = read_message(renderer, messages[index], index);
    }
    gt_render(renderer, list, prompt);
}

/* Returns the rows of the control tokens that appear although all that were written whole have stand-ins. */
static GtBuffer joined_controls(GtRenderer *renderer, const GorgonTextMessage *messages, size_t count) {
    GtBuffer prompt = {0};
    GtBuffer rows = {0};
    render_chat(renderer, messages, count, &prompt);
    for (size_t position = 0; position < prompt.size && !renderer->task->failed;) {
        uint32_t row = gt_next_control(renderer->text, gt_contents(&prompt), &position);
        if (row != GT_NONE) gt_append(renderer->task, &rows, (GtSpan){(const char *)&row, sizeof row});
    }
    free(prompt.bytes);
    return rows;
}

/* Returns the first of `rows` that occurs more often than in `allowed`, or GT_NONE. */
static uint32_t first_beyond(const GorgonText *text, GtTask *task, GtBuffer rows, GtBuffer allowed) {
    size_t *counts = calloc(gt_rows(text, GT_CONTROLS), sizeof *counts);
    if (!counts) gt_out_of_memory(task);
    const uint32_t *found = (void *)rows.bytes;
    const uint32_t *expected = (void *)allowed.bytes;
    uint32_t beyond = GT_NONE;
    for (size_t index = 0; counts && index < allowed.size / sizeof *expected; index++) counts[expected[index]]++;
    for (size_t index = 0; counts && beyond == GT_NONE && index < rows.size / sizeof *found; index++) {
        if (counts[found[index]]) {
            counts[found[index]]--;
        } else {
            beyond = found[index];
        }
    }
    free(counts);
    return beyond;
}

/* A format that cuts or joins text can make a control token of harmless halves. Some make them of roles, by design. */
static void refuse_joined(GtRenderer *renderer, const GorgonTextMessage *messages, size_t count) {
    GtTask *task = renderer->task;
    renderer->aliasing = true;
    GtBuffer joined = joined_controls(renderer, messages, count);
    GtBuffer by_design = {0};
    GorgonTextMessage *roles = joined.size ? calloc(count, sizeof *roles) : NULL;
    if (roles) {
        for (size_t index = 0; index < count; index++) {
            roles[index] = (GorgonTextMessage){messages[index].role, {"x", 1}};
        }
        by_design = joined_controls(renderer, roles, count);
        uint32_t row = first_beyond(renderer->text, task, joined, by_design);
        if (row != GT_NONE) {
            GtSpan token = gt_control_text(renderer->text, row);
            gt_fail(task, "the chat template joins parts of the messages into %.*s; reword them", gt_quoted_size(token),
                    token.bytes);
        }
    } else if (joined.size) {
        gt_out_of_memory(task);
    }
    free(roles);
    free(by_design.bytes);
    free(joined.bytes);
}

bool gorgon_text_encode_chat(const GorgonText *text, const GorgonTextMessage *messages, size_t count,
                             const struct tm *now, GorgonTextIds *ids, GorgonTextError *error) {
    GtEncoder encoder = {.text = text, .task = {.error = error}};
    GtRenderer renderer = {.text = text, .task = &encoder.task, .now = now};
    GtBuffer prompt = {0};
    GtBuffer aliased = {0};
    render_chat(&renderer, messages, count, &prompt);
    refuse_joined(&renderer, messages, count);
    gt_release_values(&renderer);
    encoder.guarded = gt_has_mask(gt_contents(&prompt));
    if (encoder.guarded) gt_swap_controls(text, &encoder.task, gt_contents(&prompt), GT_FIRST_ALIAS, &aliased);
    /* BOS is the chat format's to add: the tokenizer's would be a second one. */
    gt_encode(&encoder, gt_contents(encoder.guarded ? &aliased : &prompt));
    free(prompt.bytes);
    free(aliased.bytes);
    return gt_finish(&encoder, ids);
}
