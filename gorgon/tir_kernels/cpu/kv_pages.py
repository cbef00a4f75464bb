"""The CPU's codec for each class of K/V format: the layout of a page, and the ways into it and out of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tvm import tirx

from gorgon.formats.kv import FloatKvFormat, Int8KvFormat, KvFormat
from gorgon.formats.state import PAGE
from gorgon.formats.weights.base import FLOAT16_MAX
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast, clamp, lanes_of, vector_type
from gorgon.tir_kernels.dsl.maths import absolute
from gorgon.tir_kernels.dsl.vector import copy, max_lanes, padded, splat, vectors
from gorgon.tir_kernels.ops.attention import CacheShape
from gorgon.tir_kernels.ops.base import UNITS
from gorgon.tir_kernels.portable.kv_codes import inverse_scale, to_code, unrounded_scale

_SCALE_BYTES = 2


class KvCodec(ABC):
    """Declares the operand `pages` as [page][layer][K/V head][keys, values][...].

    Keys are [element][cell] and values [cell][element]. Both of attention's products then run along memory, and neither
    needs a sum across lanes. Whatever else a format keeps of its cells follows the elements.

    The methods take the keys or the values of one head in one page, which `HeadPages` finds.
    """

    has_scales = False

    def __init__(self, k: CpuBuilder, cache: CacheShape, dtype: str, extra: int = 0) -> None:
        self._k = k
        self._size = cache.head_size
        self.cache = cache
        self.elements = PAGE * cache.head_size  # of the keys, or of the values
        self.pages = k.operand("pages", dtype, (UNITS, cache.layers, cache.kv_heads, 2, self.elements + extra))

    def load_keys(self, keys: Array, element: Index, first_cell: Index, lanes: int) -> Expr:
        """Returns one element of the keys of consecutive cells, as float32 and not yet `scaled`."""
        return self._to_float(self._by_element(keys).load((element, first_cell), lanes))

    def load_values(self, values: Array, cell: Index, first_element: Index, lanes: int) -> Expr:
        """Returns consecutive elements of one cell's value, as float32 and not yet `scaled`."""
        return self._to_float(self._by_cell(values).load((cell, first_element), lanes))

    def scaled(self, side: Array, first_cell: Index, numbers: Expr) -> Expr:
        """Multiplies a score or a weight of each of consecutive cells by that cell's scale, if the format has one."""
        return numbers

    def store_key(self, keys: Array, cell: Expr, key: Array) -> None:
        """Encodes one float32 head."""
        encoded = self._k.scratch(self.pages.dtype, self._size)
        self._encode(key, encoded, keys, cell)
        with self._k.loop(self._size) as element:
            self._by_element(keys)[element, cell] = encoded[element]

    def store_value(self, values: Array, cell: Expr, value: Array) -> None:
        """Encodes one float32 head."""
        self._encode(value, self._by_cell(values).view(cell), values, cell)

    def move_key(self, source: Array, source_cell: Expr, target: Array, target_cell: Expr) -> None:
        """Copies one cell's key as it is stored."""
        with self._k.loop(self._size) as element:
            self._by_element(target)[element, target_cell] = self._by_element(source)[element, source_cell]

    def move_value(self, source: Array, source_cell: Expr, target: Array, target_cell: Expr) -> None:
        """Copies one cell's value as it is stored."""
        copy(self._k, self._by_cell(source).view(source_cell), self._by_cell(target).view(target_cell), self._size)

    def _by_element(self, keys: Array) -> Array:
        return keys.reshape(self._size, PAGE)

    def _by_cell(self, values: Array) -> Array:
        return values.reshape(PAGE, self._size)

    @abstractmethod
    def _to_float(self, elements: Expr) -> Expr: ...

    @abstractmethod
    def _encode(self, head: Array, elements: Array, side: Array, cell: Expr) -> None:
        """Writes a head's stored elements to `elements`, and any scale to its place in `side`."""


class FloatKvCodec(KvCodec):
    def __init__(self, k: CpuBuilder, cache: CacheShape, format: FloatKvFormat) -> None:
        super().__init__(k, cache, format.dtype)

    def _to_float(self, elements: Expr) -> Expr:
        return self._k.isa.to_float(self._k, elements)

    def _encode(self, head: Array, elements: Array, side: Array, cell: Expr) -> None:
        for start, lanes in vectors(self._k, self._size):
            value = head.load(start, lanes)
            if elements.dtype == "float16":
                value = clamp(value, -FLOAT16_MAX, FLOAT16_MAX)
            elements[start] = cast(value, elements.dtype)


class Int8KvCodec(KvCodec):
    """The cells' scales follow the codes. They multiply scores and weights, and so stay out of the products' loops."""

    has_scales = True

    def __init__(self, k: CpuBuilder, cache: CacheShape, format: Int8KvFormat) -> None:
        super().__init__(k, cache, "int8", extra=PAGE * _SCALE_BYTES)

    def scaled(self, side: Array, first_cell: Index, numbers: Expr) -> Expr:
        lanes = lanes_of(numbers)
        stored = self._scales(side).load(first_cell, lanes * _SCALE_BYTES)
        return numbers * self._k.isa.to_float(self._k, tirx.reinterpret(vector_type("float16", lanes), stored))

    def move_key(self, source: Array, source_cell: Expr, target: Array, target_cell: Expr) -> None:
        super().move_key(source, source_cell, target, target_cell)
        self._scales(target)[target_cell] = self._scales(source).load(source_cell, _SCALE_BYTES)

    def move_value(self, source: Array, source_cell: Expr, target: Array, target_cell: Expr) -> None:
        super().move_value(source, source_cell, target, target_cell)
        self._scales(target)[target_cell] = self._scales(source).load(source_cell, _SCALE_BYTES)

    def _scales(self, side: Array) -> Array:
        return side.view(self.elements, shape=(PAGE, _SCALE_BYTES))

    def _to_float(self, elements: Expr) -> Expr:
        return cast(cast(elements, "int32"), "float32")

    def _encode(self, head: Array, elements: Array, side: Array, cell: Expr) -> None:
        k = self._k
        peaks = k.register(splat(0.0))
        for start, lanes in vectors(k, self._size):
            peaks.value = tirx.max(peaks.value, padded(k, absolute(head.load(start, lanes)), 0.0))
        stored = k.let(cast(unrounded_scale(max_lanes(k, peaks.value)), "float16"))
        self._scales(side)[cell] = tirx.reinterpret(vector_type("int8", _SCALE_BYTES), stored)
        factor = k.let(inverse_scale(k.isa.to_float(k, stored)))
        for start, lanes in vectors(k, self._size):
            elements[start] = cast(to_code(head.load(start, lanes), factor), "int8")


CODECS: dict[type[KvFormat], Callable[[CpuBuilder, CacheShape, Any], KvCodec]] = {
    FloatKvFormat: FloatKvCodec,
    Int8KvFormat: Int8KvCodec,
}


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
