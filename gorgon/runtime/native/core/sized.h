/* Structs that start with their size, between programs and runtimes of different versions. */
#ifndef GORGON_SIZED_H
#define GORGON_SIZED_H

#include "gorgon.h"

/* Gives the size of a struct up to and including a field, such as the one that ended it in the first release. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

/* Copies the caller's fields over `own`, which holds the defaults. Fields that this version lacks must be zero. */
gorgon_status gorgon_read_sized(const char *name, const void *given, size_t least, void *own, size_t own_size);
/* Copies `own` to the caller's struct, as far as that reaches, and zeroes fields that this version lacks. */
gorgon_status gorgon_write_sized(const char *name, void *given, size_t least, const void *own, size_t own_size);

gorgon_status gorgon_null_argument(const char *name);

#endif
