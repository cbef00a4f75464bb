/* Remembers that a bundle's weights matched their hash. formats/verified.py describes the record and its places. */
#ifndef GORGON_VERIFIED_H
#define GORGON_VERIFIED_H

#include "bundle.h"

/* Returns whether the bundle's file of that name, as mapped, has that SHA-256 or is on record as having it. */
bool gorgon_verified(const Bundle *bundle, const char *name, Mapping file, const char *digest);

#endif
