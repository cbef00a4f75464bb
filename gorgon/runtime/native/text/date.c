/* Implements a chat template's strftime_now, in English whatever locale the app has set. */
#if !defined(_WIN32) && !defined(_POSIX_C_SOURCE)
#define _POSIX_C_SOURCE 200809L
#endif
#include <stdio.h>
#include <string.h>

#include "template.h"

static const char *const MONTHS[] = {"January", "February", "March",     "April",   "May",      "June",
                                     "July",    "August",   "September", "October", "November", "December"};
static const char *const DAYS[] = {"Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"};

static bool read_clock(GtRenderer *renderer) {
    if (!renderer->now) {
        time_t seconds = time(NULL);
#ifdef _WIN32
        renderer->now = localtime_s(&renderer->clock, &seconds) == 0 ? &renderer->clock : NULL;
#else
        renderer->now = localtime_r(&seconds, &renderer->clock);
#endif
    }
    const struct tm *now = renderer->now;
    if (now && now->tm_mon >= 0 && now->tm_mon < 12 && now->tm_wday >= 0 && now->tm_wday < 7) return true;
    return gt_fail(renderer->task, "the chat format needs the date, and it is not valid; set the clock");
}

static void write_field(GtRenderer *renderer, char field, bool padded, GtBuffer *output) {
    const struct tm *now = renderer->now;
    const char *number = padded ? "%02d" : "%d";
    char text[24] = "";
    switch (field) {
    case 'Y': snprintf(text, sizeof text, "%lld", now->tm_year + 1900LL); break;
    case 'y': snprintf(text, sizeof text, number, now->tm_year % 100); break;
    case 'm': snprintf(text, sizeof text, number, now->tm_mon + 1); break;
    case 'd': snprintf(text, sizeof text, number, now->tm_mday); break;
    case 'H': snprintf(text, sizeof text, number, now->tm_hour); break;
    case 'M': snprintf(text, sizeof text, number, now->tm_min); break;
    case 'S': snprintf(text, sizeof text, number, now->tm_sec); break;
    case 'B': snprintf(text, sizeof text, "%s", MONTHS[now->tm_mon]); break;
    case 'b': snprintf(text, sizeof text, "%.3s", MONTHS[now->tm_mon]); break;
    case 'A': snprintf(text, sizeof text, "%s", DAYS[now->tm_wday]); break;
    case 'a': snprintf(text, sizeof text, "%.3s", DAYS[now->tm_wday]); break;
    case '%': text[0] = '%'; break;
    default: gt_unsupported(renderer, "a date field other than %Y %y %m %d %H %M %S %B %b %A %a");
    }
    gt_append(renderer->task, output, (GtSpan){text, strlen(text)});
}

GtValue gt_format_date(GtRenderer *renderer, GtSpan format) {
    if (!read_clock(renderer)) return GT_UNDEFINED;
    GtBuffer date = {0};
    for (size_t position = 0; position < format.size && !renderer->task->failed; position++) {
        if (format.bytes[position] != '%' || position + 1 == format.size) {
            gt_append(renderer->task, &date, gt_slice(format, position, position + 1));
            continue;
        }
        bool padded = format.bytes[position + 1] != '-' || position + 2 == format.size;
        position += padded ? 1 : 2;
        write_field(renderer, format.bytes[position], padded, &date);
    }
    return gt_keep_string(renderer, &date);
}
