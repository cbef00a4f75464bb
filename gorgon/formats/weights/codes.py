"""Weights that are quantised already, on their way from a checkpoint into blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Codes:
    """Rows of a matrix, or of a stack of them, as one of the integer formats numbers them.

    weight = scale * level + offset, where the level is code - 2**(bits - 1), or an entry of the format's table.
    A scale and an offset cover the format's `scale_group` inputs.
    """

    format: str
    codes: np.ndarray  # uint8 [..., outputs, inputs]
    scales: np.ndarray  # float32 [..., outputs, groups]
    offsets: np.ndarray | None = None  # as the scales, if the format has them

    def __getitem__(self, rows: int | slice | np.ndarray) -> Self:
        """Indexes the first axis."""
        return self.combine([self], lambda arrays: arrays[0][rows])

    def scaled(self, factor: float) -> Self:
        offsets = None if self.offsets is None else self.offsets * np.float32(factor)
        return type(self)(self.format, self.codes, self.scales * np.float32(factor), offsets)

    @classmethod
    def combine(cls, parts: Sequence[Self], join: Callable[[list[np.ndarray]], np.ndarray]) -> Self:
        """Rearranges the rows of parts of one format. `join` gets their codes, then their scales and their offsets."""
        offsets = [part.offsets for part in parts if part.offsets is not None]
        codes = join([part.codes for part in parts])
        scales = join([part.scales for part in parts])
        return cls(parts[0].format, codes, scales, join(offsets) if offsets else None)
