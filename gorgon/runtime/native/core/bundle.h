/* A bundle's files, checked and mapped. */
#ifndef GORGON_BUNDLE_H
#define GORGON_BUNDLE_H

#include "../platform/platform.h"
#include "../text/text.h"
#include "manifest.h"
#include "weights.h"

enum { MAX_PATH_BYTES = 4096 };
enum { WEIGHT_FILE_COUNT = 2 }; /* the target's, then the drafter's */

typedef struct {
    char text[MAX_PATH_BYTES];
} Path;

typedef struct {
    Path folder;
    Manifest manifest;
    Mapping weight_files[WEIGHT_FILE_COUNT];
    Mapping text_file;
    const void **weights; /* by the manifest's tensors; NULL for those of other roles */
    GorgonText *text;
} Bundle;

/* `bundle` starts zeroed, and is to be closed whether or not this succeeds. It leaves the library unchecked. */
gorgon_status gorgon_bundle_open(const char *folder, Bundle *bundle);
void gorgon_bundle_close(Bundle *bundle);

/* Returns the path of one of the bundle's files. */
Path gorgon_bundle_path(const Bundle *bundle, const char *name);
/* Compares a file that the manifest lists with its hash there. */
gorgon_status gorgon_bundle_check(const Bundle *bundle, const char *name);

#endif
