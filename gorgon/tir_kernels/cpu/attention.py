"""FlashAttention (Dao et al., 2022) over a paged cache, with grouped queries (GQA) and a tree mask.

    result [rows, heads, size] = softmax(queries [rows, heads, size] @ K.T) @ V

A task is one K/V head of one tile of up to 64 rows, over one segment of the context. It reads each page once for all
its rows and grouped heads, and keeps an online softmax for each of those queries. The queries meet a page in blocks
that fit the registers.

A draft node's ancestors lie in scattered cells, so their scores are computed first and slotted in at their positions.
Every query thus sums its keys in position order, page by page, exactly as plain decoding would.
With a sliding window, a tile starts at the page where its earliest row's window does; the pages before may be gone.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from gorgon.formats.state import MAX_DEPTH, PAGE, Place
from gorgon.tir_kernels.cpu.builder import CACHE_LINE, CpuBuilder
from gorgon.tir_kernels.cpu.kv_pages import HeadPages, KvCodec, declare_pages
from gorgon.tir_kernels.cpu.scores import rewrite
from gorgon.tir_kernels.cpu.split_context import PEAK, TOTAL, Segmenting, Segments, seen_pages
from gorgon.tir_kernels.dsl.arrays import Array, widen
from gorgon.tir_kernels.dsl.expressions import Expr, Index, constant, equal, like, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp, fma, soft_cap
from gorgon.tir_kernels.dsl.vector import LANES, iota, max_lanes, splat, sum_lanes, vectors
from gorgon.tir_kernels.ops.attention import PagedAttention
from gorgon.tir_kernels.portable.sight import last_seen

_SEGMENTING = Segmenting()
_TURN_ELEMENTS = 64  # of a page in one turn of a product's loop; with fewer, the loop's own instructions show
_MOST_QUERIES = 8  # in a block, so that their decays fit one vector


def paged_attention(k: CpuBuilder, op: PagedAttention, segmenting: Segmenting = _SEGMENTING) -> None:
    s = k.state
    cache = op.cache
    layer = k.scalar("layer")
    queries = k.operand("queries")
    codec = declare_pages(k, cache)
    segments = Segments(k, op, segmenting)
    tiles = s.tile_count[0]
    with segments.waves() as (first_segment, segment_count), k.parallel(cache.kv_heads * tiles * segment_count) as task:
        # Head-major, so that each thread gets a like share of a prompt's cheap early and dear late tiles.
        segment = k.let(task % segment_count)
        tile = k.let(task // segment_count % tiles)
        kv_head = k.let(task // segment_count // tiles)
        first_row = k.let(s.tile_start[tile])
        rows = k.let(s.tile_start[tile + 1] - first_row)
        first_head = k.let(kv_head * cache.group)
        places = s.row_place.view(first_row, shape=s.row_place.shape)

        first_seen, end_seen = seen_pages(k, places, rows, cache)
        segment_start = k.let((first_segment + segment) * segmenting.pages)
        first_page = k.let(tirx.max(first_seen, segment_start))
        end_page = k.let(tirx.min(end_seen, segment_start + segmenting.pages))
        with k.when(first_page < end_page):
            partial = segments.partial(segment)
            pages = HeadPages(k, codec, places[0, Place.SLOT], layer, kv_head)
            own_queries = queries.view(first_row, first_head * cache.head_size, shape=queries.shape)
            own_values = partial.values.view(first_row, first_head * cache.head_size, shape=partial.values.shape)
            own_statistics = partial.statistics.view(first_row, first_head, shape=partial.statistics.shape)
            softmax = _OnlineSoftmax(k, op, pages, places, rows, own_queries, own_values)
            softmax.run(first_page, end_page, end_seen - 1, own_statistics)


@dataclass(frozen=True)
class _Block:
    """Consecutive queries of a task, which meet one page together."""

    first: Expr
    count: Expr
    page: Expr


class _PageStream:
    """Fetches a block's share of the next page while a product runs, so that memory streams at an even pace."""

    def __init__(
        self, k: CpuBuilder, codec: KvCodec, next_page: Array, block: _Block, queries: Expr, lanes: int
    ) -> None:
        """A step of the product consumes `lanes` elements, and `queries` is the number of all blocks' queries."""
        self._k = k
        self._next_page = next_page
        self._unrolled = max(_TURN_ELEMENTS // lanes, 1)
        self._elements = self._unrolled * lanes
        self._pace = k.let(widen(tirx.truncdiv(block.count * self._elements - 1, queries) + 1))
        self._offset = k.register(widen(tirx.truncdiv(block.first * codec.elements, queries)))
        self._line = CACHE_LINE // np.dtype(next_page.dtype).itemsize
        for line in range(codec.elements, next_page.extent(), self._line):  # any scales
            k.prefetch(next_page, line)

    def steps(self, count: Index) -> Iterator[Expr]:
        """Loops over a product's steps, and yields an index for each piece of code that this takes."""
        k = self._k
        count = count if isinstance(count, int) else k.let(tirx.max(count, 0))
        whole = k.let(count - count % self._unrolled)
        with k.loop(0, whole, self._unrolled) as first:
            for line in range(0, self._elements, self._line):
                k.prefetch(self._next_page, self._offset.value + line)
            self._offset.value = self._offset.value + self._pace
            for step in range(self._unrolled):
                yield first + step
        if self._unrolled > 1 and not (isinstance(count, int) and whole == count):
            with k.loop(whole, count) as rest:
                yield rest


class _OnlineSoftmax:
    """One task's queries, numbered by row and then by grouped head. `result` gathers their weighted values."""

    def __init__(
        self,
        k: CpuBuilder,
        op: PagedAttention,
        pages: HeadPages,
        places: Array,
        rows: Expr,
        queries: Array,
        result: Array,
    ) -> None:
        self._k = k
        self._cache = op.cache
        self._cap = op.cap
        self._pages = pages
        self._codec = pages.codec
        self._places = places
        self._queries = queries
        self._result = result
        self._query_count = k.let(rows * op.cache.group)
        self._block_sizes = _block_sizes(k.isa.attention_queries, op.cache.group)
        most_queries = PAGE * op.cache.group
        self._positions = k.scratch("int32", most_queries)  # the last that each query sees
        self._offsets = k.scratch("int32", most_queries)  # of each query in `queries`, and of its result
        self._peaks = k.scratch("float32", most_queries)
        self._totals = k.scratch("float32", most_queries, LANES)
        self._path_scores = k.scratch("float32", most_queries, MAX_DEPTH)  # of each query's ancestors
        # These serve the current block.
        self._scores = k.scratch("float32", k.isa.attention_queries, PAGE)
        self._decays = k.scratch("float32", _MOST_QUERIES)

    def run(self, first_page: Expr, end_page: Expr, last_seen_page: Expr, statistics: Array) -> None:
        k = self._k
        self._first_page = first_page
        self._start()
        last = self._place(self._query_count - 1)
        has_draft = k.let(last[Place.POSITION] >= last[Place.SHARED])
        tree_page = k.let(last[Place.SHARED] // PAGE)
        # An ancestor's cell may lie on a later page than its position. Such pages are scored in turns of their own.
        early_turns = k.let(select(tirx.all(has_draft, end_page > tree_page), last[Place.CELL] // PAGE - tree_page, 0))
        with k.loop(first_page - early_turns, end_page) as turn:
            page = k.let(select(turn < first_page, tree_page + first_page - turn, turn))
            holds_tree = k.let(tirx.all(has_draft, page >= tree_page))
            # This may lie past the segment, where this thread's next task is.
            next_page = k.let(tirx.min(tirx.max(turn + 1, first_page), last_seen_page))
            with self._each_block(page) as block:
                end = k.let(self._positions[block.first + block.count - 1] + 1 - page * PAGE)
                cells = k.let(select(holds_tree, PAGE, tirx.min(end, PAGE)))
                self._by_size(block, lambda count: self._score(block, count, cells, next_page))
                with k.when(holds_tree):
                    self._keep_ancestors_scores(block)
                with k.when(turn >= first_page):
                    self._attend(block, holds_tree, next_page)

        with k.loop(self._query_count) as query:
            own = statistics.view(*self._row_and_head(query))
            own[PEAK] = self._peaks[query]
            own[TOTAL] = sum_lanes(k, self._totals.load((query, 0), LANES))

    def _start(self) -> None:
        k = self._k
        self._decays[0] = splat(0.0, _MOST_QUERIES)
        with k.loop(self._query_count) as query:
            row, head = self._row_and_head(query)
            self._positions[query] = last_seen(self._cache, self._places.view(row))
            self._offsets[query] = row * self._cache.query_width + head * self._cache.head_size
            self._peaks[query] = LOWEST
            self._totals[query, 0] = splat(0.0)

    def _attend(self, block: _Block, holds_tree: Expr, next_page: Expr) -> None:
        """Turns the block's scores into weights, and adds the weighted values: the text's, then the ancestors'."""
        k = self._k
        with k.when(holds_tree), self._each_ancestor(block) as (index, depth, offset):
            self._scores[index, offset] = self._path_scores[block.first + index, depth]
        self._raise_peaks(block)
        self._weigh(block)
        with k.when(holds_tree), self._each_ancestor(block) as (index, depth, offset):
            self._path_scores[block.first + index, depth] = self._scores[index, offset]
            self._scores[index, offset] = 0.0
        if self._codec.has_scales:
            self._scale_weights(block)
        cells = k.let(tirx.min(self._place(block.first + block.count - 1)[Place.SHARED] - block.page * PAGE, PAGE))
        self._by_size(block, lambda count: self._add_shared_values(block, count, cells, next_page))
        with k.when(holds_tree), self._each_ancestor(block) as (index, depth, _):
            self._add_ancestors_value(block.first + index, depth)

    # Queries and blocks

    def _row_and_head(self, query: Expr) -> tuple[Expr, Expr]:
        return tirx.truncdiv(query, self._cache.group), tirx.truncmod(query, self._cache.group)

    def _place(self, query: Expr) -> Array:
        return self._places.view(self._row_and_head(query)[0])

    def _head(self, array: Array, query: Expr) -> Array:
        return array.view(0, self._offsets[query], shape=(self._cache.head_size,))

    @contextmanager
    def _each_block(self, page: Expr) -> Iterator[_Block]:
        """Covers the queries, each time with the largest block that they fill."""
        k = self._k
        first = k.register(0)
        with k.repeat_while(first.live < self._query_count):
            left = k.let(self._query_count - first.value)
            count = constant(self._block_sizes[0], "int32")
            for size in self._block_sizes[1:]:
                count = select(left >= size, size, count)
            block = _Block(first.value, k.let(count), page)
            yield block
            first.value = block.first + block.count

    def _by_size(self, block: _Block, emit: Callable[[int], None]) -> None:
        """Emits code for each size of block. Only the two products need that, since they hold sums in registers."""
        for size in self._block_sizes:
            with self._k.when(equal(block.count, size)):
                emit(size)

    def _lanes(self, count: int) -> int:
        """A small block leaves registers for more lanes, without which each sum would wait for its last addition."""
        isa = self._k.isa
        room = (isa.attention_queries + 1) * isa.attention_lanes // (count + 1)
        return min(1 << (room.bit_length() - 1), PAGE)

    # The two products

    def _score(self, block: _Block, count: int, cells: Expr, next_page: Expr) -> None:
        """Computes Q K.T for at least the first `cells` of the page."""
        k = self._k
        lanes = self._lanes(count)
        keys = self._pages.keys(block.page)
        stream = _PageStream(k, self._codec, self._pages.keys(next_page), block, self._query_count, lanes)
        queries = [self._head(self._queries, block.first + index) for index in range(count)]
        with k.loop(0, cells, lanes) as cell:
            sums = [k.register(splat(0.0, lanes)) for _ in queries]
            for element in stream.steps(self._cache.head_size):
                key = k.let(self._codec.load_keys(keys, element, cell, lanes))
                for total, query in zip(sums, queries, strict=True):
                    total.value = fma(key, query[element], total.value)
            for index, total in enumerate(sums):
                self._scores[index, cell] = self._codec.scaled(keys, cell, total.value)

    def _add_shared_values(self, block: _Block, count: int, cells: Expr, next_page: Expr) -> None:
        """Rescales a block's results, and adds the weighted values of the first `cells`, which hold committed text."""
        k = self._k
        most_lanes = self._lanes(count)
        values = self._pages.values(block.page)
        stream = _PageStream(k, self._codec, self._pages.values(next_page), block, self._query_count, most_lanes)
        results = [self._head(self._result, block.first + index) for index in range(count)]
        for start, lanes in vectors(k, self._cache.head_size, most_lanes):
            sums = [k.register(splat(0.0, lanes)) for _ in results]
            with k.when(block.page > self._first_page):
                for index, (result, total) in enumerate(zip(results, sums, strict=True)):
                    total.value = result.load(start, lanes) * self._decays[index]
            for cell in stream.steps(cells):
                value = k.let(self._codec.load_values(values, cell, start, lanes))
                for index, total in enumerate(sums):
                    total.value = fma(value, self._scores[index, cell], total.value)
            for result, total in zip(results, sums, strict=True):
                result[start] = total.value

    # The softmax, in two passes so that the queries' long chains of dependent instructions overlap

    def _raise_peaks(self, block: _Block) -> None:
        """Caps and masks the scores, raises each query's peak, and finds the decay of what it has summed so far."""
        k = self._k
        window = self._cache.window
        cap = self._cap
        with k.loop(block.count) as index:
            query = block.first + index
            scores = self._scores.view(index)
            if cap:
                rewrite(k, scores, lambda score, _: soft_cap(k, score, cap))
            own_offset = k.let(self._positions[query] - block.page * PAGE)
            with k.when(own_offset < PAGE - 1):
                rewrite(k, scores, lambda score, start: select(iota(start) <= own_offset, score, LOWEST))
            if window:
                last_unseen = k.let(self._place(query)[self._cache.window_from] - window - block.page * PAGE)
                with k.when(last_unseen >= 0):
                    rewrite(k, scores, lambda score, start: select(iota(start) > last_unseen, score, LOWEST))
            highest = functools.reduce(tirx.max, (scores.load(start, LANES) for start in range(0, PAGE, LANES)))
            peak = k.let(tirx.max(max_lanes(k, highest), self._peaks[query]))
            self._decays[index] = self._peaks[query] - peak
            self._peaks[query] = peak
        self._decays[0] = exp(k, self._decays.load(0, _MOST_QUERIES))

    def _weigh(self, block: _Block) -> None:
        k = self._k
        with k.loop(block.count) as index:
            query = block.first + index
            peak = k.let(self._peaks[query])
            # A page may lie wholly before this query's window, and then nothing has raised the peak yet.
            shift = k.let(tirx.max(peak, like(LOWEST / 2, peak))) if self._cache.window else peak
            weights = []
            for start in range(0, PAGE, LANES):
                weights.append(exp(k, self._scores.load((index, start), LANES) - shift))
                self._scores[index, start] = weights[-1]
            total = functools.reduce(operator.add, weights)
            self._totals[query, 0] = fma(self._totals.load((query, 0), LANES), self._decays[index], total)

    def _scale_weights(self, block: _Block) -> None:
        values = self._pages.values(block.page)
        with self._k.loop(block.count) as index:
            for start in range(0, PAGE, LANES):
                weights = self._scores.load((index, start), LANES)
                self._scores[index, start] = self._codec.scaled(values, start, weights)

    # A draft node's ancestors

    def _keep_ancestors_scores(self, block: _Block) -> None:
        """Keeps the scores of those ancestors whose cells lie in the page."""
        k = self._k
        with k.loop(block.count) as index:
            place = self._place(block.first + index)
            with k.loop(place[Place.POSITION] + 1 - place[Place.SHARED]) as depth:
                cell = k.let(place[Place.PATH + depth])
                with k.when(equal(cell // PAGE, block.page)):
                    self._path_scores[block.first + index, depth] = self._scores[index, cell % PAGE]

    @contextmanager
    def _each_ancestor(self, block: _Block) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Loops over the ancestors whose positions fall in the page. Yields a query's index, a depth and an offset."""
        k = self._k
        page_start = block.page * PAGE
        with k.loop(block.count) as index:
            place = self._place(block.first + index)
            shared = k.let(place[Place.SHARED])
            end = tirx.min(place[Place.POSITION] + 1, page_start + PAGE)
            with k.loop(tirx.max(shared, page_start), end) as position:
                yield index, position - shared, position - page_start

    def _add_ancestors_value(self, query: Expr, depth: Expr) -> None:
        k = self._k
        result = self._head(self._result, query)
        cell = k.let(self._place(query)[Place.PATH + depth])
        values = self._pages.values(cell // PAGE)
        weight = k.let(self._codec.scaled(values, cell % PAGE, self._path_scores[query, depth]))
        for start, lanes in vectors(k, self._cache.head_size):
            value = self._codec.load_values(values, cell % PAGE, start, lanes)
            result[start] = fma(value, weight, result.load(start, lanes))


def _block_sizes(room: int, group: int) -> list[int]:
    """Returns the sizes that cover any number of rows, ascending. One row is one block, if it fits the registers."""
    unit = math.gcd(room, group)
    doublings = {unit << shift for shift in range(room.bit_length())}
    return sorted(size for size in {room, group, *doublings} if size <= room)
