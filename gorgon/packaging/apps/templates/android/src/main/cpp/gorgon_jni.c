/* The native methods of ai.gorgon.Native.
 *
 * Text crosses as byte arrays of real UTF-8, each string ending in a zero byte. JNI's own strings are "modified UTF-8",
 * which spells emoji differently. */
#include <jni.h>
#include <stdlib.h>
#include <string.h>

#include "gorgon.h"

#define NATIVE(type, name) JNIEXPORT type JNICALL Java_ai_gorgon_Native_##name
#define HANDLE(address) ((void *)(intptr_t)(address))

/* The order of the floats that Options.java passes. */
enum { TEMPERATURE, TOP_P, MIN_P, REPETITION_PENALTY, PRESENCE_PENALTY, FREQUENCY_PENALTY, SAMPLING_COUNT };

typedef struct {
    JNIEnv *env;
    jobject sink;
    jmethodID accept;
} Listener;

static jbyteArray new_bytes(JNIEnv *env, const char *text, size_t length) {
    jbyteArray bytes = (*env)->NewByteArray(env, (jsize)length);
    if (bytes && length) (*env)->SetByteArrayRegion(env, bytes, 0, (jsize)length, (const jbyte *)text);
    return bytes;
}

static void throw_error(JNIEnv *env, jclass native, gorgon_status status, const char *text) {
    jmethodID fail = (*env)->GetStaticMethodID(env, native, "fail", "(I[B)V");
    jbyteArray message = fail ? new_bytes(env, text, strlen(text)) : NULL;
    if (message) (*env)->CallStaticVoidMethod(env, native, fail, (jint)status, message);
}

/* Whether the call succeeded. An error becomes an exception, unless the listener has thrown one. */
static bool check(JNIEnv *env, jclass native, gorgon_status status) {
    if (status != GORGON_OK && status != GORGON_CANCELLED && !(*env)->ExceptionCheck(env))
        throw_error(env, native, status, gorgon_last_error());
    return status == GORGON_OK;
}

/* Returns NULL if an exception is pending, or once it has thrown one. */
static void *allocate(JNIEnv *env, jclass native, size_t count, size_t size) {
    if ((*env)->ExceptionCheck(env)) return NULL;
    void *memory = calloc(count + 1, size);
    if (!memory) throw_error(env, native, GORGON_ERROR_RESOURCES, "out of memory");
    return memory;
}

static char *copy_bytes(JNIEnv *env, jclass native, jbyteArray bytes) {
    if ((*env)->ExceptionCheck(env)) return NULL;
    jsize length = (*env)->GetArrayLength(env, bytes);
    char *copy = allocate(env, native, (size_t)length, 1);
    if (copy) (*env)->GetByteArrayRegion(env, bytes, 0, length, (jbyte *)copy);
    return copy;
}

static const char *next_string(const char **cursor) {
    const char *string = *cursor;
    *cursor += strlen(string) + 1;
    return string;
}

static bool find_listener(JNIEnv *env, jobject sink, Listener *listener) {
    jmethodID accept = (*env)->GetMethodID(env, (*env)->GetObjectClass(env, sink), "accept", "([B[II)Z");
    *listener = (Listener){env, sink, accept};
    return accept != NULL;
}

static bool on_delta(const gorgon_delta *delta, void *user_data) {
    const Listener *listener = user_data;
    JNIEnv *env = listener->env;
    /* A long answer would otherwise overflow the table of local references. */
    if ((*env)->ExceptionCheck(env) || (*env)->PushLocalFrame(env, 2)) return false;
    jbyteArray text = new_bytes(env, delta->text, delta->text_length);
    jintArray tokens = text ? (*env)->NewIntArray(env, (jsize)delta->token_count) : NULL;
    bool go_on = false;
    if (tokens) {
        if (delta->token_count) (*env)->SetIntArrayRegion(env, tokens, 0, (jsize)delta->token_count, delta->tokens);
        go_on = (*env)->CallBooleanMethod(env, listener->sink, listener->accept, text, tokens, (jint)delta->finish);
    }
    go_on = !(*env)->ExceptionCheck(env) && go_on;
    (*env)->PopLocalFrame(env, NULL);
    return go_on;
}

static bool on_json(const char *json, size_t length, void *user_data) {
    return on_delta(&(gorgon_delta){.text = json, .text_length = length}, user_data);
}

NATIVE(jlong, open)(JNIEnv *env, jclass native, jbyteArray folder, jlong max_memory, jint threads, jint context_size,
                    jint speculation, jint draft_rows) {
    gorgon_model_options options = {
        .size = sizeof options,
        .max_memory = (uint64_t)max_memory,
        .threads = threads,
        .context_size = context_size,
        .speculation = (gorgon_speculation)speculation,
        .draft_rows = draft_rows,
    };
    gorgon_model *model = NULL;
    char *path = copy_bytes(env, native, folder);
    if (path) check(env, native, gorgon_open(path, &options, &model));
    free(path);
    return (jlong)(intptr_t)model;
}

NATIVE(void, close)(JNIEnv *env, jclass native, jlong model) { gorgon_close(HANDLE(model)); }

NATIVE(jobjectArray, describe)(JNIEnv *env, jclass native, jlong model, jintArray numbers, jfloatArray sampling) {
    gorgon_model_info info = {.size = sizeof info};
    gorgon_options options = {.size = sizeof options};
    if (!check(env, native, gorgon_get_model_info(HANDLE(model), &info))) return NULL;
    if (!check(env, native, gorgon_default_options(HANDLE(model), &options))) return NULL;
    const jint integers[] = {info.context_size, info.vocabulary_size, info.threads, options.top_k};
    const jfloat floats[SAMPLING_COUNT] = {
        options.temperature,        options.top_p,            options.min_p,
        options.repetition_penalty, options.presence_penalty, options.frequency_penalty,
    };
    (*env)->SetIntArrayRegion(env, numbers, 0, 4, integers);
    (*env)->SetFloatArrayRegion(env, sampling, 0, SAMPLING_COUNT, floats);

    const char *strings[] = {info.name, info.quantization, info.drafter, info.isa};
    jclass byte_array = (*env)->FindClass(env, "[B");
    jobjectArray texts = byte_array ? (*env)->NewObjectArray(env, 4, byte_array, NULL) : NULL;
    for (jsize index = 0; texts && index < 4; index++) {
        jbyteArray text = new_bytes(env, strings[index], strlen(strings[index]));
        if (!text) return NULL;
        (*env)->SetObjectArrayElement(env, texts, index, text);
    }
    return texts;
}

NATIVE(jlong, openSession)(JNIEnv *env, jclass native, jlong model) {
    gorgon_session *session = NULL;
    check(env, native, gorgon_session_open(HANDLE(model), &session));
    return (jlong)(intptr_t)session;
}

NATIVE(void, closeSession)(JNIEnv *env, jclass native, jlong session) { gorgon_session_close(HANDLE(session)); }

NATIVE(void, cancel)(JNIEnv *env, jclass native, jlong session) { gorgon_cancel(HANDLE(session)); }

NATIVE(void, reset)(JNIEnv *env, jclass native, jlong session) { check(env, native, gorgon_reset(HANDLE(session))); }

/* `strings` holds the stop strings, then each message's role and content or, if `message_count` is -1, a raw prompt. */
NATIVE(void, generate)(JNIEnv *env, jclass native, jlong session, jbyteArray strings, jint stop_count,
                       jint message_count, jfloatArray sampling, jint top_k, jint max_tokens, jboolean has_seed,
                       jlong seed, jboolean ignore_eos, jintArray bias_tokens, jfloatArray bias_values, jobject sink) {
    Listener listener;
    if (!find_listener(env, sink, &listener)) return;
    jfloat floats[SAMPLING_COUNT];
    (*env)->GetFloatArrayRegion(env, sampling, 0, SAMPLING_COUNT, floats);
    jsize bias_count = (*env)->GetArrayLength(env, bias_tokens);

    char *text = copy_bytes(env, native, strings);
    const char **stop = allocate(env, native, (size_t)stop_count, sizeof *stop);
    gorgon_message *messages = allocate(env, native, message_count < 0 ? 0 : (size_t)message_count, sizeof *messages);
    gorgon_bias *biases = allocate(env, native, (size_t)bias_count, sizeof *biases);
    if (text && stop && messages && biases) {
        const char *cursor = text;
        for (jint index = 0; index < stop_count; index++) stop[index] = next_string(&cursor);
        for (jint index = 0; index < message_count; index++) {
            messages[index].role = next_string(&cursor);
            messages[index].content = next_string(&cursor);
        }
        for (jsize index = 0; index < bias_count; index++) {
            (*env)->GetIntArrayRegion(env, bias_tokens, index, 1, &biases[index].token);
            (*env)->GetFloatArrayRegion(env, bias_values, index, 1, &biases[index].value);
        }
        gorgon_options options = {
            .size = sizeof options,
            .stop = stop,
            .stop_count = (size_t)stop_count,
            .logit_bias = biases,
            .logit_bias_count = (size_t)bias_count,
            .seed = (uint64_t)seed,
            .max_tokens = max_tokens,
            .top_k = top_k,
            .temperature = floats[TEMPERATURE],
            .top_p = floats[TOP_P],
            .min_p = floats[MIN_P],
            .repetition_penalty = floats[REPETITION_PENALTY],
            .presence_penalty = floats[PRESENCE_PENALTY],
            .frequency_penalty = floats[FREQUENCY_PENALTY],
            .has_seed = has_seed,
            .ignore_eos = ignore_eos,
        };
        gorgon_session *handle = HANDLE(session);
        check(env, native,
              message_count < 0 ? gorgon_generate(handle, cursor, &options, on_delta, &listener)
                                : gorgon_chat(handle, messages, (size_t)message_count, &options, on_delta, &listener));
    }
    free(biases);
    free(messages);
    free(stop);
    free(text);
}

NATIVE(jboolean, request)(JNIEnv *env, jclass native, jlong session, jbyteArray body, jobject sink) {
    Listener listener;
    char *json = find_listener(env, sink, &listener) ? copy_bytes(env, native, body) : NULL;
    bool finished = json && check(env, native, gorgon_request(HANDLE(session), json, on_json, &listener));
    free(json);
    return finished;
}

NATIVE(void, statistics)(JNIEnv *env, jclass native, jlong session, jdoubleArray values) {
    gorgon_statistics found = {.size = sizeof found};
    if (!check(env, native, gorgon_get_statistics(HANDLE(session), &found))) return;
    const jdouble numbers[] = {
        found.prefill_seconds, found.decode_seconds,   found.prompt_tokens,
        found.cached_tokens,   found.generated_tokens, found.steps,
    };
    (*env)->SetDoubleArrayRegion(env, values, 0, 6, numbers);
}
