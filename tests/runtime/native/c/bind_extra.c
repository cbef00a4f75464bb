/* Opens a bundle with a schema that has the optional tensor `extra`. Prints what was bound, then an answer's ids. */
#include <stdio.h>

#include "core/model.h"

static bool print_ids(const gorgon_delta *delta, void *unused) {
    (void)unused;
    for (size_t index = 0; index < delta->token_count; index++) printf("%d ", delta->tokens[index]);
    return true;
}

int main(int count, char **arguments) {
    gorgon_model *model;
    gorgon_session *session;
    if (count != 2) return 1;
    if (gorgon_open(arguments[1], NULL, &model)) return puts(gorgon_last_error()) < 0;
    const State *state = &model->tensors.state;
    if (state->extra) {
        printf("width %zu\n", state->widths.extras);
    } else {
        puts("absent");
    }
    gorgon_options options = {.size = sizeof options};
    gorgon_default_options(model, &options);
    options.max_tokens = 4;
    options.ignore_eos = true;
    options.temperature = 0;
    return gorgon_session_open(model, &session) || gorgon_generate(session, "abc", &options, print_ids, NULL);
}
