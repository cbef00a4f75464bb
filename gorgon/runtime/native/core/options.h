/* A request's options: their defaults, their checks and their place in the state. See gorgon/runtime/options.py. */
#ifndef GORGON_OPTIONS_H
#define GORGON_OPTIONS_H

#include "model.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 4096 };

gorgon_status gorgon_check_range(const char *name, double value, double lowest, double highest);

/* Fills `options` with the model's defaults, overlays `given`, which may be NULL, and checks the result. */
gorgon_status gorgon_resolve_options(const gorgon_model *model, const gorgon_options *given, gorgon_options *options);

/* Writes resolved options to a slot. The caller holds the model's lock. */
void gorgon_configure(const gorgon_model *model, const Slot *slot, const gorgon_options *options);

bool gorgon_is_end_token(const GorgonText *text, int32_t token);

#endif
