"""A GPU's codec for each class of K/V format: the layout of a cell, and the way into it.

A back end subclasses these with the way out, which is part of its attention.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tvm import tirx

from gorgon.errors import GorgonError
from gorgon.formats.kv import FloatKvFormat, KvFormat
from gorgon.formats.state import PAGE
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import saturated_halves
from gorgon.tir_kernels.ops.attention import CacheShape
from gorgon.tir_kernels.ops.base import UNITS

if TYPE_CHECKING:
    from gorgon.tir_kernels.gpu.builder import GpuBuilder

_Codec = TypeVar("_Codec")

KEYS = 0
VALUES = 1

_HEAD_MULTIPLE = 16  # elements, which is what a matrix instruction multiplies at once


def padded_head_size(cache: CacheShape) -> int:
    """Returns the size of a head once it is padded with zeros."""
    return round_up(cache.head_size, _HEAD_MULTIPLE)


class GpuKvCodec(ABC):
    """Declares the operand `pages` as int32 [page][layer][K/V head][keys, values][cell][word].

    A cell's words hold all that there is of one key or value, so a cell can be moved without being decoded.
    """

    def __init__(self, k: "GpuBuilder", cache: CacheShape, cell_words: int) -> None:
        self._k = k
        self.cache = cache
        self.cell_words = cell_words
        self.pages = k.operand("pages", "int32", (UNITS, cache.layers, cache.kv_heads, 2, PAGE, cell_words))

    @abstractmethod
    def lane_elements(self) -> list[Expr]:
        """Returns the indices of the elements that this lane gives to `store`. Some may lie past the head's end."""

    @abstractmethod
    def store(self, cell: Array, values: Sequence[Expr]) -> None:
        """Encodes one float32 head, which a warp holds. The values past the head's end are zeros."""

    @abstractmethod
    def load(self, cell: Array) -> list[Expr]:
        """Decodes this lane's elements of one head. Those past the head's end are finite."""


class GpuFloatKvCodec(GpuKvCodec):
    """Stores float16 only. A word holds two consecutive elements."""

    def __init__(self, k: "GpuBuilder", cache: CacheShape, format: FloatKvFormat) -> None:
        if format.dtype != "float16":
            raise _no_codec(format)
        super().__init__(k, cache, padded_head_size(cache) // 2)

    def lane_elements(self) -> list[Expr]:
        return [self._k.let(2 * word + half) for word in self._lane_words() for half in (0, 1)]

    def store(self, cell: Array, values: Sequence[Expr]) -> None:
        for word, low, high in zip(self._lane_words(), values[::2], values[1::2], strict=True):
            with self._k.when(word < self.cell_words):
                cell[word] = saturated_halves(self._k, low, high)

    def load(self, cell: Array) -> list[Expr]:
        k = self._k
        last = self.cell_words - 1
        words = [k.let(cell[tirx.min(word, last) if self.cell_words % WARP else word]) for word in self._lane_words()]
        return [k.unpack_half(word >> shift) for word in words for shift in (0, 16)]

    def _lane_words(self) -> list[Expr]:
        return [self._k.lane + first for first in range(0, self.cell_words, WARP)]


CODECS: dict[type[KvFormat], Callable[["GpuBuilder", CacheShape, Any], GpuKvCodec]] = {FloatKvFormat: GpuFloatKvCodec}


def find_codec(table: Mapping[type[KvFormat], _Codec], format: KvFormat) -> _Codec:
    if type(format) not in table:
        raise _no_codec(format)
    return table[type(format)]


def _no_codec(format: KvFormat) -> GorgonError:
    return GorgonError(f"this GPU has no codec for a {format.name} K/V cache; choose another format, or use the CPU")
