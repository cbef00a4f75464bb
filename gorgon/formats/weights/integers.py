"""What the quantised formats share: weight = scale * level + offset, where a code of a few bits names the level.

A block is the `planes` of its codes, and then one or two rows of parameters. Such a row is a float16 for each output.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gorgon.formats.weights.base import PANEL, InputPacking, WeightFormat, pad, saturate
from gorgon.formats.weights.codes import Codes
from gorgon.formats.weights.planes import INPUT_WORDS, QUANTIZED_GROUP, from_planes, to_planes

PARAMETER_ROW = PANEL // 2  # words
TINY = 1e-20  # a divisor below this counts as zero


@dataclass(frozen=True)
class IntegerFormat(WeightFormat):
    bits: int  # of a code

    scale_group: ClassVar[int] = QUANTIZED_GROUP  # inputs that share a scale
    has_offsets: ClassVar[bool] = False

    @property
    def group_size(self) -> int:
        return QUANTIZED_GROUP

    @property
    def dtype(self) -> str:
        return "int32"

    @property
    def scale_rows(self) -> int:
        return QUANTIZED_GROUP // self.scale_group

    @property
    def block_size(self) -> int:
        return self.scales_start + (self.scale_rows + self.has_offsets) * PARAMETER_ROW

    @property
    def level_bits(self) -> int:
        """The width of a signed integer that holds any level."""
        return self.bits

    @property
    def input_packing(self) -> InputPacking:
        return "quantized_8bit" if self.level_bits == 8 else "quantized"

    @property
    def decoded_bits(self) -> int:
        """The width of the integers that the stored scales multiply."""
        return self.bits

    @property
    def spacing(self) -> int:
        """How many times its level a decoded integer is."""
        return 2 ** (self.decoded_bits - self.bits)

    @property
    def scales_start(self) -> int:
        """The word of a block at which its parameters start."""
        return PANEL * self.bits

    def levels(self, codes: np.ndarray) -> np.ndarray:
        return codes.astype(np.float32) - 2 ** (self.bits - 1)

    @abstractmethod
    def quantize(self, blocks: np.ndarray, importance: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Rounds [panel, group, input, output]. Returns the codes in that shape, and the parameters as stored."""

    def encode_blocks(self, blocks: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        codes, parameters = self.quantize(np.ascontiguousarray(blocks), importance)
        fields = codes.astype(np.uint32).reshape(*blocks.shape[:2], INPUT_WORDS, 4, PANEL)
        words = fields[..., 0, :] | fields[..., 1, :] << 8 | fields[..., 2, :] << 16 | fields[..., 3, :] << 24
        return self._assemble(words, parameters)

    def repack(self, given: Codes) -> np.ndarray:
        """Packs a matrix of this format's codes, which stay as they are. The parameters are rounded to float16."""
        codes = np.ascontiguousarray(pad(given.codes, PANEL, QUANTIZED_GROUP))
        panels, groups, _ = self.packed_shape(*codes.shape)

        def by_block(rows: np.ndarray) -> np.ndarray:
            return rows.reshape(panels, PANEL, groups, -1).transpose(0, 2, 3, 1)

        parameters = [by_block(pad(given.scales / self.spacing, PANEL, self.scale_rows))]
        if given.offsets is not None:
            parameters.append(by_block(pad(given.offsets, PANEL)))
        words = by_block(codes.view(np.uint32))
        return self._assemble(words, saturate(np.concatenate(parameters, axis=2), "float16"))

    def dequantize(self, given: Codes) -> np.ndarray:
        """Returns the float32 weights that codes of this format stand for."""
        inputs = given.codes.shape[-1]

        def for_each_input(parameters: np.ndarray) -> np.ndarray:
            return parameters.repeat(self.scale_group, axis=-1)[..., :inputs]

        weights = self.levels(given.codes) * for_each_input(given.scales)
        return weights if given.offsets is None else weights + for_each_input(given.offsets)

    def decode_blocks(self, packed: np.ndarray) -> np.ndarray:
        blocks = packed.shape[:2]
        planes = packed[..., : self.scales_start].view(np.uint32).reshape(*blocks, self.bits, PANEL)
        words = np.ascontiguousarray(from_planes(planes, self.bits))
        codes = words.view(np.uint8).reshape(*blocks, INPUT_WORDS, PANEL, 4).swapaxes(3, 4)
        parameters = np.ascontiguousarray(packed[..., self.scales_start :]).view(np.float16)
        parameters = parameters.reshape(*blocks, -1, 1, PANEL).astype(np.float32)
        integers = self.levels(codes).reshape(*blocks, self.scale_rows, self.scale_group, PANEL) * self.spacing
        weights = integers * parameters[:, :, : self.scale_rows]
        if self.has_offsets:
            weights += parameters[:, :, self.scale_rows :]
        return weights.reshape(*blocks, QUANTIZED_GROUP, PANEL)

    def _assemble(self, words: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Joins uint32 [panel, group, input word, output] and float16 [panel, group, row, output] into blocks."""
        blocks = words.shape[:2]
        packed = np.empty((*blocks, self.block_size), np.uint32)
        packed[..., : self.scales_start] = to_planes(words, self.bits).reshape(*blocks, -1)
        packed[..., self.scales_start :] = np.ascontiguousarray(parameters).reshape(*blocks, -1).view(np.uint32)
        return packed.view(np.int32)


def in_steps(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Returns values / steps, or zero where a step is zero."""
    return values * np.divide(1, steps, out=np.zeros_like(steps), where=np.abs(steps) > TINY)


def nearest_levels(values: np.ndarray, steps: np.ndarray, lowest: int, highest: int) -> np.ndarray:
    levels = in_steps(values, steps)
    return np.clip(np.rint(levels, out=levels), lowest, highest, out=levels)


def extremes(blocks: np.ndarray) -> np.ndarray:
    """Returns the value of the largest magnitude along the third axis."""
    highest = blocks.max(axis=2, keepdims=True)
    lowest = blocks.min(axis=2, keepdims=True)
    return np.where(highest > -lowest, highest, lowest)
