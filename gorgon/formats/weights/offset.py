"""Asymmetric quantisation: weight = scale * (code - 2**(bits - 1)) + offset, with both for each 32 inputs.

It holds GGUF's Q4_1, Q5_1, Q4_K and Q5_K, and checkpoints with zero points. The row of offsets follows that of scales.
An offset is the middle of its group's range and not its lowest value, so float16 rounds it by much less.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gorgon.formats.weights.base import saturate
from gorgon.formats.weights.integers import IntegerFormat, nearest_levels


@dataclass(frozen=True)
class OffsetFormat(IntegerFormat):
    has_offsets: ClassVar[bool] = True

    def quantize(self, blocks: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        bias = 2 ** (self.bits - 1)
        lowest = blocks.min(axis=2, keepdims=True)
        steps = (blocks.max(axis=2, keepdims=True) - lowest) / (2 * bias - 1)
        scales = saturate(steps / self.spacing, "float16")
        offsets = saturate(lowest + bias * steps, "float16")
        levels = nearest_levels(blocks - offsets, scales.astype(np.float32) * self.spacing, -bias, bias - 1)
        return levels + bias, np.concatenate([scales, offsets], axis=2)
