"""Constants for arithmetic on pairs of float16, which an int32 holds."""

import numpy as np

# The last place of a float16 of this size is 1, so setting its low bits adds an integer, without a conversion.
MAGIC = 1024


def as_halves(value: float) -> int:
    """Returns the int32 that holds `value` twice as a float16."""
    return int(np.full(2, value, np.float16).view(np.int32)[0])
