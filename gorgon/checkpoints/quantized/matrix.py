"""A quantised matrix in terms that all methods share, and its way into floats or into one of Gorgon's formats."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gorgon.checkpoints.quantized.tensors import Malformed, Part, unpack
from gorgon.formats.weights import INTEGER_FORMATS, Codes
from gorgon.formats.weights.table import FP4_LEVELS
from gorgon.support.arithmetic import ceil_div

Rows: TypeAlias = Callable[[int, int, int], np.ndarray]  # gets an expert, a first output and the output to stop at

_FP4_LEVELS = np.array(FP4_LEVELS, np.int8)


@dataclass(frozen=True)
class QuantizedMatrix:
    """weight = scale * level, where a level is code - zero point, twice an FP4 number, or an FP8 number."""

    shape: tuple[int, ...]  # [outputs, inputs], after the number of experts in a stack
    kind: str  # "int", "fp4" or "fp8"
    bits: int
    codes: Rows  # uint8 [outputs, inputs]; for FP8, the levels as float32
    scales: Rows  # float32 [outputs, groups]
    group_size: int
    zeros: Rows | None = None  # uint8 [outputs, groups]; without them, the middle code stands for zero
    order: Part | None = None  # each input's group, which activation ordering shuffles
    divisors: Part | None = None  # of each input, where AWQ has scaled an activation

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    @property
    def experts(self) -> range:
        return range(self.shape[0] if len(self.shape) == 3 else 1)

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)

    def input_groups(self) -> np.ndarray:
        """Returns the group of each input."""
        if self.order is not None:
            groups = self.order.raw(0, 0, 1)[0]
            if (groups != -1).any():  # compressed-tensors fills an unused order with -1
                return groups
        return np.arange(self.inputs) // self.group_size

    def floats(self, expert: int, start: int, stop: int) -> np.ndarray:
        groups = self.input_groups()
        weights = self._levels(expert, start, stop, groups) * self.scales(expert, start, stop).take(groups, axis=1)
        return weights if self.divisors is None else weights / self.divisors.floats(0, 0, 1)

    def recode(self, format_name: str, expert: int, start: int, stop: int) -> Codes:
        """Returns rows in a format that holds them exactly."""
        format = INTEGER_FORMATS[format_name]
        middle = 2 ** (format.bits - 1)
        groups = self.input_groups()
        leading = groups[:: format.scale_group]
        scales = self.scales(expert, start, stop).take(leading, axis=1)
        if format.has_offsets and self.zeros is not None:
            steps = middle - self.zeros(expert, start, stop).take(leading, axis=1).astype(np.float32)
            return Codes(format_name, self.codes(expert, start, stop), scales, scales * steps)
        if format_name == "mxfp4":
            return Codes(format_name, self.codes(expert, start, stop), scales)
        codes = (self._levels(expert, start, stop, groups) + middle).astype(np.uint8)
        return Codes(format_name, codes, scales, np.zeros_like(scales) if format.has_offsets else None)

    def _levels(self, expert: int, start: int, stop: int, groups: np.ndarray) -> np.ndarray:
        codes = self.codes(expert, start, stop)
        if self.kind == "int":
            zeros = self.middle if self.zeros is None else self.zeros(expert, start, stop).take(groups, axis=1)
            return codes.astype(np.int16) - zeros
        return _FP4_LEVELS[codes] if self.kind == "fp4" else codes


def group_size_of(scales_name: str, size: int, count: int, allowed: tuple[int, ...]) -> int:
    """Returns how many of `size` inputs, or outputs, share each of `count` scales."""
    fitting = [each for each in (*allowed, size, 1) if ceil_div(size, each) == count]
    if not fitting:
        raise Malformed(
            f"{scales_name!r} has {count} scales for {size} weights, which the config's group size rules out"
        )
    # Of a config's several sizes, one with a short last group is the less likely.
    return min(fitting, key=lambda each: size % each != 0)


def packed_rows(part: Part, bits: int, count: int) -> Rows:
    """Reads a part whose every row packs `count` fields."""
    return lambda *rows: unpack(part.raw(*rows), bits, count)
