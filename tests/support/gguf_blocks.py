"""Random blocks of GGUF's types, most of which the gguf package can read but not write."""

import numpy as np
from gguf import GGML_QUANT_SIZES

# Where a block has its float16 factors, and about what the largest multiple of the first is.
_FACTORS = {
    "Q4_0": ((0,), 8),
    "Q4_1": ((0, 2), 15),
    "Q5_0": ((0,), 16),
    "Q5_1": ((0, 2), 31),
    "Q8_0": ((0,), 128),
    "Q4_K": ((0, 2), 63 * 15),
    "Q5_K": ((0, 2), 63 * 31),
    "Q6_K": ((208,), 128 * 32),
    "IQ4_NL": ((0,), 127),
    "IQ4_XS": ((0,), 32 * 127),
}
_MXFP4_EXPONENTS = (118, 126)


def random_rows(rng, kind, rows, inputs, peak=0.5):
    """Returns uint8 [rows, bytes of a row], in which every bit is random but for those of the factors' exponents."""
    weights, size = GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows * inputs // weights, size), np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = rng.integers(*_MXFP4_EXPONENTS, len(blocks))
    else:
        starts, largest = _FACTORS[kind.name]
        for start in starts:
            factors = rng.uniform(0.5, 1, (len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1)) * peak / largest
            blocks[:, start : start + 2] = np.float16(factors).view(np.uint8)
    return blocks.reshape(rows, -1)
