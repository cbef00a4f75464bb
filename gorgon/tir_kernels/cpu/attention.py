"""FlashAttention (Dao et al., 2022) over a paged cache, with grouped queries (GQA) and a tree mask.

    result [rows, heads, size] = softmax(queries [rows, heads, size] @ K.T) @ V

A task is one K/V head of one tile of up to 64 rows, over one segment of the context. It reads each page once for all
its rows and grouped heads, and keeps an online softmax for each of those queries.

A draft node's ancestors lie in scattered cells, so their scores are computed first and slotted in at their positions.
Every query thus sums its keys in position order, page by page, exactly as plain decoding would.
With a sliding window, a tile starts at the page where its earliest row's window does; the pages before may be gone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from tvm import tirx

from gorgon.formats.state import MAX_DEPTH, PAGE, Place
from gorgon.tir_kernels.cpu.builder import CACHE_LINE, CpuBuilder
from gorgon.tir_kernels.cpu.kv_pages import HeadPages, declare_pages
from gorgon.tir_kernels.cpu.split_context import PEAK, TOTAL, Segmenting, Segments, seen_pages
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, equal, like, select
from gorgon.tir_kernels.dsl.maths import LOWEST, exp, fma, soft_cap
from gorgon.tir_kernels.dsl.vector import LANES, iota, max_lanes, splat, sum_lanes, vectors
from gorgon.tir_kernels.ops.attention import PagedAttention

_SEGMENTING = Segmenting()


def paged_attention(k: CpuBuilder, op: PagedAttention, segmenting: Segmenting = _SEGMENTING) -> None:
    s = k.state
    cache = op.cache
    layer = k.scalar("layer")
    queries = k.operand("queries")
    codec = declare_pages(k, cache)
    segments = Segments(k, cache, segmenting)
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

        first_seen, end_seen = seen_pages(k, places, rows, cache.window)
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
        self._places = places
        self._queries = queries
        self._result = result
        self._query_count = k.let(rows * op.cache.group)
        most_queries = PAGE * op.cache.group
        self._peaks = k.scratch("float32", most_queries)
        self._totals = k.scratch("float32", most_queries, LANES)
        self._path_scores = k.scratch("float32", most_queries, MAX_DEPTH)  # of each query's ancestors
        # These serve the block of queries that is in the registers.
        self._scores = k.scratch("float32", k.isa.attention_queries, PAGE)
        self._decays = k.scratch("float32", k.isa.attention_queries)

    def run(self, first_page: Expr, end_page: Expr, last_seen_page: Expr, statistics: Array) -> None:
        k = self._k
        with k.loop(self._query_count) as query:
            self._peaks[query] = LOWEST
            self._totals[query, 0] = splat(0.0)
            result = self._head(self._result, query)
            for start, lanes in vectors(k, self._cache.head_size):
                result[start] = splat(0.0, lanes)

        last = self._place(self._query_count - 1)
        has_draft = last[Place.POSITION] >= last[Place.SHARED]
        with k.when(has_draft, end_page * PAGE > last[Place.SHARED]):
            with k.loop(last[Place.SHARED] // PAGE, last[Place.CELL] // PAGE + 1) as page:
                self._each_block(lambda first, count: self._score_ancestors(page, first, count))

        with k.loop(first_page, end_page) as page:
            # This may lie past the segment, where this thread's next task is.
            next_page = k.let(tirx.min(page + 1, last_seen_page))
            self._each_block(lambda first, count: self._attend(page, next_page, first, count))

        with k.loop(self._query_count) as query:
            own = statistics.view(*self._row_and_head(query))
            own[PEAK] = self._peaks[query]
            own[TOTAL] = sum_lanes(k, self._totals.load((query, 0), LANES))

    def _row_and_head(self, query: Expr) -> tuple[Expr, Expr]:
        return tirx.truncdiv(query, self._cache.group), tirx.truncmod(query, self._cache.group)

    def _place(self, query: Expr) -> Array:
        return self._places.view(self._row_and_head(query)[0])

    def _head(self, array: Array, query: Expr) -> Array:
        row, head = self._row_and_head(query)
        return array.view(row, head * self._cache.head_size, shape=(self._cache.head_size,))

    def _each_block(self, visit: Callable[[Expr, int], None]) -> None:
        """Covers the queries with blocks that fit the registers: wide ones, then narrow ones that divide a group."""
        k = self._k
        room = k.isa.attention_queries
        narrow = max(size for size in range(1, room + 1) if self._cache.group % size == 0)
        wide = room - room % narrow
        in_wide_blocks = k.let(self._query_count - self._query_count % wide)
        with k.loop(0, in_wide_blocks, wide) as first:
            visit(first, wide)
        if narrow < wide:
            with k.loop(in_wide_blocks, self._query_count, narrow) as first:
                visit(first, narrow)

    def _prefetch(self, array: Array, start: Index, count: int) -> None:
        """Fetches as many elements as the caller consumes, so that memory streams at an even pace."""
        for offset in range(0, count, CACHE_LINE // np.dtype(array.dtype).itemsize):
            self._k.prefetch(array, start + offset)

    @contextmanager
    def _ancestors_in(self, page: Expr, place: Array) -> Iterator[tuple[Expr, Expr]]:
        """Loops over the ancestors whose positions fall in `page`, and yields each one's depth and its offset there."""
        shared = self._k.let(place[Place.SHARED])
        end = tirx.min(place[Place.POSITION] + 1, (page + 1) * PAGE)
        with self._k.loop(tirx.max(shared, page * PAGE), end) as position:
            yield position - shared, position - page * PAGE

    def _score(self, page: Expr, first: Expr, count: int, next_keys: Array | None = None) -> None:
        """Computes Q K.T for a block of queries and every cell of a page."""
        k = self._k
        size = self._cache.head_size
        lanes = k.isa.attention_lanes
        keys = self._pages.keys(page)
        queries = [self._head(self._queries, first + index) for index in range(count)]
        with k.loop(0, PAGE, lanes) as cell:
            sums = [k.register(splat(0.0, lanes)) for _ in queries]
            with k.loop(size) as element:
                if next_keys:
                    self._prefetch(next_keys, cell * size + element * lanes, lanes)
                key = k.let(self._pages.codec.load_keys(keys, element, cell, lanes))
                for total, query in zip(sums, queries, strict=True):
                    total.value = fma(key, query[element], total.value)
            for index, total in enumerate(sums):
                self._scores[index, cell] = total.value

    def _score_ancestors(self, page: Expr, first: Expr, count: int) -> None:
        """Keeps the scores of those ancestors whose cells lie in `page`."""
        k = self._k
        self._score(page, first, count)
        with k.loop(count) as index:
            place = self._place(first + index)
            with k.loop(place[Place.POSITION] + 1 - place[Place.SHARED]) as depth:
                cell = k.let(place[Place.PATH + depth])
                with k.when(equal(cell // PAGE, page)):
                    self._path_scores[first + index, depth] = self._scores[index, cell % PAGE]

    def _attend(self, page: Expr, next_page: Expr, first: Expr, count: int) -> None:
        self._score(page, first, count, self._pages.keys(next_page))
        with self._k.loop(count) as index:
            self._softmax_step(page, first + index, index)
        self._add_shared_values(page, first, count, self._pages.values(next_page))
        with self._k.loop(first, first + count) as query:
            self._add_ancestors_values(page, query)

    def _softmax_step(self, page: Expr, query: Expr, index: Expr) -> None:
        """Turns a query's scores into weights. Those of its ancestors go back to `_path_scores`."""
        k = self._k
        window = self._cache.window
        place = self._place(query)
        scores = self._scores.view(index)
        with self._ancestors_in(page, place) as (depth, offset):
            scores[offset] = self._path_scores[query, depth]

        own_offset = k.let(place[Place.POSITION] - page * PAGE)
        capped = soft_cap(k, scores.load(0, PAGE), self._cap) if self._cap else scores.load(0, PAGE)
        masked = k.let(select(iota(0, PAGE) <= own_offset, capped, LOWEST))
        if window:
            masked = k.let(select(iota(0, PAGE) > own_offset - window, masked, LOWEST))
        peak = k.let(tirx.max(max_lanes(k, masked), self._peaks[query]))
        decay = exp(k, self._peaks[query] - peak)
        # A page may lie wholly before this query's window, and then nothing has raised the peak yet.
        shift = tirx.max(peak, like(LOWEST / 2, peak)) if window else peak
        scores[0] = exp(k, masked - shift)

        total = scores.load(0, LANES)
        for start in range(LANES, PAGE, LANES):
            total = total + scores.load(start, LANES)
        self._totals[query, 0] = fma(self._totals.load((query, 0), LANES), decay, total)
        self._peaks[query] = peak
        self._decays[index] = decay
        with self._ancestors_in(page, place) as (depth, offset):
            self._path_scores[query, depth] = scores[offset]
            scores[offset] = 0.0

    def _add_shared_values(self, page: Expr, first: Expr, count: int, next_values: Array) -> None:
        """Rescales a block's results, and adds the weighted values of the page's cells that hold committed text."""
        k = self._k
        values = self._pages.values(page)
        results = [self._head(self._result, first + index) for index in range(count)]
        cells = k.let(tirx.min(self._place(first + count - 1)[Place.SHARED] - page * PAGE, PAGE))
        for start, lanes in vectors(k, self._cache.head_size, k.isa.attention_lanes):
            sums = [k.register(result.load(start, lanes) * self._decays[index]) for index, result in enumerate(results)]
            with k.loop(cells) as cell:
                self._prefetch(next_values, start * PAGE + cell * lanes, lanes)
                value = k.let(self._pages.codec.load_values(values, cell, start, lanes))
                for index, total in enumerate(sums):
                    total.value = fma(value, self._scores[index, cell], total.value)
            for result, total in zip(results, sums, strict=True):
                result[start] = total.value

    def _add_ancestors_values(self, page: Expr, query: Expr) -> None:
        k = self._k
        place = self._place(query)
        result = self._head(self._result, query)
        with self._ancestors_in(page, place) as (depth, _):
            cell = k.let(place[Place.PATH + depth])
            values = self._pages.values(cell // PAGE)
            for start, lanes in vectors(k, self._cache.head_size):
                value = self._pages.codec.load_values(values, cell % PAGE, start, lanes)
                result[start] = fma(value, self._path_scores[query, depth], result.load(start, lanes))
