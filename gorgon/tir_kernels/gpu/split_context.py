"""The order in which attention sums over a context. It depends on a query's position alone, so any batch has its bits.

The last `TAIL` positions that a query sees are its tail, and hold its path in a draft tree. All before them is text,
whose cells are its positions. That text is cut into steps, which are dealt out to the splits in turn. Each split, and
then the tail, makes a softmax of its own, and these are merged in order.

One block can thus take all the splits, or several blocks can divide them, as in Flash-Decoding.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH, PAGE
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, Index, constant, select
from gorgon.tir_kernels.dsl.maths import LOWEST, fma
from gorgon.tir_kernels.dsl.vector import splat
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.kv_pages import PAIR, head_slices, padded_head_size
from gorgon.tir_kernels.gpu.vectors import pack_vector, unpack_vector
from gorgon.tir_kernels.ops.attention import CacheShape
from gorgon.tir_kernels.portable.sight import last_seen

TAIL = MAX_DEPTH
NO_PEAK = LOWEST / 2  # of a softmax over nothing. It is above a hidden score, which so weighs 0.

_MOST_SPLITS = 32
_BLOCKS_PER_MULTIPROCESSOR = 2  # that dividing the splits aims for, since about that many fit
_MOST_DIVIDED_ROWS = 128  # beyond that many, storing every split's result costs more than idle multiprocessors do
_LARGEST_HEAD_FOR_WHOLE_PAGES = 128  # a larger one takes part of a page at a time, to spare registers and shared memory
_SPLITS_IN_FLIGHT = 8  # whose loads a merge starts together


class Span(NamedTuple):
    """The cells from `first` up to `end`. There are none if `end` is not the larger."""

    first: Expr
    end: Expr


class Partial(NamedTuple):
    """An unnormalised softmax: the peak of its scores in base 2, its weights' total, and its weighted sums."""

    peak: Expr
    total: Expr
    sums: Sequence[Expr]  # of the elements that this lane holds


class RunningSoftmax:
    """Merges partial results. Adding one over nothing changes no bit."""

    def __init__(self, k: GpuBuilder, elements: int) -> None:
        self._k = k
        self._peak = k.register(NO_PEAK, "float32")
        self._totals = [k.register(0.0, "float32") for _ in range(1 + elements)]  # of the weights, and then the sums

    @property
    def partial(self) -> Partial:
        total, *sums = (register.value for register in self._totals)
        return Partial(self._peak.value, total, sums)

    def add(self, other: Partial) -> None:
        k = self._k
        peak = k.let(tirx.max(self._peak.value, other.peak))
        own_weight = k.fast_exp2(self._peak.value - peak)
        other_weight = k.fast_exp2(other.peak - peak)
        self._peak.value = peak
        for register, addend in zip(self._totals, (other.total, *other.sums), strict=True):
            register.value = fma(addend, other_weight, register.value * own_weight)


def step_cells(cache: CacheShape) -> int:
    """Returns how many cells a block attends to at once."""
    if padded_head_size(cache) <= _LARGEST_HEAD_FOR_WHOLE_PAGES:
        return PAGE
    return PAGE // max(head_slices(cache), 2)


class ContextSplits:
    """The splits of one cache, and the workspace of their results. A block takes `block_queries` of one K/V head.

    A launch's `split_count` is `blocks`. If that is one, a query has one stored result, which covers all the splits.
    """

    def __init__(self, k: GpuBuilder, cache: CacheShape, block_queries: int) -> None:
        self._k = k
        self._cache = cache
        self._block_queries = block_queries
        self._size = padded_head_size(cache)
        self._wanted_blocks = _BLOCKS_PER_MULTIPROCESSOR * k.limits.multiprocessors
        self.cells = step_cells(cache)
        most_steps = ceil_div(min(cache.window or k.capacity.context, k.capacity.context), self.cells)
        useful = max(min(self._wanted_blocks // cache.kv_heads, 2 * most_steps - 1, _MOST_SPLITS), 1)
        self.count = 1 << (useful.bit_length() - 1)
        results = max(rows * (self.count if self.blocks(rows, 1) > 1 else 1) for rows in k.bounds("rows"))
        self._sums = k.workspace("partial_sums", "float32", results, cache.heads, self._size)
        self._statistics = k.workspace("softmax_statistics", "float32", results, cache.heads, PAIR)

    def blocks(self, rows: int, sequences: int) -> int:
        """Returns how many blocks divide the splits in a bucket: enough to fill the GPU."""
        cache = self._cache
        fewest = max(min(sequences, rows), ceil_div(rows * cache.group, self._block_queries)) * cache.kv_heads
        return max(min(self._wanted_blocks // fewest, self.count), 1) if rows <= _MOST_DIVIDED_ROWS else 1

    def span(self, place: Array) -> Span:
        """Returns the cells that a query in that place sees before its tail."""
        k = self._k
        window = self._cache.window
        first = k.let(tirx.max(place[self._cache.window_from] + 1 - window, 0)) if window else constant(0, "int32")
        return Span(first, k.let(last_seen(self._cache, place) + 1 - TAIL))

    def steps(self, span: Span) -> tuple[Expr, Expr]:
        """Returns the first step that a span touches, and the step after its last."""
        first_step = self._k.let(span.first // self.cells)
        return first_step, self._k.let(select(span.end > span.first, ceil_div(span.end, self.cells), first_step))

    def first_step_of(self, split: Index, first_step: Expr) -> Expr:
        """Returns the split's first step from `first_step` on."""
        return first_step + ((split - first_step) & (self.count - 1))

    def store(self, row: Expr, head: Expr, split: Index, partial: Partial, elements: Sequence[Expr]) -> None:
        result = self._result(row, split)
        self._statistics[result, head, 0] = pack_vector([partial.peak, partial.total])
        sums = self._sums.view(result, head)
        for index in range(0, len(elements), PAIR):
            sums[elements[index]] = pack_vector(partial.sums[index : index + PAIR])

    def merge(self, row: Expr, head: Expr, span: Span, elements: Sequence[Expr]) -> RunningSoftmax:
        """Merges the stored results of one query, for this lane's pairs of `elements`."""
        k = self._k
        merged = RunningSoftmax(k, len(elements))
        first_step, end_step = self.steps(span)
        is_divided = k.split_count > 1
        stored = k.let(tirx.min(end_step, self.count))
        starts = [k.let(tirx.min(element, self._size - PAIR)) for element in elements[::PAIR]]

        def load(split: Index, exists: Condition) -> Partial:
            pairs = [k.register(pack_vector([constant(NO_PEAK, "float32"), constant(0.0, "float32")]))]
            pairs += [k.register(splat(0.0, PAIR)) for _ in starts]
            with k.when(exists):
                result = self._result(row, split)
                pairs[0].value = self._statistics.load((result, head, 0), PAIR)
                for pair, start in zip(pairs[1:], starts, strict=True):
                    pair.value = self._sums.load((result, head, start), PAIR)
            peak, total, *sums = (value for pair in pairs for value in unpack_vector(k, pair.value))
            return Partial(peak, total, sums)

        def has_steps(split: Expr) -> Expr:
            return self.first_step_of(split, first_step) < end_step

        in_flight = min(_SPLITS_IN_FLIGHT, self.count)
        with k.when(is_divided), k.loop(0, stored, in_flight) as first:
            partials = [load(first + index, has_steps(first + index)) for index in range(in_flight)]
            for partial in partials:
                merged.add(partial)
        with k.otherwise():
            merged.add(load(0, True))
        return merged

    def _result(self, row: Expr, split: Index) -> Expr:
        return self._k.let(select(self._k.split_count > 1, row * self.count + split, row))
