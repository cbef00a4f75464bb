/* Turns a request's "messages" or "prompt" into token ids. */
#include <stdlib.h>
#include <string.h>

#include "../core/buffer.h"
#include "request.h"

static gorgon_status bad_message(size_t index, const char *fault) {
    return gorgon_fail(GORGON_ERROR_ARGUMENT, "messages[%zu] %s", index, fault);
}

static gorgon_status read_content(const Json *content, size_t index, Buffer *text) {
    gorgon_buffer_clear(text);
    if (gorgon_json_is(content, JSON_STRING)) {
        gorgon_append(text, content->text, content->size);
    } else if (gorgon_json_is(content, JSON_ARRAY)) {
        JSON_EACH(part, content) {
            const char *type = gorgon_json_string(gorgon_json_get(part, "type"));
            const Json *piece = gorgon_json_get(part, "text");
            if (!type || strcmp(type, "text") || !gorgon_json_is(piece, JSON_STRING)) {
                return bad_message(index, "has a part that is not text; give {\"type\": \"text\", \"text\": \"...\"}");
            }
            if (text->size && piece->size) gorgon_append(text, "\n", 1);
            gorgon_append(text, piece->text, piece->size);
        }
    } else if (content) {
        return bad_message(index, "has malformed content; give a string or a list of parts");
    }
    return text->failed ? gorgon_out_of_memory() : GORGON_OK;
}

static gorgon_status read_messages(const Json *list, GorgonTextMessage *messages, Buffer *contents) {
    size_t index = 0;
    JSON_EACH(message, list) {
        const char *role = gorgon_json_string(gorgon_json_get(message, "role"));
        const Json *calls = gorgon_json_get(message, "tool_calls");
        if (!role) return bad_message(index, "has no role; give {\"role\": \"user\", \"content\": \"...\"}");
        if (calls && (calls->kind != JSON_ARRAY || calls->size)) {
            return bad_message(index, "has tool_calls, which the embedded runtime does not support; leave them out");
        }
        if (!strcmp(role, "developer")) role = "system";
        TRY(read_content(gorgon_json_get(message, "content"), index, &contents[index]));
        messages[index] = (GorgonTextMessage){{role, strlen(role)}, {contents[index].bytes, contents[index].size}};
        index++;
    }
    return GORGON_OK;
}

static gorgon_status read_chat(const gorgon_model *model, const Json *list, Prompt *prompt) {
    if (list->kind != JSON_ARRAY || !list->size) return gorgon_request_malformed("messages", "a list of at least one");
    GorgonTextMessage *messages = calloc(list->size, sizeof *messages);
    Buffer *contents = calloc(list->size, sizeof *contents);
    gorgon_status status = messages && contents ? read_messages(list, messages, contents) : gorgon_out_of_memory();
    if (status == GORGON_OK) status = gorgon_encode_chat(model, messages, list->size, prompt);
    for (size_t index = 0; contents && index < list->size; index++) gorgon_buffer_free(&contents[index]);
    free(contents);
    free(messages);
    return status;
}

static gorgon_status read_prompt(const gorgon_model *model, const Json *given, Prompt *prompt) {
    static const char WANTED[] = "text, token ids, or a list of either";
    if (given->kind == JSON_STRING) {
        return gorgon_encode_text(model, (GorgonTextSpan){given->text, given->size}, prompt);
    }
    if (given->kind != JSON_ARRAY) return gorgon_request_malformed("prompt", WANTED);
    prompt->tokens.ids = calloc(given->size + 1, sizeof *prompt->tokens.ids);
    if (!prompt->tokens.ids) return gorgon_out_of_memory();
    JSON_EACH(item, given) {
        int64_t id;
        if (!gorgon_json_integer(item, INT32_MIN, INT32_MAX, &id)) return gorgon_request_malformed("prompt", WANTED);
        prompt->tokens.ids[prompt->tokens.count++] = (int32_t)id;
    }
    return GORGON_OK;
}

gorgon_status gorgon_request_read_prompts(const gorgon_model *model, Request *request) {
    const Json *messages = gorgon_json_get(request->document.root, "messages");
    const Json *prompt = gorgon_json_get(request->document.root, "prompt");
    if ((messages && prompt) || (!messages && !prompt)) {
        return gorgon_request_malformed("the request", "either messages or prompt");
    }
    request->is_chat = messages;
    if (messages) return read_chat(model, messages, &request->prompts[request->prompt_count++]);
    bool several = prompt->kind == JSON_ARRAY && prompt->size && prompt->first->kind != JSON_INTEGER;
    if (!several) return read_prompt(model, prompt, &request->prompts[request->prompt_count++]);
    TRY(gorgon_check_range("the number of prompts", (double)prompt->size, 1, MAX_CHOICES));
    JSON_EACH(item, prompt) TRY(read_prompt(model, item, &request->prompts[request->prompt_count++]));
    return GORGON_OK;
}
