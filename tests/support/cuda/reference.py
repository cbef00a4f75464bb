"""What the GPU's tokens are held against."""

import numpy as np
import torch

from gorgon.tir_kernels.ops.sampler import gumbel_noise
from tests.support import tiny
from tests.support.numerics import row_errors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEAR_TIE = 0.02  # of the logits' spread
# Relative L2 errors of logits. float16 moves a tiny model's rows by about 0.003, and its most sensitive by up to 0.02.
OVERALL_ERROR = 0.01
ROW_ERROR = 0.03
ROUTING_MARGIN = 0.02  # of a router's spread, and several times what float16 moves its logits


def logits(model, tokens):
    with torch.no_grad():
        return model.to(DEVICE)(torch.tensor([tokens], device=DEVICE), use_cache=False).logits[0].float().cpu().numpy()


def assert_logits_close(actual, expected):
    assert np.linalg.norm(actual - expected) < OVERALL_ERROR * np.linalg.norm(expected)
    errors = row_errors(actual, expected)
    assert errors.max() < ROW_ERROR, f"row {errors.argmax()} of {len(errors)}"


def noise(seed, position, size):
    """The Gumbel noise for the token at that position."""
    return gumbel_noise(np.array([seed & 0xFFFFFFFF, seed >> 32]), position, np.arange(size))


def shortfalls(model, prompt, answer, temperature=0.0, seed=0, vocabulary=tiny.TOKENS):
    """How far each token of the answer lies below transformers' choice there, in units of the logits' spread."""
    scores = logits(model, prompt + answer)[len(prompt) - 1 : -1, :vocabulary]
    merits = scores + [temperature * noise(seed, len(prompt) + index, vocabulary) for index in range(len(answer))]
    return (merits.max(1) - merits[np.arange(len(answer)), answer]) / scores.std()
