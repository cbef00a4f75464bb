"""Symmetric integer quantisation: weight = scale * integer, with a float16 scale for each output and 32 inputs.

A block is some planes of integers, and then its 32 scales. A plane is one int32 word for each output. An "input word"
is the four bytes that hold the integers of four consecutive inputs, so a group has eight of them.

  q8      Eight planes, one for each input word. A byte holds the integer plus 128.
  q4      Four planes. Plane i holds input word 2i in its low nibbles and 2i + 1 in its high ones, each plus 8.
  q5, q6  These decode to q8's bytes, whose low three or two bits are zero and are not stored. The high nibbles lie as
          in q4. One or two more planes hold the bits below them, starting with input word 0 in each byte's lowest bits.
"""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights.base import PANEL, InputPacking, WeightFormat, saturate

QUANTIZED_GROUP = 32  # inputs that share a scale
INPUT_WORDS = QUANTIZED_GROUP // 4
NIBBLE_PLANES = INPUT_WORDS // 2

# How far past the lowest integer a group's largest value may map. Clipping it buys finer steps for the other 31.
_OVERSHOOTS = (0.0, -1.0, -0.5, 0.5, 1.0)
_CALIBRATED_OVERSHOOTS = (*_OVERSHOOTS, -1.75, -1.4, -0.75, -0.25, 0.25, 0.75, 1.4, 2.0, 3.0)
_TINY = 1e-20  # a divisor below this counts as zero


@dataclass(frozen=True)
class SymmetricFormat(WeightFormat):
    bits: int

    @property
    def group_size(self) -> int:
        return QUANTIZED_GROUP

    @property
    def dtype(self) -> str:
        return "int32"

    @property
    def block_size(self) -> int:
        return self.scales_start + PANEL // 2

    @property
    def input_packing(self) -> InputPacking:
        return "quantized_8bit" if self.bits == 8 else "quantized"

    @property
    def decoded_bits(self) -> int:
        """The width of the integers that the scales multiply."""
        return 4 if self.bits == 4 else 8

    @property
    def scales_start(self) -> int:
        """The word of a block at which its scales start."""
        return PANEL * self.bits

    def encode_blocks(self, blocks: np.ndarray, importance: np.ndarray | None) -> np.ndarray:
        panels, groups = blocks.shape[:2]
        blocks = np.ascontiguousarray(blocks)
        bias = 2 ** (self.bits - 1)
        highest = bias - 1
        if self.bits == 8:
            lowest = -highest  # as in Q8_0
            steps = np.abs(blocks).max(axis=2, keepdims=True) / highest
        else:
            lowest = -bias
            steps = _search_steps(blocks, self.bits, importance)
        spacing = 2 ** (self.decoded_bits - self.bits)  # between the decoded integers
        scales = saturate(steps / spacing, "float16")
        integers = _round(blocks, scales.astype(np.float32) * spacing, lowest, highest)
        biased = (integers + bias).astype(np.uint8).reshape(panels, groups, INPUT_WORDS, 4, PANEL)
        planes = self._to_planes(biased).astype(np.uint32)
        words = planes[..., 0, :] | planes[..., 1, :] << 8 | planes[..., 2, :] << 16 | planes[..., 3, :] << 24
        packed = np.empty((panels, groups, self.block_size), np.uint32)
        packed[..., : self.scales_start] = words.reshape(panels, groups, -1)
        packed[..., self.scales_start :] = scales[:, :, 0].view(np.uint32)
        return packed.view(np.int32)

    def decode_blocks(self, packed: np.ndarray) -> np.ndarray:
        panels, groups = packed.shape[:2]
        scales = np.ascontiguousarray(packed[..., self.scales_start :]).view(np.float16)
        planes = np.ascontiguousarray(packed[..., : self.scales_start]).view(np.uint8)
        planes = planes.reshape(panels, groups, self.bits, PANEL, 4).swapaxes(3, 4)
        biased = self._from_planes(planes).reshape(panels, groups, QUANTIZED_GROUP, PANEL)
        integers = (biased.astype(np.float32) - 2 ** (self.bits - 1)) * 2 ** (self.decoded_bits - self.bits)
        return integers * scales[:, :, None]

    def _to_planes(self, biased: np.ndarray) -> np.ndarray:
        """Squeezes [panel, group, input word, byte, output] into `bits` planes along the third axis."""
        if self.bits == 8:
            return biased
        low_bits = self.bits - 4
        planes = [_squeeze(biased >> low_bits, 4)]
        if low_bits:
            planes.append(_squeeze(biased & (2**low_bits - 1), low_bits))
        return np.concatenate(planes, axis=2)

    def _from_planes(self, planes: np.ndarray) -> np.ndarray:
        if self.bits == 8:
            return planes
        low_bits = self.bits - 4
        biased = _unsqueeze(planes[:, :, :NIBBLE_PLANES], 4) << low_bits
        if low_bits:
            biased |= _unsqueeze(planes[:, :, NIBBLE_PLANES:], low_bits)
        return biased


def _squeeze(fields: np.ndarray, width: int) -> np.ndarray:
    """Puts the fields of consecutive input words, each `width` bits wide, side by side in one byte."""
    count = 8 // width
    return np.bitwise_or.reduce([fields[:, :, place::count] << (place * width) for place in range(count)])


def _unsqueeze(planes: np.ndarray, width: int) -> np.ndarray:
    fields = [(planes >> start) & (2**width - 1) for start in range(0, 8, width)]
    return np.stack(fields, axis=3).reshape(*planes.shape[:2], INPUT_WORDS, 4, PANEL)


def _round(blocks: np.ndarray, scales: np.ndarray, lowest: int, highest: int) -> np.ndarray:
    usable = np.abs(scales) > _TINY
    steps = blocks * np.divide(1, scales, out=np.zeros_like(scales), where=usable)
    return np.clip(np.rint(steps, out=steps), lowest, highest, out=steps)


def _search_steps(blocks: np.ndarray, bits: int, importance: np.ndarray | None) -> np.ndarray:
    """Tries a few roundings of each group, fits a step to each by least squares, and keeps the closest."""
    bias = 2 ** (bits - 1)
    highest = blocks.max(axis=2, keepdims=True)
    lowest = blocks.min(axis=2, keepdims=True)
    extreme = np.where(highest > -lowest, highest, lowest)
    best = np.zeros_like(extreme)
    explained = np.zeros_like(extreme)  # of the group's squared norm, by the best step
    for overshoot in _OVERSHOOTS if importance is None else _CALIBRATED_OVERSHOOTS:
        integers = _round(blocks, extreme / -(bias + overshoot), -bias, bias - 1)
        weighted = integers if importance is None else integers * importance
        overlap = np.einsum("pgio,pgio->pgo", weighted, blocks)[:, :, None]
        norm = np.einsum("pgio,pgio->pgo", weighted, integers)[:, :, None]
        step = overlap / np.maximum(norm, _TINY)
        best = np.where(step * overlap > explained, step, best)
        explained = np.maximum(explained, step * overlap)
    return best
