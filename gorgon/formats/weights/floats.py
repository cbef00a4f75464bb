"""Matrices of plain floats. A block is [8 inputs][32 outputs]."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights.base import PANEL, InputPacking, WeightFormat, saturate

FLOAT_GROUP = 8  # inputs


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    bits: int

    @property
    def group_size(self) -> int:
        return FLOAT_GROUP

    @property
    def dtype(self) -> str:
        return f"float{self.bits}"

    @property
    def block_size(self) -> int:
        return FLOAT_GROUP * PANEL

    @property
    def input_packing(self) -> InputPacking:
        return "float"

    def encode_blocks(self, blocks: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        return saturate(blocks, self.dtype).reshape(*blocks.shape[:2], self.block_size)

    def decode_blocks(self, packed: np.ndarray) -> np.ndarray:
        return packed.astype(np.float32).reshape(*packed.shape[:2], FLOAT_GROUP, PANEL)
