/* Gorgon's embedded runtime: runs a bundle made by `gorgon package` or `gorgon compile`, with no Python.
 *
 * All strings, paths included, are UTF-8 and end in a zero byte. What a call is given is not kept after it returns,
 * and what a callback is given is valid only until the callback returns.
 *
 * A struct that starts with `size` may gain fields at its end. Zero it, then set `size` to its sizeof. In one
 * that a callback is given, read only the fields that its `size` covers.
 *
 * A model may be used from any number of threads. A session serves one call at a time, on the calling thread.
 * Neither survives fork: in the child, calls that use them fail, and those that close them only set the last error. */
#ifndef GORGON_H
#define GORGON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(GORGON_BUILDING_SHARED)
#define GORGON_API __declspec(dllexport)
#elif defined(__GNUC__) && !defined(_WIN32)
#define GORGON_API __attribute__((visibility("default")))
#else
#define GORGON_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gorgon_model gorgon_model;     /* weights, code and threads */
typedef struct gorgon_session gorgon_session; /* the state of one conversation */

/* After anything but GORGON_OK, gorgon_last_error says why. Later versions may add errors. */
typedef enum gorgon_status {
    GORGON_OK = 0,
    GORGON_CANCELLED = 1,       /* by gorgon_cancel, or by the callback */
    GORGON_ERROR_ARGUMENT = 2,  /* an argument, option or request is invalid */
    GORGON_ERROR_BUNDLE = 3,    /* a file is missing, damaged, or made for another version or model */
    GORGON_ERROR_DEVICE = 4,    /* the model's code does not run on this CPU or system */
    GORGON_ERROR_RESOURCES = 5, /* too little memory, or too many threads or sessions */
    GORGON_ERROR_CONTEXT = 6,   /* the prompt leaves no room for an answer */
    GORGON_ERROR_BUSY = 7,      /* the session is in another call */
    GORGON_ERROR_INTERNAL = 8
} gorgon_status;

typedef enum gorgon_speculation {
    GORGON_SPECULATION_AUTO = 0,   /* the bundle's drafter, lookup and the learned drafter, as far as they pay */
    GORGON_SPECULATION_OFF = 1,
    GORGON_SPECULATION_LOOKUP = 2, /* lookup alone, on every step */
    GORGON_SPECULATION_DRAFTER = 3 /* the bundle's drafter alone, on every step */
} gorgon_speculation;

/* Later versions may add reasons. */
typedef enum gorgon_finish {
    GORGON_FINISH_NONE = 0,  /* the answer goes on, or was cancelled */
    GORGON_FINISH_STOP = 1,  /* at an end token or a stop string */
    GORGON_FINISH_LENGTH = 2 /* at max_tokens or the end of the context */
} gorgon_finish;

/* Zero chooses each field's default. */
typedef struct gorgon_model_options {
    size_t size;
    uint64_t max_memory;            /* bytes for weights, workspace and all sessions; by default, what is free */
    int32_t threads;                /* by default, the performance cores that the process may use */
    int32_t context_size;           /* tokens per session; by default the model's own, or as many as fit */
    gorgon_speculation speculation; /* changes the speed, never the answer */
    int32_t draft_rows;             /* fixes the draft tree's size, up to 64; by default it follows measured costs */
    int32_t no_learning;            /* 1: the learned drafter takes in no answer, so sessions share nothing of them */
    int32_t reserved;               /* 0 */
} gorgon_model_options;

typedef struct gorgon_model_info {
    size_t size;
    const char *name; /* these strings last as long as the model */
    const char *quantization;
    const char *drafter; /* its kind, or "" */
    const char *isa;     /* the instruction set in use */
    int32_t context_size;
    int32_t vocabulary_size;
    int32_t threads;
    int32_t max_sessions;
} gorgon_model_info;

typedef struct gorgon_bias {
    int32_t token;
    float value; /* added to the token's logit */
} gorgon_bias;

/* Fill it with gorgon_default_options, then change what you need. */
typedef struct gorgon_options {
    size_t size;
    const char *const *stop; /* strings that end the answer, and are left out of it */
    size_t stop_count;
    const gorgon_bias *logit_bias;
    size_t logit_bias_count;
    uint64_t seed;      /* read only if has_seed; otherwise each call draws its own */
    int32_t max_tokens; /* 0: the rest of the context */
    int32_t top_k;      /* 0: no limit */
    float temperature;  /* 0: greedy */
    float top_p;
    float min_p;
    float repetition_penalty;
    float presence_penalty;
    float frequency_penalty;
    int32_t has_seed;   /* 0 or 1 */
    int32_t ignore_eos; /* 0 or 1 */
} gorgon_options;

typedef struct gorgon_message {
    const char *role; /* "system", "user" or "assistant" */
    const char *content;
} gorgon_message;

/* One step's part of the answer. Its text is whole UTF-8 characters, and may lag behind the tokens or be empty. */
typedef struct gorgon_delta {
    size_t size;
    const char *text;
    size_t text_length;    /* in bytes; a model can write a zero byte */
    const int32_t *tokens; /* the end token is among these, and not in the text */
    size_t token_count;
    gorgon_finish finish; /* set in the last delta */
    int32_t reserved;     /* 0 */
} gorgon_delta;

/* Of a session's latest call. */
typedef struct gorgon_statistics {
    size_t size;
    double prefill_seconds; /* until the first token */
    double decode_seconds;  /* from the first token to the last */
    int32_t prompt_tokens;  /* also set after GORGON_ERROR_CONTEXT */
    int32_t cached_tokens;  /* of the prompt, whose state was kept from an earlier call */
    int32_t generated_tokens;
    int32_t steps; /* passes of the model after the first token */
} gorgon_statistics;

/* Callbacks run on the calling thread, with no lock held. They return true to go on, false to cancel. */
typedef bool (*gorgon_delta_callback)(const gorgon_delta *delta, void *user_data);
typedef bool (*gorgon_json_callback)(const char *json, size_t length, void *user_data);

/* The runtime's version, such as "0.1.0". */
GORGON_API const char *gorgon_version(void);

/* One line on this thread's latest failure, valid until its next. Never NULL. */
GORGON_API const char *gorgon_last_error(void);

/* `options` may be NULL. On failure `*model` is NULL. */
GORGON_API gorgon_status gorgon_open(const char *bundle_folder, const gorgon_model_options *options,
                                     gorgon_model **model);

/* Gives up the handle, which may be NULL. Open sessions go on working, and the model is freed with the last. */
GORGON_API void gorgon_close(gorgon_model *model);

GORGON_API gorgon_status gorgon_get_model_info(const gorgon_model *model, gorgon_model_info *info);

/* Copies what the learned drafter knows, from which the model's answers can be pieced together, and sets `*size` to
 * its bytes. With a NULL `buffer`, `*size` is the capacity that a buffer needs. */
GORGON_API gorgon_status gorgon_get_learned(gorgon_model *model, void *buffer, size_t capacity, size_t *size);

/* Replaces what it knows with such a copy, or with a bundle's learned.bin. A failure changes nothing. */
GORGON_API gorgon_status gorgon_set_learned(gorgon_model *model, const void *bytes, size_t size);

/* Fills `options`, whose `size` must be set, from the checkpoint's generation_config.json and with neutral values. */
GORGON_API gorgon_status gorgon_default_options(const gorgon_model *model, gorgon_options *options);

/* On failure `*session` is NULL. */
GORGON_API gorgon_status gorgon_session_open(gorgon_model *model, gorgon_session **session);

/* `session` may be NULL. No other call on it may be running, or start later. */
GORGON_API void gorgon_session_close(gorgon_session *session);

/* Continues raw text. Blocks until the answer ends. `options` and `callback` may be NULL. */
GORGON_API gorgon_status gorgon_generate(gorgon_session *session, const char *prompt, const gorgon_options *options,
                                         gorgon_delta_callback callback, void *user_data);

/* Likewise answers a conversation. Give all of it each time: the session computes only what it has not seen. */
GORGON_API gorgon_status gorgon_chat(gorgon_session *session, const gorgon_message *messages, size_t message_count,
                                     const gorgon_options *options, gorgon_delta_callback callback, void *user_data);

/* Serves the body of an OpenAI chat completion (with "messages") or completion (with "prompt"). The callback gets each
 * chunk if "stream" is true, and otherwise the whole response once. Errors are returned, not sent to the callback. */
GORGON_API gorgon_status gorgon_request(gorgon_session *session, const char *json, gorgon_json_callback callback,
                                        void *user_data);

/* Makes the session's running call, if there is one, return GORGON_CANCELLED after its current step. Does not wait.
 * Safe from any thread, from a callback and from a signal handler. The session stays usable. */
GORGON_API void gorgon_cancel(gorgon_session *session);

/* Forgets the session's text and gives its memory back. Answers never depend on this. */
GORGON_API gorgon_status gorgon_reset(gorgon_session *session);

/* May be called from any thread, and during a call. */
GORGON_API gorgon_status gorgon_get_statistics(const gorgon_session *session, gorgon_statistics *statistics);

#ifdef __cplusplus
}
#endif

#endif
