"""What the GPU's tokens are held against."""

import numpy as np
import torch

from tests.support import tiny

NEAR_TIE = 0.02  # of the logits' spread


def logits(model, tokens):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.no_grad():
        return model.to(device)(torch.tensor([tokens], device=device), use_cache=False).logits[0].float().cpu().numpy()


def _mix(word):
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        word = (word ^ word >> shift) * factor & 0xFFFFFFFF
    return word ^ word >> 16


def noise(seed, position, size):
    """The Gumbel noise for the token at that position."""
    low, high = _mix((seed & 0xFFFFFFFF) + 1), _mix((seed >> 32) + 2)
    inner = _mix(_mix(low ^ position) + high & 0xFFFFFFFF)
    words = _mix(_mix(np.arange(size, dtype=np.uint64) ^ inner) + _mix(inner + low & 0xFFFFFFFF) & 0xFFFFFFFF)
    return -np.log(-np.log1p(-((words >> 1) + 0.5) / 2**31))


def shortfalls(model, prompt, answer, temperature=0.0, seed=0):
    """How far each token of the answer lies below transformers' choice there, in units of the logits' spread."""
    scores = logits(model, prompt + answer)[len(prompt) - 1 : -1, : tiny.TOKENS]
    merits = scores + [temperature * noise(seed, len(prompt) + index, tiny.TOKENS) for index in range(len(answer))]
    return (merits.max(1) - merits[np.arange(len(answer)), answer]) / scores.std()


def assert_equal_but_for_near_ties(model, prompt, plain, other, temperature=0.0, seed=0):
    """Where the two part, both must have taken nearly the best token; and so must `other` all along."""
    gaps = [shortfalls(model, prompt, answer, temperature, seed) for answer in (plain, other)]
    parting = next((index for index, pair in enumerate(zip(plain, other, strict=True)) if pair[0] != pair[1]), None)
    if parting is not None:
        print(f"near-tie at token {parting}: {gaps[0][parting]:.4f} and {gaps[1][parting]:.4f} below the best")
    assert max(map(max, gaps)) < NEAR_TIE
