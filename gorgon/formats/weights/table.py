"""Non-linear quantisation: weight = scale * table[code], with 16 int8 levels and a scale for each 32 inputs."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights.base import saturate
from gorgon.formats.weights.integers import IntegerFormat, extremes, in_steps

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of IQ4_NL and IQ4_XS
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the value of each E2M1 float


@dataclass(frozen=True)
class TableFormat(IntegerFormat):
    table: tuple[int, ...]

    @property
    def level_bits(self) -> int:
        return max(map(abs, self.table)).bit_length() + 1

    @property
    def decoded_bits(self) -> int:
        return 8

    @property
    def spacing(self) -> int:
        return 1

    def levels(self, codes: np.ndarray) -> np.ndarray:
        return np.array(self.table, np.float32)[codes]

    def quantize(self, blocks: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        scales = saturate(extremes(blocks) / min(self.table), "float16")
        ascending, codes = np.unique(self.table, return_index=True)
        midpoints = (ascending[:-1] + ascending[1:]) / 2
        return codes[np.searchsorted(midpoints, in_steps(blocks, scales.astype(np.float32)))], scales
