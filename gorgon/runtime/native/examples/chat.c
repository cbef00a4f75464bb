/* gorgon-chat: a terminal chat, and an example of the C API. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <gorgon.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <io.h>
#include <windows.h>
#else
#include <stdatomic.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

static const char USAGE[] =
    "usage: gorgon-chat BUNDLE_DIR [options]\n"
    "  -p, --prompt TEXT   answer this and exit; otherwise chat, a line at a time\n"
    "  --system TEXT       the system message\n"
    "  --raw               continue the text, without the chat format\n"
    "  --max-tokens N      of each answer\n"
    "  --temperature X     0, the default, is greedy\n"
    "  --seed N\n"
    "  --threads N\n"
    "  --context-size N\n"
    "  --token-ids         print token ids in place of text\n";
static const char COMMANDS[] = "/reset forgets the conversation, /stats shows the last answer's speed, /exit leaves.";

typedef struct {
    const char *bundle;
    const char *prompt;
    const char *system;
    const char *seed;
    bool raw;
    bool token_ids;
    float temperature;
    int32_t max_tokens;
    gorgon_model_options model;
} Flags;

typedef struct {
    char *bytes;
    size_t size;
} Text;

static Flags flags = {.model.size = sizeof(gorgon_model_options)};
static gorgon_session *session;
static gorgon_message *messages;
static size_t message_count;
static volatile sig_atomic_t answering;

static void die(const char *what, const char *detail) {
    fprintf(stderr, "error: %s%s\n", what, detail);
    exit(1);
}

#ifdef _WIN32 /* which lets nobody write into a mapped file */
static void watch_bundle(void) {}
static void exit_if_overwritten(void) {}
#else
#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

/* The runtime maps these files, so writing into one, as cp does, gives nonsense or a signal. */
static const char *const MAPPED[] = {"weights.safetensors", "draft.safetensors", "model.so", "text.bin"};
enum { MAPPED_COUNT = sizeof MAPPED / sizeof *MAPPED, PATH_BYTES = 4096 };
static struct {
    char path[PATH_BYTES];
    struct stat status;
} watched[MAPPED_COUNT];

/* A file that was moved into the place of the first does no harm. */
static bool was_overwritten(const char *path, const struct stat *then) {
    struct stat now;
    if (stat(path, &now) || now.st_ino != then->st_ino) return false;
    return now.st_size != then->st_size || memcmp(&now.st_mtim, &then->st_mtim, sizeof now.st_mtim);
}

/* Safe in a signal handler. Of several threads that fault at once, the first speaks. */
static void exit_if_overwritten(void) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    for (size_t index = 0; index < MAPPED_COUNT; index++) {
        const char *path = watched[index].path;
        if (!was_overwritten(path, &watched[index].status)) continue;
        while (atomic_flag_test_and_set(&said)) pause();
        const char *parts[] = {"error: ", path, " was overwritten while the model was running; start again\n"};
        for (size_t part = 0; part < sizeof parts / sizeof *parts; part++) {
            if (write(STDERR_FILENO, parts[part], strlen(parts[part])) < 0) break;
        }
        _Exit(1);
    }
}

static void explain_fault(int signal_number) {
    exit_if_overwritten();
    signal(signal_number, SIG_DFL);
    raise(signal_number);
}

/* Signals belong to the program, so the runtime leaves this to it. */
static void watch_bundle(void) {
    for (size_t index = 0; index < MAPPED_COUNT; index++) {
        snprintf(watched[index].path, sizeof watched[index].path, "%s/%s", flags.bundle, MAPPED[index]);
        stat(watched[index].path, &watched[index].status);
    }
    signal(SIGBUS, explain_fault);
    signal(SIGSEGV, explain_fault);
    signal(SIGILL, explain_fault);
}
#endif

static void *resize(void *memory, size_t size) {
    memory = realloc(memory, size);
    if (!memory) die("out of memory", "");
    return memory;
}

static void append(Text *text, const char *bytes, size_t size) {
    text->bytes = resize(text->bytes, text->size + size + 1);
    memcpy(text->bytes + text->size, bytes, size);
    text->size += size;
    text->bytes[text->size] = '\0';
}

static void remember(const char *role, const char *content) {
    Text copy = {0};
    append(&copy, content, strlen(content));
    messages = resize(messages, (message_count + 1) * sizeof *messages);
    messages[message_count++] = (gorgon_message){role, copy.bytes};
}

static void forget_all_but(size_t count) {
    while (message_count > count) free((char *)messages[--message_count].content);
}

static double number(const char *flag, const char *text, bool whole) {
    char *end;
    double value = strtod(text, &end);
    bool is_count = value >= 1 && value <= INT32_MAX && value == (int32_t)value;
    if (end == text || *end || (whole && !is_count)) {
        die(flag, whole ? " takes a whole number from 1" : " takes a number");
    }
    return value;
}

static void read_flag(const char *flag, const char *value) {
    if (!value) die(flag, " is unknown or lacks its value; see --help");
    else if (!strcmp(flag, "-p") || !strcmp(flag, "--prompt")) flags.prompt = value;
    else if (!strcmp(flag, "--system")) flags.system = value;
    else if (!strcmp(flag, "--seed")) flags.seed = value;
    else if (!strcmp(flag, "--temperature")) flags.temperature = (float)number(flag, value, false);
    else if (!strcmp(flag, "--max-tokens")) flags.max_tokens = (int32_t)number(flag, value, true);
    else if (!strcmp(flag, "--threads")) flags.model.threads = (int32_t)number(flag, value, true);
    else if (!strcmp(flag, "--context-size")) flags.model.context_size = (int32_t)number(flag, value, true);
    else die(flag, " is unknown; see --help");
}

static void read_flags(char **arguments) {
    for (const char *word; (word = *++arguments);) {
        if (!strcmp(word, "-h") || !strcmp(word, "--help")) exit(fputs(USAGE, stdout) < 0);
        else if (!strcmp(word, "--raw")) flags.raw = true;
        else if (!strcmp(word, "--token-ids")) flags.token_ids = true;
        else if (*word == '-') read_flag(word, *++arguments);
        else if (!flags.bundle) flags.bundle = word;
        else die(word, " is one argument too many; put a prompt in quotes after -p");
    }
    if (!flags.bundle) die("name a bundle's folder\n", USAGE);
}

static gorgon_options answer_options(const gorgon_model *model) {
    gorgon_options options = {.size = sizeof options};
    gorgon_default_options(model, &options);
    options.temperature = flags.temperature;
    options.max_tokens = flags.max_tokens;
    if (flags.seed) {
        char *end;
        errno = 0;
        options.seed = strtoull(flags.seed, &end, 10);
        options.has_seed = true;
        if (end == flags.seed || *end || errno) die("--seed", " takes a whole number");
    }
    return options;
}

/* Returns whether the output was written. A full disk ends the program. */
static bool flush_output(void) {
    if (!fflush(stdout) && !ferror(stdout)) return true;
    bool full = errno == ENOSPC;
#ifdef EDQUOT
    full = full || errno == EDQUOT;
#endif
    if (full) die("the disk is full", "; free some space, or redirect the output");
    clearerr(stdout);
    return false;
}

static bool show(const gorgon_delta *delta, void *answer) {
    append(answer, delta->text, delta->text_length);
    for (size_t index = 0; flags.token_ids && index < delta->token_count; index++) {
        printf(delta->finish && index + 1 == delta->token_count ? "%d" : "%d ", delta->tokens[index]);
    }
    if (!flags.token_ids) fwrite(delta->text, 1, delta->text_length, stdout);
    return flush_output();
}

/* An interrupted answer stays in the history as far as it was shown. */
static gorgon_status ask(const char *question, const gorgon_options *options) {
    exit_if_overwritten();
    Text answer = {0};
    remember("user", question);
    answering = true;
    gorgon_status status = flags.raw ? gorgon_generate(session, question, options, show, &answer)
                                     : gorgon_chat(session, messages, message_count, options, show, &answer);
    answering = false;
    if (answer.bytes) {
        remember("assistant", answer.bytes);
        putchar('\n');
        flush_output();
    } else {
        forget_all_but(message_count - 1);
    }
    if (status != GORGON_OK && status != GORGON_CANCELLED) fprintf(stderr, "error: %s\n", gorgon_last_error());
    free(answer.bytes);
    return status;
}

static void show_speed(bool details) {
    gorgon_statistics last = {.size = sizeof last};
    gorgon_get_statistics(session, &last);
    double decoded = last.generated_tokens - 1; /* the first token comes from the prefill */
    fprintf(stderr, "%.1f tokens/s, %.2f tokens/step", last.steps ? decoded / last.decode_seconds : 0.0,
            last.steps ? decoded / last.steps : 1.0);
    if (details) {
        fprintf(stderr, "; %d tokens after a prompt of %d (%d cached) read in %.2f s", last.generated_tokens,
                last.prompt_tokens, last.cached_tokens, last.prefill_seconds);
    }
    fputc('\n', stderr);
}

static bool read_line(Text *line) {
    line->size = 0;
    char piece[256];
    while (!line->size || line->bytes[line->size - 1] != '\n') {
        if (!fgets(piece, sizeof piece, stdin)) break;
        append(line, piece, strlen(piece));
    }
    bool has_line = line->size;
    while (line->size && strchr(" \t\r\n", line->bytes[line->size - 1])) line->bytes[--line->size] = '\0';
    return has_line;
}

static void interact(const gorgon_options *options) {
    bool at_terminal = isatty(0);
    if (at_terminal) fprintf(stderr, "%s Ctrl-C stops an answer.\n", COMMANDS);
    Text line = {0};
    for (;;) {
        if (at_terminal) fputs(">>> ", stderr);
        if (!read_line(&line) || !strcmp(line.bytes, "/exit") || !strcmp(line.bytes, "/quit")) break;
        if (!strcmp(line.bytes, "/reset")) forget_all_but(flags.system ? 1 : 0);
        else if (!strcmp(line.bytes, "/stats")) show_speed(true);
        else if (!strcmp(line.bytes, "/help")) fprintf(stderr, "%s\n", COMMANDS);
        else if (line.size) ask(line.bytes, options);
    }
    free(line.bytes);
}

static void interrupt(int signal_number) {
    if (!answering) _Exit(128 + signal_number);
    signal(signal_number, interrupt);
    gorgon_cancel(session);
}

int main(int count, char **arguments) {
#ifdef _WIN32
    SetConsoleCP(CP_UTF8);
    SetConsoleOutputCP(CP_UTF8);
#endif
    if (count) read_flags(arguments);
    gorgon_model *model;
    if (gorgon_open(flags.bundle, &flags.model, &model) || gorgon_session_open(model, &session)) {
        die(gorgon_last_error(), "");
    }
    gorgon_options options = answer_options(model);
    signal(SIGINT, interrupt);
    watch_bundle();
    if (flags.system) remember("system", flags.system);
    gorgon_status status = GORGON_OK;
    if (flags.prompt) {
        status = ask(flags.prompt, &options);
        if (status == GORGON_OK) show_speed(false);
    } else {
        interact(&options);
    }
    forget_all_but(0);
    free(messages);
    gorgon_session_close(session);
    gorgon_close(model);
    return status != GORGON_OK;
}
