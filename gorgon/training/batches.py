"""Padded batches of examples with the teacher's features, cached while memory lasts."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gorgon.training.corpus import Example
from gorgon.training.teacher import Teacher

FLOAT8_MAX = 448.0
# A prompt token costs a step far less than an answer token: it gets no query, no MLP and no logits.
PROMPT_TOKENS_PER_ROW = 4


@dataclass
class Batch:
    """A sequence's window starts at its last prompt token, and has room for `rows` rows and their labels."""

    tokens: Tensor  # [B, T]
    positions: Tensor  # [B, rows]: where each row is in `tokens`
    window: Tensor  # [B, W] token ids
    valid: Tensor  # [B, W]: false in the padding
    hidden: Tensor  # [B, W, H], after the final norm
    packed_taps: Tensor  # [B, T, taps, H] in float8, as they are most of the cache
    tap_sizes: Tensor  # [B, T, taps, 1]

    @property
    def rows(self) -> int:
        return self.positions.shape[1]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values())

    def taps(self) -> Tensor:
        return self.packed_taps.to(self.tap_sizes.dtype) * self.tap_sizes


def group(examples: Sequence[Example], rows: int) -> list[list[Example]]:
    """Groups of about `rows` answer tokens, of similar lengths so that little is padding."""
    shuffled = random.Random(0).sample(examples, len(examples))
    shuffled.sort(key=lambda e: (int(2 * np.log2(e.prompt_length + 64)), len(e.answer) // 16))
    groups: list[list[Example]] = [[]]
    longest = 0.0
    for example in shuffled:
        cost = max(len(example.answer), len(example.tokens) / PROMPT_TOKENS_PER_ROW)
        if groups[-1] and max(longest, cost) * (len(groups[-1]) + 1) > rows:
            groups.append([])
            longest = 0
        groups[-1].append(example)
        longest = max(longest, cost)
    return groups


class Batcher:
    def __init__(
        self, teacher: Teacher, layers: Sequence[int], depth: int, device: str, dtype: torch.dtype, memory: int
    ) -> None:
        self.teacher, self.layers, self.depth, self.device, self.dtype = teacher, layers, depth, device, dtype
        self.memory = memory
        self._cache: dict[tuple[Example, ...], Batch] = {}

    def __call__(self, examples: Sequence[Example]) -> Batch:
        key = tuple(examples)
        batch = self._cache.get(key) or self._build(examples)
        if key not in self._cache and batch.nbytes <= self.memory:
            self._cache[key] = batch
            self.memory -= batch.nbytes
        return batch

    @torch.no_grad()
    def _build(self, examples: Sequence[Example]) -> Batch:
        lengths = np.array([len(e.tokens) for e in examples])
        rows = _round_up(max(len(e.answer) for e in examples) - 1)
        padded = np.zeros((len(examples), _round_up(lengths.max())), np.int64)
        for row, example in zip(padded, examples, strict=True):
            row[: len(example.tokens)] = example.tokens
        spans = np.array([e.prompt_length - 1 for e in examples])[:, None] + np.arange(rows + self.depth + 1)
        tokens, valid, inside = (
            torch.from_numpy(array).to(self.device)
            for array in (padded, spans < lengths[:, None], np.minimum(spans, lengths[:, None] - 1))
        )
        features = self.teacher.features(tokens, lengths.tolist(), self.layers).to(self.device, self.dtype)
        taps = features[:, :, 1:]
        sizes = taps.abs().amax(-1, keepdim=True).clamp(min=1e-6) / FLOAT8_MAX
        return Batch(
            tokens=tokens,
            positions=inside[:, :rows],
            window=tokens.gather(1, inside),
            valid=valid,
            hidden=features[torch.arange(len(examples), device=self.device)[:, None], inside, 0],
            packed_taps=(taps / sizes).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(torch.float8_e4m3fn),
            tap_sizes=sizes,
        )


def _round_up(size: int) -> int:
    return -(-int(size) // 8) * 8
