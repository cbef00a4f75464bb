"""Reads packed weights back, with numpy alone."""

import numpy as np


def decode_weights(packed, name):
    """Follows the description in gorgon.formats.weights, and shares no code with the packer."""
    panels, groups, _ = packed.shape
    if name.startswith("f"):
        return packed.reshape(panels, groups, 8, 32).transpose(0, 3, 1, 2).reshape(panels * 32, -1).astype(float)
    raw = packed.view(np.uint8)
    scales = raw[..., -64:].copy().view(np.float16).astype(float)
    words = raw[..., :-64].reshape(panels, groups, -1, 32, 4).astype(int)
    if name != "q8":
        below = np.unpackbits(words[:, :, 4:, None].astype(np.uint8), axis=3, bitorder="little")
        words = np.stack([words[:, :, :4] & 15, words[:, :, :4] >> 4], 3).reshape(panels, groups, 8, 32, 4)
    if name in ("q5", "q6"):
        below = below.reshape(panels, groups, 8, -1, 32, 4)
        words = words * 16 + (below[:, :, :, 0] * 8 if name == "q5" else below[:, :, :, 0] * 4 + below[:, :, :, 1] * 8)
    values = (words - (8 if name == "q4" else 128)) * scales[:, :, None, :, None]
    return values.transpose(0, 3, 1, 2, 4).reshape(panels * 32, -1)
