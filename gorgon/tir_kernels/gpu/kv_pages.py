"""A GPU's codec for each class of K/V format: the layout of a cell, and the way into it.

A back end subclasses these with the way out, which is part of its attention.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tvm import tirx

from gorgon.errors import GorgonError
from gorgon.formats.kv import FloatKvFormat, Int8KvFormat, KvFormat
from gorgon.formats.state import PAGE
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, bits, equal, like
from gorgon.tir_kernels.dsl.maths import EXPONENT_BIAS, MANTISSA_BITS, absolute
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import saturated_halves
from gorgon.tir_kernels.ops.attention import CacheShape
from gorgon.tir_kernels.ops.base import UNITS
from gorgon.tir_kernels.portable.kv_codes import inverse_scale, to_code, unrounded_scale

if TYPE_CHECKING:
    from gorgon.tir_kernels.gpu.builder import GpuBuilder

_Codec = TypeVar("_Codec")

KEYS = 0
VALUES = 1
PAIR = 2  # a lane holds a head's elements in consecutive pairs
CODE_BIAS = 128

_HEAD_MULTIPLE = 16  # elements, which is what a matrix instruction multiplies at once
_LARGEST_WHOLE_HEAD = 256
_SLICES = 4
# The last place of a float32 of this size is 1, so setting its low bits adds an integer, without a slow conversion.
_MAGIC = 2.0**MANTISSA_BITS
_MAGIC_BITS = (EXPONENT_BIAS + MANTISSA_BITS) << MANTISSA_BITS


def head_slices(cache: CacheShape) -> int:
    """Returns how many warps share a query. Each sums a slice of the values, if all would not fit its registers."""
    return 1 if cache.head_size <= _LARGEST_WHOLE_HEAD else _SLICES


def padded_head_size(cache: CacheShape) -> int:
    """Returns the size of a head once it is padded with zeros."""
    return round_up(cache.head_size, _HEAD_MULTIPLE * head_slices(cache))


def lane_elements(k: "GpuBuilder", cache: CacheShape) -> list[Expr]:
    """Returns the indices of the elements of a head that this lane holds. Some may lie past the head's end."""
    return [k.let(PAIR * pair + half) for pair in _lane_pairs(k, cache) for half in range(PAIR)]


def _lane_pairs(k: "GpuBuilder", cache: CacheShape) -> list[Expr]:
    return [k.lane + first for first in range(0, padded_head_size(cache) // PAIR, WARP)]


class GpuKvCodec(ABC):
    """Declares the operand `pages` as int32 [page][layer][K/V head][keys, values][cell][word].

    A cell's words hold all that there is of one key or value, so a cell can be moved without being decoded.
    """

    def __init__(self, k: "GpuBuilder", cache: CacheShape, cell_words: int) -> None:
        self._k = k
        self._pairs = padded_head_size(cache) // PAIR
        self.cache = cache
        self.cell_words = cell_words

    @functools.cached_property
    def pages(self) -> Array:
        """A kernel that keeps its cells elsewhere has no such operand."""
        cache = self.cache
        return self._k.operand("pages", "int32", (UNITS, cache.layers, cache.kv_heads, 2, PAGE, self.cell_words))

    @abstractmethod
    def store(self, cell: Array, values: Sequence[Expr]) -> None:
        """Encodes one float32 head, whose `lane_elements` a warp holds. The values past the head's end are zeros."""

    @abstractmethod
    def load(self, cell: Array) -> list[Expr]:
        """Returns this lane's elements of one head, not yet `scaled`. Those past the head's end are finite."""

    def scaled(self, cell: Array, number: Expr) -> Expr:
        """Multiplies a cell's score or weight by its scale, if the format has one."""
        return number

    def _lane_pairs(self) -> list[Expr]:
        return _lane_pairs(self._k, self.cache)

    def _readable_pairs(self) -> list[Expr]:
        return [tirx.min(pair, self._pairs - 1) if self._pairs % WARP else pair for pair in self._lane_pairs()]


class GpuFloatKvCodec(GpuKvCodec):
    """Stores float16 only. A word holds a pair of elements."""

    def __init__(self, k: "GpuBuilder", cache: CacheShape, format: FloatKvFormat) -> None:
        if format.dtype != "float16":
            raise _no_codec(format)
        super().__init__(k, cache, padded_head_size(cache) // PAIR)

    def store(self, cell: Array, values: Sequence[Expr]) -> None:
        for word, low, high in zip(self._lane_pairs(), values[::2], values[1::2], strict=True):
            with self._k.when(word < self.cell_words):
                cell[word] = saturated_halves(self._k, low, high)

    def load(self, cell: Array) -> list[Expr]:
        words = [self._k.let(cell[word]) for word in self._readable_pairs()]
        return [self._k.unpack_half(word >> shift) for word in words for shift in (0, 16)]


class GpuInt8KvCodec(GpuKvCodec):
    """A word holds two lanes' pairs, each byte a code plus `CODE_BIAS`. The cell's last word starts with its scale."""

    def __init__(self, k: "GpuBuilder", cache: CacheShape, format: Int8KvFormat) -> None:
        self.code_words = padded_head_size(cache) // (2 * PAIR)
        super().__init__(k, cache, self.code_words + 1)

    def store(self, cell: Array, values: Sequence[Expr]) -> None:
        k = self._k
        peak = k.warp_reduce(functools.reduce(tirx.max, map(absolute, values)), tirx.max)
        scale_word = k.pack_halves(unrounded_scale(peak), like(0.0, peak))
        factor = k.let(inverse_scale(k.unpack_half(scale_word)))
        codes = [to_code(value, factor) + CODE_BIAS for value in values]
        for pair, low, high in zip(self._lane_pairs(), codes[::2], codes[1::2], strict=True):
            own = k.let(low | (high << 8))
            neighbours = k.shuffle_xor(own, 1)
            with k.when(pair < self._pairs, equal(k.lane & 1, 0)):
                cell[pair >> 1] = own | (neighbours << 16)
        with k.when(k.lane < 1):
            cell[self.code_words] = scale_word

    def load(self, cell: Array) -> list[Expr]:
        k = self._k
        pairs = [k.let(cell[pair >> 1] >> (k.lane & 1) * 16) for pair in self._readable_pairs()]
        biased = [bits(((pair >> shift) & 0xFF) | _MAGIC_BITS, "float32") for pair in pairs for shift in (0, 8)]
        return [k.let(each - (_MAGIC + CODE_BIAS)) for each in biased]

    def scaled(self, cell: Array, number: Expr) -> Expr:
        return self._k.let(number * self._k.unpack_half(cell[self.code_words]))


CODECS: dict[type[KvFormat], Callable[["GpuBuilder", CacheShape, Any], GpuKvCodec]] = {
    FloatKvFormat: GpuFloatKvCodec,
    Int8KvFormat: GpuInt8KvCodec,
}


def find_codec(table: Mapping[type[KvFormat], _Codec], format: KvFormat) -> _Codec:
    if type(format) not in table:
        raise _no_codec(format)
    return table[type(format)]


def _no_codec(format: KvFormat) -> GorgonError:
    return GorgonError(f"this GPU has no codec for a {format.name} K/V cache; choose another format, or use the CPU")
