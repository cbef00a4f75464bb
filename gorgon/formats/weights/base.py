"""What every weight format has in common: the layout of a packed matrix, and the way into it and out of it.

A matrix [outputs, inputs] is cut into panels of 32 outputs and groups of consecutive inputs. The weights of one panel
and one group make a block. Blocks are stored as [panel][group][block], so that a thread reads one forward stream.
Every back end reads the same bytes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

PANEL = 32  # outputs
FLOAT16_MAX = 65504.0

# Which form of a matmul's input a format's decoders expect. Each back end has its own layout for each.
# 8-bit weights have a form of their own, since their products leave no spare bits in some CPUs' sums.
InputPacking: TypeAlias = Literal["float", "quantized", "quantized_8bit"]


@dataclass(frozen=True)
class WeightFormat(ABC):
    """One way to store a matrix. A back end has one decoder for each subclass."""

    name: str

    @property
    @abstractmethod
    def group_size(self) -> int:
        """The number of inputs in a block."""

    @property
    @abstractmethod
    def dtype(self) -> str:
        """The type of a block's elements."""

    @property
    @abstractmethod
    def block_size(self) -> int:
        """The number of elements in a block."""

    @property
    @abstractmethod
    def input_packing(self) -> InputPacking:
        """The form in which a matmul with these weights takes its input."""

    @abstractmethod
    def encode_blocks(self, blocks: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        """Packs float32 [panel, group, input, output] as [panel, group, block]. `importance` is [group, input, 1]."""

    @abstractmethod
    def decode_blocks(self, packed: np.ndarray) -> np.ndarray:
        """Undoes `encode_blocks`, as far as that can be done."""

    @property
    def bytes_per_weight(self) -> float:
        return self.block_size * np.dtype(self.dtype).itemsize / (PANEL * self.group_size)

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        """Returns the number of panels, the number of groups and the size of a block."""
        return -(-outputs // PANEL), -(-inputs // self.group_size), self.block_size

    def encode(self, matrix: np.ndarray, importance: np.ndarray | None = None) -> np.ndarray:
        """Packs float32 [outputs, inputs], padded with zeros. `importance` says what an error costs at each input."""
        panels, groups, _ = self.packed_shape(*matrix.shape)
        padded = pad(matrix, PANEL, self.group_size)
        # With the outputs last, a reduction over a group runs along contiguous memory.
        blocks = padded.reshape(panels, PANEL, groups, self.group_size).transpose(0, 2, 3, 1)
        if importance is not None:
            importance = pad(importance, self.group_size).reshape(groups, self.group_size, 1)
        return self.encode_blocks(blocks, importance)

    def decode(self, packed: np.ndarray) -> np.ndarray:
        """Returns the float32 [outputs, inputs] that the kernels see, padding included."""
        blocks = self.decode_blocks(packed)
        return blocks.transpose(0, 3, 1, 2).reshape(len(packed) * PANEL, -1)


def pad(values: np.ndarray, *multiples: int, fill: int = 0) -> np.ndarray:
    """Pads the leading axes to those multiples."""
    widths = [(0, -size % multiple) for size, multiple in zip(values.shape, multiples, strict=False)]
    widths += [(0, 0)] * (values.ndim - len(widths))
    return np.pad(values, widths, constant_values=fill) if any(after for _, after in widths) else values


def interleave(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    """Joins the two matrices of a gated MLP so that each panel holds 16 gate outputs, then their 16 up outputs."""
    halves = [pad(part, PANEL // 2).reshape(-1, PANEL // 2, *part.shape[1:]) for part in (gate, up)]
    return np.concatenate(halves, axis=1).reshape(-1, *gate.shape[1:])


def saturate(values: np.ndarray, dtype: str) -> np.ndarray:
    """Rounds to a float type, and clamps what would overflow it."""
    if values.dtype == dtype:
        return values
    largest = float(np.finfo(dtype).max)
    return np.clip(values, -largest, largest).astype(dtype)
