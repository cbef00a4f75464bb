"""Symmetric quantisation: weight = scale * (code - 2**(bits - 1))."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gorgon.formats.weights.base import PANEL, saturate
from gorgon.formats.weights.integers import TINY, IntegerFormat, extremes, nearest_levels
from gorgon.formats.weights.planes import QUANTIZED_GROUP

# How far past the lowest integer a group's largest value may map. Clipping it buys finer steps for the other 31.
_OVERSHOOTS = (0.0, -1.0, -0.5, 0.5, 1.0)
_CALIBRATED_OVERSHOOTS = (*_OVERSHOOTS, -1.75, -1.4, -0.75, -0.25, 0.25, 0.75, 1.4, 2.0, 3.0)


@dataclass(frozen=True)
class SymmetricFormat(IntegerFormat):
    """One scale for each output and 32 inputs, as in GGUF's Q4_0, Q5_0 and Q8_0."""

    @property
    def decoded_bits(self) -> int:
        """Codes of 5 and 6 bits decode to q8's bytes, whose low bits are zero. The scales are smaller to match."""
        return 4 if self.bits == 4 else 8

    def quantize(self, blocks: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        groups = blocks.reshape(len(blocks), -1, self.scale_group, PANEL)
        bias = 2 ** (self.bits - 1)
        highest = bias - 1
        if self.bits == 8:
            lowest = -highest  # as in Q8_0
            steps = np.abs(groups).max(axis=2, keepdims=True) / highest
        else:
            lowest = -bias
            by_group = None if importance is None else importance.reshape(-1, self.scale_group, 1)
            steps = _search_steps(groups, self.bits, by_group)
        scales = saturate(steps / self.spacing, "float16")
        levels = nearest_levels(groups, scales.astype(np.float32) * self.spacing, lowest, highest)
        return (levels + bias).reshape(blocks.shape), scales.reshape(*blocks.shape[:2], self.scale_rows, PANEL)


@dataclass(frozen=True)
class HalvesFormat(SymmetricFormat):
    """One scale for each 16 inputs, as in GGUF's Q6_K. The row of the first half's scales comes first."""

    scale_group: ClassVar[int] = QUANTIZED_GROUP // 2

    @property
    def decoded_bits(self) -> int:
        """Q6_K's scales are small, and a quarter of one would often be a subnormal float16."""
        return self.bits


def _search_steps(blocks: np.ndarray, bits: int, importance: np.ndarray | None) -> np.ndarray:
    """Tries a few roundings of each group, fits a step to each by least squares, and keeps the closest."""
    bias = 2 ** (bits - 1)
    extreme = extremes(blocks)
    best = np.zeros_like(extreme)
    explained = np.zeros_like(extreme)  # of the group's squared norm, by the best step
    for overshoot in _OVERSHOOTS if importance is None else _CALIBRATED_OVERSHOOTS:
        integers = nearest_levels(blocks, extreme / -(bias + overshoot), -bias, bias - 1)
        weighted = integers if importance is None else integers * importance
        overlap = np.einsum("pgio,pgio->pgo", weighted, blocks)[:, :, None]
        norm = np.einsum("pgio,pgio->pgo", weighted, integers)[:, :, None]
        step = overlap / np.maximum(norm, TINY)
        best = np.where(step * overlap > explained, step, best)
        explained = np.maximum(explained, step * overlap)
    return best
