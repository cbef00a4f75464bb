#include "options.h"

#include <math.h>
#include <string.h>

#include "error.h"
#include "ranges.h"
#include "sized.h"

static const size_t FIRST_SIZE = SIZE_THROUGH(gorgon_options, ignore_eos); /* as first released */

gorgon_status gorgon_check_range(const char *name, double value, double lowest, double highest) {
    if (value >= lowest && value <= highest) return GORGON_OK;
    return gorgon_fail(GORGON_ERROR_ARGUMENT, "%s is %g; give a number from %g to %g", name, value, lowest, highest);
}

static float or_else(double given, float neutral) { return isnan(given) ? neutral : (float)given; }

static gorgon_options defaults_of(const gorgon_model *model) {
    GorgonTextDefaults given = gorgon_text_defaults(model->bundle.text);
    return (gorgon_options){
        .size = sizeof(gorgon_options),
        .top_k = given.top_k > 0 && given.top_k < INT32_MAX ? (int32_t)given.top_k : 0,
        .temperature = or_else(given.temperature, 0),
        .top_p = or_else(given.top_p, 1),
        .min_p = or_else(given.min_p, 0),
        .repetition_penalty = or_else(given.repetition_penalty, 1),
    };
}

gorgon_status gorgon_default_options(const gorgon_model *model, gorgon_options *options) {
    if (!model) return gorgon_null_argument("model");
    gorgon_options defaults = defaults_of(model);
    return gorgon_write_sized("options", options, FIRST_SIZE, &defaults, sizeof defaults);
}

/* Returns the model's suppressed tokens, as far as they can be sampled and the state has biases for them. */
static const int32_t *suppressed_ids(const gorgon_model *model, size_t *count) {
    const int32_t *ids = gorgon_text_suppressed_ids(model->bundle.text, count);
    size_t most = (size_t)model->bundle.manifest.limits.biases;
    if (*count > most) *count = most;
    while (*count && ids[*count - 1] >= model->token_limit) --*count;
    return ids;
}

static gorgon_status check_biases(const gorgon_model *model, const gorgon_options *options) {
    size_t count = options->logit_bias_count;
    size_t suppressed_count;
    suppressed_ids(model, &suppressed_count);
    double room = model->bundle.manifest.limits.biases - (double)suppressed_count;
    TRY(gorgon_check_range("the size of logit_bias", (double)count, 0, room));
    if (count && !options->logit_bias) return gorgon_null_argument("logit_bias");
    for (size_t index = 0; index < count; index++) {
        TRY(gorgon_check_range("a logit_bias token", options->logit_bias[index].token, 0, model->token_limit - 1));
        TRY(gorgon_check_range("a logit_bias value", options->logit_bias[index].value, -INFINITY, LARGEST_BIAS));
    }
    return GORGON_OK;
}

static gorgon_status check_stops(const gorgon_options *options) {
    TRY(gorgon_check_range("the number of stop strings", (double)options->stop_count, 0, MAX_STOPS));
    for (size_t index = 0; index < options->stop_count; index++) {
        if (!options->stop || !options->stop[index]) return gorgon_null_argument("a stop string");
        TRY(gorgon_check_range("a stop string's length", (double)strlen(options->stop[index]), 0, MAX_STOP_BYTES));
    }
    return GORGON_OK;
}

gorgon_status gorgon_resolve_options(const gorgon_model *model, const gorgon_options *given, gorgon_options *options) {
    *options = defaults_of(model);
    if (given) TRY(gorgon_read_sized("options", given, FIRST_SIZE, options, sizeof *options));
    options->size = sizeof *options;
    if (options->repetition_penalty == 0) {
        return gorgon_fail(GORGON_ERROR_ARGUMENT,
                           "repetition_penalty is 0; give 1 for none, as gorgon_default_options does");
    }
    TRY(gorgon_check_range("max_tokens", options->max_tokens, 0, INT32_MAX));
    TRY(gorgon_check_range("top_k", options->top_k, -1, INT32_MAX));
    TRY(gorgon_check_range("temperature", options->temperature, TEMPERATURE_RANGE));
    TRY(gorgon_check_range("top_p", options->top_p, TOP_P_RANGE));
    TRY(gorgon_check_range("min_p", options->min_p, MIN_P_RANGE));
    TRY(gorgon_check_range("repetition_penalty", options->repetition_penalty, REPETITION_PENALTY_RANGE));
    TRY(gorgon_check_range("presence_penalty", options->presence_penalty, PRESENCE_PENALTY_RANGE));
    TRY(gorgon_check_range("frequency_penalty", options->frequency_penalty, FREQUENCY_PENALTY_RANGE));
    TRY(check_biases(model, options));
    TRY(check_stops(options));
    if (options->temperature < GREEDY_BELOW) options->temperature = 0;
    if (options->top_k < 0 || options->top_k >= model->token_limit) options->top_k = 0;
    if (!options->has_seed) options->seed = gorgon_random();
    return GORGON_OK;
}

static void write_biases(const gorgon_model *model, size_t slot, const gorgon_options *options) {
    const State *state = &model->tensors.state;
    int32_t *ids = state->bias_ids + slot * state->widths.biases;
    float *values = state->bias_values + slot * state->widths.biases;
    size_t suppressed_count;
    const int32_t *suppressed = suppressed_ids(model, &suppressed_count);
    int32_t count = 0;
    for (; (size_t)count < suppressed_count; count++) {
        ids[count] = suppressed[count];
        values[count] = -LARGEST_BIAS;
    }
    for (size_t index = 0; index < options->logit_bias_count; index++) {
        gorgon_bias bias = options->logit_bias[index];
        int32_t place = 0; /* the last of a repeated token wins */
        while (place < count && ids[place] != bias.token) place++;
        if ((size_t)place < suppressed_count) continue;
        ids[place] = bias.token;
        values[place] = fmaxf(bias.value, -LARGEST_BIAS);
        if (place == count) count++;
    }
    state->bias_count[slot] = count;
}

void gorgon_configure(const gorgon_model *model, const Slot *slot, const gorgon_options *options) {
    const State *state = &model->tensors.state;
    size_t index = (size_t)slot->index;
    int32_t room = model->slots.plan.context - slot->length;
    state->prompt_length[index] = slot->length;
    int32_t answer_limit = options->max_tokens && options->max_tokens < room ? options->max_tokens : room;
    state->length_limit[index] = slot->length + answer_limit;
    state->temperature[index] = options->temperature;
    state->top_k[index] = options->top_k;
    state->top_p[index] = options->top_p;
    state->min_p[index] = options->min_p;
    state->repetition_penalty[index] = options->repetition_penalty;
    state->presence_penalty[index] = options->presence_penalty;
    state->frequency_penalty[index] = options->frequency_penalty;
    memcpy(state->seed + 2 * index, &options->seed, sizeof options->seed);
    write_biases(model, index, options);

    /* The library's list only ends accepted runs early; answer.c is what stops an answer. */
    size_t stop_count;
    const int32_t *stop_ids = gorgon_text_stop_ids(model->bundle.text, &stop_count);
    if (options->ignore_eos) stop_count = 0;
    if (stop_count > state->widths.stops) stop_count = state->widths.stops;
    for (size_t stop = 0; stop < stop_count; stop++) {
        state->stop_ids[index * state->widths.stops + stop] = stop_ids[stop];
    }
    state->stop_count[index] = (int32_t)stop_count;
}

bool gorgon_is_end_token(const GorgonText *text, int32_t token) {
    size_t count;
    const int32_t *stop_ids = gorgon_text_stop_ids(text, &count);
    for (size_t index = 0; index < count; index++) {
        if (stop_ids[index] == token) return true;
    }
    return false;
}
