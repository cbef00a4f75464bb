/* The message behind gorgon_last_error. */
#ifndef GORGON_ERROR_H
#define GORGON_ERROR_H

#include "gorgon.h"

#if defined(__MINGW32__) && !defined(__clang__)
#define GORGON_PRINTF(position) __attribute__((format(gnu_printf, position, position + 1)))
#elif defined(__GNUC__)
#define GORGON_PRINTF(position) __attribute__((format(printf, position, position + 1)))
#else
#define GORGON_PRINTF(position)
#endif

/* Records the message for this thread, and returns `status`. */
gorgon_status gorgon_fail(gorgon_status status, const char *format, ...) GORGON_PRINTF(2);
gorgon_status gorgon_out_of_memory(void);

/* Returns from the caller unless the call succeeds. */
#define TRY(call)                                 \
    do {                                          \
        gorgon_status outcome = (call);           \
        if (outcome != GORGON_OK) return outcome; \
    } while (0)

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

#endif
