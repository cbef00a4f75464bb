"""The elementary functions that the references share, in numpy and float64."""

import numpy as np


def softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, x.astype(float))


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-softplus(-x))


def soft_cap(x: np.ndarray, cap: float | None) -> np.ndarray:
    return cap * np.tanh(x / cap) if cap else x


def log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x.astype(float) - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def softmax(x: np.ndarray) -> np.ndarray:
    return np.exp(log_softmax(x))


def best_first(scores: np.ndarray) -> np.ndarray:
    """Returns the indices that sort the last axis downwards. Among equals, the lowest index comes first."""
    return np.argsort(-scores, axis=-1, kind="stable")
