"""Reads packed weights back, with numpy alone."""

import numpy as np
from gguf.quants import IQ4_NL, MXFP4

_TABLES = {"iq4": IQ4_NL.kvalues, "mxfp4": MXFP4.kvalues}


def decode_weights(packed, name):
    """Follows the description in gorgon.formats.weights, and shares no code with the packer."""
    panels, groups, _ = packed.shape
    if name.startswith("f"):
        return packed.reshape(panels, groups, 8, 32).transpose(0, 3, 1, 2).reshape(panels * 32, -1).astype(float)
    bits = 4 if name in _TABLES else int(name[1])
    raw = packed.view(np.uint8)
    parameters = raw[..., 128 * bits :].copy().view(np.float16).astype(float).reshape(panels, groups, -1, 32, 1)
    words = raw[..., : 128 * bits].reshape(panels, groups, -1, 32, 4).astype(int)
    if bits < 8:
        below = np.unpackbits(words[:, :, 4:, None].astype(np.uint8), axis=3, bitorder="little")
        words = np.stack([words[:, :, :4] & 15, words[:, :, :4] >> 4], 3).reshape(panels, groups, 8, 32, 4)
    if bits in (5, 6):
        below = below.reshape(panels, groups, 8, -1, 32, 4)
        words = words * 16 + (below[:, :, :, 0] * 8 if bits == 5 else below[:, :, :, 0] * 4 + below[:, :, :, 1] * 8)
    integers = np.array(_TABLES[name])[words] if name in _TABLES else words - (8 if bits == 4 else 128)
    if name in ("q5_offset", "q6_halves"):
        integers >>= 8 - bits
    scales = parameters.repeat(4, axis=2) if name.endswith("_halves") else parameters[:, :, :1]
    values = integers * scales + (parameters[:, :, 1:] if name.endswith("_offset") else 0)
    return values.transpose(0, 3, 1, 2, 4).reshape(panels * 32, -1)
