"""A SigLIP tower's input and result for one square tile, without an image processor."""

import math

import numpy as np
import torch

from gorgon.runtime.encoding import EncoderPass
from tests.support.numerics import normal, row_errors


def encodes_as(engine, model, tolerance=1e-4):
    """Returns whether the engine's tower gives transformers' rows for a tile of noise."""
    size = model.config.vision_config.image_size
    pixels = normal(np.random.default_rng(0), 3, size, size)
    expected = _reference_rows(model, pixels)
    rows = engine.internals.library.encode(_tile_pass(model.config, pixels, len(expected)))
    return row_errors(rows, expected).max() < tolerance


def _tile_pass(config, pixels, outputs):
    """`pixels` is [channel, y, x]."""
    size = config.vision_config.patch_size
    side = pixels.shape[1] // size
    window = side // math.isqrt(outputs)
    patches = pixels.reshape(3, side, size, side, size).transpose(1, 3, 0, 2, 4).reshape(side**2, -1)
    merged = np.arange(side**2).reshape(-1, window, side // window, window).swapaxes(1, 2).reshape(outputs, -1)
    return EncoderPass({"patches": patches, "positions": np.arange(side**2), "merged": merged}, (side**2,), outputs)


def _reference_rows(model, pixels):
    batch = torch.from_numpy(pixels)[None]
    with torch.no_grad():
        features = model.model.get_image_features(batch if model.config.model_type == "gemma3" else batch[None])
    return features.pooler_output[0].numpy()
