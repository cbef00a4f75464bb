"""Turns one text's hidden states into its embedding or score. No step sees another text, so batches change no bit."""

from collections.abc import Callable

import numpy as np

from gorgon.formats.embedder import EmbedderSpec, HeadActivation, PoolingMode

_LEAST_NORM = 1e-12  # as in torch, so that a vector of zeros stays one
_ACTIVATIONS: dict[HeadActivation, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}


def pool(spec: EmbedderSpec, states: np.ndarray, skipped: int, dimensions: int) -> np.ndarray:
    """Takes float32 [tokens, hidden], of which the first `skipped` rows are a prompt that is not pooled."""
    skipped = min(skipped, len(states) - 1)
    vector = np.concatenate([_pooled(mode, states[skipped:], skipped) for mode in spec.pooling])
    for layer in spec.head:
        # Not through BLAS, whose threads would spin against the library's.
        vector = _ACTIVATIONS[layer.activation](np.einsum("oi,i->o", layer.weight, vector) + layer.bias)
    vector = vector[:dimensions]
    return vector / max(np.sqrt(np.square(vector).sum()), _LEAST_NORM) if spec.normalize else vector


def _pooled(mode: PoolingMode, rows: np.ndarray, first_position: int) -> np.ndarray:
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.max(axis=0)
        case "mean":
            return rows.sum(axis=0) / len(rows)
        case "mean_sqrt_len_tokens":
            return rows.sum(axis=0) / len(rows) ** 0.5
        case "weightedmean":
            weights = np.arange(len(rows), dtype=np.float32) + first_position + 1
            return (rows * weights[:, None]).sum(axis=0) / weights.sum()
