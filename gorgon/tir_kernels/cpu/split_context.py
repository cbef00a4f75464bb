"""Splits attention along the context, as Flash-Decoding does, so that more threads than K/V heads find work.

Segments lie at fixed positions, and a row merges its own in order. Its result therefore depends neither on which
thread ran them, nor on how many were run at once. A wave is as many segments as there is room for partial results.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.state import PAGE
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.packing import packer_for
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, equal
from gorgon.tir_kernels.dsl.maths import exp, fma
from gorgon.tir_kernels.dsl.vector import copy, vectors
from gorgon.tir_kernels.ops.attention import CacheShape, PagedAttention
from gorgon.tir_kernels.portable.sight import last_seen

# The statistics of a running softmax: the highest score, and the sum of exp(score - highest).
PEAK = 0
TOTAL = 1


@dataclass(frozen=True)
class Segmenting:
    pages: int = 8  # in a segment; a change to it changes the order of sums
    per_wave: int = 4  # segments that a full batch runs at once; fewer rows run more


@dataclass(frozen=True)
class Partial:
    """Attention over some of the keys, not yet divided by the total of their weights."""

    values: Array  # [row][head and element]
    statistics: Array  # [row][head][PEAK, TOTAL]

    def from_row(self, row: Expr) -> "Partial":
        values = self.values.view(row, shape=self.values.shape)
        return Partial(values, self.statistics.view(row, shape=self.statistics.shape))


def seen_pages(k: CpuBuilder, places: Array, rows: Index, cache: CacheShape) -> tuple[Index, Expr]:
    """Returns the first page that any of these rows sees, and one past the last."""
    earliest = k.register(places[0, cache.window_from])
    latest = k.register(last_seen(cache, places.view(0)))
    with k.loop(1, rows) as row:
        earliest.value = tirx.min(earliest.value, places[row, cache.window_from])
        latest.value = tirx.max(latest.value, last_seen(cache, places.view(row)))
    first = k.let(tirx.max(earliest.value - (cache.window - 1), 0) // PAGE) if cache.window else 0
    return first, k.let(latest.value // PAGE + 1)


class Segments:
    """Declares attention's result, and the room for the segments' partial results."""

    def __init__(self, k: CpuBuilder, op: PagedAttention, segmenting: Segmenting) -> None:
        cache = op.cache
        self._k = k
        self._cache = cache
        self._segment_pages = segmenting.pages
        self._rows = k.scalar("rows")
        self._sinks = k.operand("sinks") if op.has_sinks else None
        most_segments = ceil_div(k.capacity.context, segmenting.pages * PAGE)
        self._room = k.capacity.rows * min(segmenting.per_wave, most_segments)  # in rows
        self._packer = packer_for(k, op.packing) if op.packing else None
        width = cache.query_width
        self._packed = self._packer.declare(k, "result", width) if self._packer else None
        self._result = Partial(
            k.tensor("unpacked", "float32", ("rows", width), output=True) if op.packing else k.operand("result"),
            k.tensor("statistics", "float32", ("rows", cache.heads, 2), output=True),
        )
        self._partials = Partial(
            k.tensor("partial_values", "float32", (self._room, cache.query_width), output=True),
            k.tensor("partial_statistics", "float32", (self._room, cache.heads, 2), output=True),
        )

    def partial(self, index: Expr) -> Partial:
        """Returns the room for the current wave's segment number `index`."""
        return self._partials.from_row(index * self._rows)

    @contextmanager
    def waves(self) -> Iterator[tuple[Expr, Expr]]:
        """Yields each wave's first segment and their number. The body fills their partial results, which then merge."""
        k = self._k
        start, end = self._seen_segments(k.state.row_place, self._rows)
        per_wave = k.let(self._room // tirx.max(self._rows, 1))
        with k.loop(start, end, per_wave) as first:
            count = k.let(tirx.min(end - first, per_wave))
            yield first, count
            with k.each_row(self._rows) as row:
                self._merge(row, first, count)

    def _seen_segments(self, places: Array, rows: Index) -> tuple[Index, Expr]:
        first, end = seen_pages(self._k, places, rows, self._cache)
        return self._k.let(first // self._segment_pages), self._k.let(ceil_div(end, self._segment_pages))

    def _merge(self, row: Expr, first: Expr, count: Expr) -> None:
        """Folds a wave's segments into a row's result. After the last, it is divided by the total and packed."""
        k = self._k
        size = self._cache.head_size
        result = self._result.from_row(row)
        start, end = self._seen_segments(k.state.row_place.view(row, shape=k.state.row_place.shape), 1)
        with k.loop(tirx.max(first, start), tirx.min(first + count, end)) as segment:
            partial = self.partial(segment - first).from_row(row)
            with k.loop(self._cache.heads) as head:
                values = result.values.view(0, head * size, shape=(size,))
                statistics = result.statistics.view(0, head)
                new_values = partial.values.view(0, head * size, shape=(size,))
                new_statistics = partial.statistics.view(0, head)
                with k.when(equal(segment, start)):
                    copy(k, new_values, values, size)
                    copy(k, new_statistics, statistics, 2)
                with k.otherwise():
                    peak = k.let(tirx.max(statistics[PEAK], new_statistics[PEAK]))
                    old_factor = exp(k, statistics[PEAK] - peak)
                    new_factor = exp(k, new_statistics[PEAK] - peak)
                    statistics[TOTAL] = fma(new_statistics[TOTAL], new_factor, statistics[TOTAL] * old_factor)
                    statistics[PEAK] = peak
                    for at, lanes in vectors(k, size):
                        values[at] = fma(new_values.load(at, lanes), new_factor, values.load(at, lanes) * old_factor)
                with k.when(equal(segment, end - 1)):
                    total = statistics[TOTAL]
                    if self._sinks:
                        total = total + exp(k, self._sinks[head] - statistics[PEAK])
                    factor = k.let(1.0 / total)
                    for at, lanes in vectors(k, size):
                        values[at] = values.load(at, lanes) * factor
        if self._packer and self._packed:
            with k.when(first < end, end <= first + count):
                self._packer.pack_row(k, result.values.view(0), self._packed, row)
