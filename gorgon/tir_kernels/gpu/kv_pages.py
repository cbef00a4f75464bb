"""A GPU's codec for each class of K/V format: the layout of a cell, and the way into it.

A back end subclasses these with the way out, which is part of its attention.
"""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tvm import tirx

from gorgon.errors import GorgonError
from gorgon.formats.kv import FloatKvFormat, Int8KvFormat, KvFormat
from gorgon.formats.state import PAGE
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, cast
from gorgon.tir_kernels.dsl.maths import absolute
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import saturated_halves
from gorgon.tir_kernels.ops.attention import CacheShape
from gorgon.tir_kernels.ops.base import UNITS
from gorgon.tir_kernels.portable.kv_codes import to_code, unrounded_scale

if TYPE_CHECKING:
    from gorgon.tir_kernels.gpu.builder import GpuBuilder

_Codec = TypeVar("_Codec")

KEYS = 0
VALUES = 1
CODE_BIAS = 128

_HEAD_MULTIPLE = 16  # elements, which is what a matrix instruction multiplies at once
_BYTE_SHIFTS = (0, 8, 16, 24)


def padded_head_size(cache: CacheShape) -> int:
    """Returns the size of a head once it is padded with zeros."""
    return round_up(cache.head_size, _HEAD_MULTIPLE)


class GpuKvCodec(ABC):
    """Declares the operand `pages` as int32 [page][layer][K/V head][keys, values][cell][word].

    A cell's words hold all that there is of one key or value, so a cell can be moved without being decoded.
    """

    word_elements: int  # how many consecutive elements a word holds

    def __init__(self, k: "GpuBuilder", cache: CacheShape, extra_words: int = 0) -> None:
        self._k = k
        self.cache = cache
        self.element_words = padded_head_size(cache) // self.word_elements
        self.cell_words = self.element_words + extra_words
        self.pages = k.operand("pages", "int32", (UNITS, cache.layers, cache.kv_heads, 2, PAGE, self.cell_words))

    def lane_elements(self) -> list[Expr]:
        """Returns the indices of the elements that this lane gives to `store`. Some may lie past the head's end."""
        run = self.word_elements
        return [self._k.let(run * word + offset) for word in self._lane_words() for offset in range(run)]

    @abstractmethod
    def store(self, cell: Array, values: Sequence[Expr]) -> None:
        """Encodes one float32 head, which a warp holds. The values past the head's end are zeros."""

    @abstractmethod
    def load(self, cell: Array) -> list[Expr]:
        """Decodes this lane's elements of one head. Those past the head's end are finite."""

    def _lane_words(self) -> list[Expr]:
        return [self._k.lane + first for first in range(0, self.element_words, WARP)]

    def _load_words(self, cell: Array) -> list[Expr]:
        last = self.element_words - 1
        is_ragged = self.element_words % WARP
        return [self._k.let(cell[tirx.min(word, last) if is_ragged else word]) for word in self._lane_words()]


class GpuFloatKvCodec(GpuKvCodec):
    """Stores float16 only."""

    word_elements = 2

    def __init__(self, k: "GpuBuilder", cache: CacheShape, format: FloatKvFormat) -> None:
        if format.dtype != "float16":
            raise _no_codec(format)
        super().__init__(k, cache)

    def store(self, cell: Array, values: Sequence[Expr]) -> None:
        for word, low, high in zip(self._lane_words(), values[::2], values[1::2], strict=True):
            with self._k.when(word < self.element_words):
                cell[word] = saturated_halves(self._k, low, high)

    def load(self, cell: Array) -> list[Expr]:
        return [self._k.unpack_half(word >> shift) for word in self._load_words(cell) for shift in (0, 16)]


class GpuInt8KvCodec(GpuKvCodec):
    """A byte is a code plus `CODE_BIAS`. A cell's last word has its scale in both halves."""

    word_elements = 4

    def __init__(self, k: "GpuBuilder", cache: CacheShape, format: Int8KvFormat) -> None:
        super().__init__(k, cache, extra_words=1)

    def store(self, cell: Array, values: Sequence[Expr]) -> None:
        k = self._k
        peak = k.warp_reduce(functools.reduce(tirx.max, map(absolute, values)), tirx.max)
        unrounded = k.let(unrounded_scale(peak))
        scale_word = k.pack_halves(unrounded, unrounded)
        scale = k.unpack_half(scale_word)
        codes = (k.let(to_code(value, scale) + CODE_BIAS) for value in values)
        for word in self._lane_words():
            packed = functools.reduce(operator.or_, [next(codes) << shift for shift in _BYTE_SHIFTS])
            with k.when(word < self.element_words):
                cell[word] = packed
        with k.when(k.lane < 1):
            cell[self.element_words] = scale_word

    def load(self, cell: Array) -> list[Expr]:
        scale = self._k.unpack_half(cell[self.element_words])
        codes = [((word >> shift) & 0xFF) - CODE_BIAS for word in self._load_words(cell) for shift in _BYTE_SHIFTS]
        return [self._k.let(cast(code, "float32") * scale) for code in codes]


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
