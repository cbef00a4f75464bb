"""The CPU's codec for each class of K/V format: the layout of a page, and the ways into it and out of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from gorgon.formats.kv import FloatKvFormat, KvFormat
from gorgon.formats.state import PAGE
from gorgon.formats.weights.base import FLOAT16_MAX
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast, clamp
from gorgon.tir_kernels.dsl.vector import copy, vectors
from gorgon.tir_kernels.ops.attention import CacheShape
from gorgon.tir_kernels.ops.base import UNITS


class KvCodec(ABC):
    """Declares the operand `pages` as [page][layer][K/V head][keys, values][...].

    The methods take the keys or the values of one head in one page, which `HeadPages` finds.
    """

    def __init__(self, k: CpuBuilder, cache: CacheShape, dtype: str, size: int) -> None:
        self._k = k
        self.cache = cache
        self.pages = k.operand("pages", dtype, (UNITS, cache.layers, cache.kv_heads, 2, size))

    @abstractmethod
    def load_keys(self, keys: Array, element: Index, first_cell: Index, lanes: int) -> Expr:
        """Returns one element of the keys of consecutive cells, as float32."""

    @abstractmethod
    def load_values(self, values: Array, cell: Index, first_element: Index, lanes: int) -> Expr:
        """Returns consecutive elements of one cell's value, as float32."""

    @abstractmethod
    def store_key(self, keys: Array, cell: Expr, key: Array) -> None:
        """Encodes one float32 head."""

    @abstractmethod
    def store_value(self, values: Array, cell: Expr, value: Array) -> None:
        """Encodes one float32 head."""

    @abstractmethod
    def move_key(self, source: Array, source_cell: Expr, target: Array, target_cell: Expr) -> None:
        """Copies one cell's key as it is stored."""

    @abstractmethod
    def move_value(self, source: Array, source_cell: Expr, target: Array, target_cell: Expr) -> None:
        """Copies one cell's value as it is stored."""


class FloatKvCodec(KvCodec):
    """Keys are [element][cell] and values [cell][element].

    Both of attention's products then run along memory, and neither needs a sum across lanes.
    """

    def __init__(self, k: CpuBuilder, cache: CacheShape, format: FloatKvFormat) -> None:
        super().__init__(k, cache, format.dtype, PAGE * cache.head_size)
        self._size = cache.head_size

    def load_keys(self, keys: Array, element: Index, first_cell: Index, lanes: int) -> Expr:
        return self._k.isa.to_float(self._k, self._by_element(keys).load((element, first_cell), lanes))

    def load_values(self, values: Array, cell: Index, first_element: Index, lanes: int) -> Expr:
        return self._k.isa.to_float(self._k, self._by_cell(values).load((cell, first_element), lanes))

    def store_key(self, keys: Array, cell: Expr, key: Array) -> None:
        encoded = self._k.scratch(self.pages.dtype, self._size)
        self._encode(key, encoded)
        with self._k.loop(self._size) as element:
            self._by_element(keys)[element, cell] = encoded[element]

    def store_value(self, values: Array, cell: Expr, value: Array) -> None:
        self._encode(value, self._by_cell(values).view(cell))

    def move_key(self, source: Array, source_cell: Expr, target: Array, target_cell: Expr) -> None:
        with self._k.loop(self._size) as element:
            self._by_element(target)[element, target_cell] = self._by_element(source)[element, source_cell]

    def move_value(self, source: Array, source_cell: Expr, target: Array, target_cell: Expr) -> None:
        copy(self._k, self._by_cell(source).view(source_cell), self._by_cell(target).view(target_cell), self._size)

    def _by_element(self, keys: Array) -> Array:
        return keys.reshape(self._size, PAGE)

    def _by_cell(self, values: Array) -> Array:
        return values.reshape(PAGE, self._size)

    def _encode(self, head: Array, target: Array) -> None:
        for start, lanes in vectors(self._k, self._size):
            value = head.load(start, lanes)
            if target.dtype == "float16":
                value = clamp(value, -FLOAT16_MAX, FLOAT16_MAX)
            target[start] = cast(value, target.dtype)


CODECS: dict[type[KvFormat], Callable[[CpuBuilder, CacheShape, Any], KvCodec]] = {FloatKvFormat: FloatKvCodec}


def declare_pages(k: CpuBuilder, cache: CacheShape) -> KvCodec:
    return CODECS[type(cache.format)](k, cache, cache.format)


class HeadPages:
    """Finds one head's keys and values, in one layer of one sequence, by the number of a page within its text."""

    def __init__(self, k: CpuBuilder, codec: KvCodec, slot: Expr, layer: Expr, head: Expr) -> None:
        self.codec = codec
        self._table = getattr(k.state, codec.cache.table).view(slot)
        self._layer = layer
        self._head = head

    def keys(self, page: Expr) -> Array:
        return self.codec.pages.view(self._table[page], self._layer, self._head, 0)

    def values(self, page: Expr) -> Array:
        return self.codec.pages.view(self._table[page], self._layer, self._head, 1)
