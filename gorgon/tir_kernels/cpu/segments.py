"""Splits attention along the context, so that more threads than K/V heads find work.

Segments lie at fixed positions, and a row merges its own in order. Its result therefore does not depend on which
thread ran them, nor on how many were run at once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.state import PAGE, Capacity, Place
from gorgon.tir_kernels.cpu.kv_cache import CacheShape
from gorgon.tir_kernels.cpu.packing import each_row
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr
from gorgon.tir_kernels.dsl.vector import ceil_div, copy, equal, exp, fma, vectors

PEAK, TOTAL = range(2)


@dataclass(frozen=True)
class Split:
    pages: int = 8  # in a segment
    room: int = 4  # segments that a full batch runs at once; fewer rows run more


DEFAULT_SPLIT = Split()


@dataclass(frozen=True)
class Part:
    """Attention over some of the keys, not yet divided by the weights' total."""

    values: Array  # [row][head and element]
    scales: Array  # [row][head][PEAK, TOTAL]

    def from_row(self, row: Expr) -> "Part":
        return Part(*(array.window(row, shape=array.shape) for array in (self.values, self.scales)))


def seen_pages(k: Builder, places: Array, rows: Expr, window: int) -> tuple[Expr, Expr]:
    """The first page that any of these rows sees, and one past the last."""
    earliest, latest = (k.register(places[0, Place.POSITION]) for _ in range(2))
    with k.loop(1, rows) as row:
        earliest.value = tirx.min(earliest.value, places[row, Place.POSITION])
        latest.value = tirx.max(latest.value, places[row, Place.POSITION])
    first = k.let(tirx.max(earliest.value - (window - 1), 0) // PAGE) if window else 0
    return first, k.let(latest.value // PAGE + 1)


class Segments:
    """Declares the kernel's outputs: the result, then room for the parts."""

    def __init__(
        self, k: Builder, capacity: Capacity, shape: CacheShape, split: Split, places: Array, rows: Expr
    ) -> None:
        self._k, self._shape, self._pages, self._places, self._rows = k, shape, split.pages, places, rows
        self._room = capacity.rows * min(split.room, ceil_div(capacity.context, split.pages * PAGE))
        self._result, self._parts = self._declare("result", rows), self._declare("parts", self._room)

    def _declare(self, name: str, rows: Expr) -> Part:
        heads, size = self._shape.heads, self._shape.head_size
        values = self._k.tensor(name, "float32", (rows, heads * size), output=True)
        return Part(values, self._k.tensor(f"{name}_scales", "float32", (rows, heads, 2), output=True))

    def part(self, index: Expr) -> Part:
        """Of a wave's `index`th segment."""
        return self._parts.from_row(index * self._rows)

    @contextmanager
    def waves(self) -> Iterator[tuple[Expr, Expr]]:
        """Yields the first and the number of as many segments as fit. The body fills their parts."""
        k = self._k
        start, end = self._seen(self._places, self._rows)
        most = k.let(self._room // tirx.max(self._rows, 1))
        with k.loop((end - start + most - 1) // most) as wave:
            first = k.let(start + wave * most)
            count = k.let(tirx.min(end - first, most))
            yield first, count
            with each_row(k, self._rows) as row:
                self._merge(row, first, count)

    def _seen(self, places: Array, rows: Expr) -> tuple[Expr, Expr]:
        first, end = seen_pages(self._k, places, rows, self._shape.window)
        return self._k.let(first // self._pages), self._k.let(ceil_div(end, self._pages))

    def _merge(self, row: Expr, first: Expr, count: Expr) -> None:
        k, size, result = self._k, self._shape.head_size, self._result.from_row(row)
        start, end = self._seen(self._places.window(row, shape=self._places.shape), 1)
        with k.loop(tirx.max(first, start), tirx.min(first + count, end)) as segment:
            part = self.part(segment - first).from_row(row)
            with k.loop(self._shape.heads) as head:
                values, new_values = (side.values.window(0, head * size, shape=(size,)) for side in (result, part))
                scales, new_scales = (side.scales.window(0, head) for side in (result, part))
                with k.when(equal(segment, start)):
                    copy(k, new_values, values, size)
                    copy(k, new_scales, scales, 2)
                with k.otherwise():
                    peak = k.let(tirx.max(scales[PEAK], new_scales[PEAK]))
                    old, new = (exp(k, side[PEAK] - peak) for side in (scales, new_scales))
                    scales[PEAK], scales[TOTAL] = peak, fma(new_scales[TOTAL], new, scales[TOTAL] * old)
                    for at, lanes in vectors(k, size):
                        values[at] = fma(new_values.load(at, lanes), new, values.load(at, lanes) * old)
                with k.when(equal(segment, end - 1)):
                    factor = k.let(1.0 / scales[TOTAL])
                    for at, lanes in vectors(k, size):
                        values[at] = values.load(at, lanes) * factor
