"""Paged attention under a tree mask.

A task is one K/V head of one tile over one segment of the context. It visits each page once, for all rows and grouped
heads, with a running softmax.
A draft node's ancestors lie in scattered cells, so their scores are computed first and slotted in at their positions.
Every query thus sums its keys in position order, page by page, exactly as plain decoding would.
With a window, a tile starts at the page where its earliest row's window does; the pages before may be gone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH, PAGE, Capacity, Place
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.kv_cache import CacheShape, Pages, page_pool
from gorgon.tir_kernels.cpu.segments import DEFAULT_SPLIT, PEAK, TOTAL, Segments, Split, seen_pages
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import (
    LANES,
    LOWEST,
    equal,
    exp,
    fma,
    iota,
    like,
    max_lanes,
    prefetch,
    select,
    soft_cap,
    splat,
    sum_lanes,
    vectors,
)


def attention(
    isa: Isa, capacity: Capacity, shape: CacheShape, cap: float | None = None, split: Split = DEFAULT_SPLIT
) -> Kernel:
    """`cap` soft-caps the scores. Only the first output is a result."""
    k = Builder(f"attention_{shape.heads}x{shape.head_size}")
    s, rows, layer = State(k, capacity), k.scalar("rows"), k.scalar("layer")
    queries = k.tensor("queries", "float32", (rows, shape.heads * shape.head_size))
    pool = page_pool(k, shape)
    segments = Segments(k, capacity, shape, split, s.row_place, rows)
    with segments.waves() as (first_segment, count), k.parallel(shape.kv_heads * s.tile_count[0] * count) as task:
        # Head-major, so that each thread gets a like share of a prompt's cheap early and dear late tiles.
        index, rest = k.let(task % count), k.let(task // count)
        tile, kv_head = k.let(rest % s.tile_count[0]), k.let(rest // s.tile_count[0])
        row, head = k.let(s.tile_start[tile]), k.let(kv_head * shape.group)
        places, height = s.row_place.window(row, shape=s.row_place.shape), k.let(s.tile_start[tile + 1] - row)
        start, seen_end = seen_pages(k, places, height, shape.window)
        page = k.let((first_segment + index) * split.pages)
        start, end = k.let(tirx.max(start, page)), k.let(tirx.min(seen_end, page + split.pages))
        with k.when(start < end):
            part, pages = segments.part(index), Pages(pool, s, shape, places[0, Place.SLOT], layer, kv_head)
            own = [array.window(row, head * shape.head_size, shape=array.shape) for array in (queries, part.values)]
            scales = part.scales.window(row, head, shape=part.scales.shape)
            _Tile(k, isa, shape, cap, pages, places, height, own[0], own[1]).run(start, end, seen_end - 1, scales)
    return k.finish()


class _Tile:
    def __init__(
        self,
        k: Builder,
        isa: Isa,
        shape: CacheShape,
        cap: float | None,
        pages: Pages,
        places: Array,
        rows: Expr,
        queries: Array,
        result: Array,
    ) -> None:
        self.k, self.isa, self.shape, self.cap, self.pages, self.places = k, isa, shape, cap, pages, places
        self.queries, self.result, self.count = queries, result, k.let(rows * shape.group)
        most = PAGE * shape.group
        self.peaks, self.totals = k.scratch("float32", most), k.scratch("float32", most, LANES)
        self.path_scores = k.scratch("float32", most, MAX_DEPTH)
        self.scores = k.scratch("float32", isa.attention_queries, PAGE)
        self.decays = k.scratch("float32", isa.attention_queries)

    def run(self, first_page: Expr, end_page: Expr, last_seen: Expr, scales: Array) -> None:
        k = self.k
        with k.loop(self.count) as query:
            self.peaks[query] = LOWEST
            self.totals[query, 0] = splat(0.0)
            result = self._head(self.result, query)
            for start, lanes in vectors(k, self.shape.head_size):
                result[start] = splat(0.0, lanes)

        last = self._place(self.count - 1)
        with k.when(last[Place.POSITION] >= last[Place.SHARED], end_page * PAGE > last[Place.SHARED]):
            with k.loop(last[Place.SHARED] // PAGE, last[Place.CELL] // PAGE + 1) as page:
                self._for_blocks(lambda first, count: self._score_paths(page, first, count))

        with k.loop(first_page, end_page) as page:
            upcoming = k.let(tirx.min(page + 1, last_seen))  # past the segment too, as this thread's next task is there
            self._for_blocks(lambda first, count: self._attend(page, upcoming, first, count))

        with k.loop(self.count) as query:
            own = scales.window(tirx.truncdiv(query, self.shape.group), tirx.truncmod(query, self.shape.group))
            own[PEAK], own[TOTAL] = self.peaks[query], sum_lanes(k, self.totals.load((query, 0), LANES))

    def _place(self, query: Expr) -> Array:
        return self.places.window(tirx.truncdiv(query, self.shape.group))

    def _head(self, array: Array, query: Expr) -> Array:
        row, member = tirx.truncdiv(query, self.shape.group), tirx.truncmod(query, self.shape.group)
        return array.window(row, member * self.shape.head_size, shape=(self.shape.head_size,))

    def _for_blocks(self, visit: Callable[[Expr, int], None]) -> None:
        """Covers the queries with blocks that fit the registers."""
        room = self.isa.attention_queries
        narrow = max(size for size in range(1, room + 1) if self.shape.group % size == 0)
        wide = room - room % narrow
        whole = self.k.let(self.count - self.count % wide)
        with self.k.loop(0, whole, wide) as first:
            visit(first, wide)
        if narrow < wide:
            with self.k.loop(whole, self.count, narrow) as first:
                visit(first, narrow)

    def _prefetch(self, array: Array, start: Expr, count: int) -> None:
        """As many elements as the caller consumes, so that memory streams at an even pace."""
        for offset in range(0, count, 32 if array.dtype == "float16" else 16):
            prefetch(self.k, array, 0, start + offset)

    @contextmanager
    def _path_in_page(self, place: Array, page: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Visits the ancestors whose positions fall in `page`, as (index in the path, offset in the page)."""
        shared = self.k.let(place[Place.SHARED])
        end = tirx.min(place[Place.POSITION] + 1, (page + 1) * PAGE)
        with self.k.loop(tirx.max(shared, page * PAGE), end) as position:
            yield position - shared, position - page * PAGE

    def _score(self, page: Expr, first: Expr, count: int, upcoming: Array | None = None) -> None:
        k, lanes, keys = self.k, self.isa.attention_lanes, self.pages.keys(page)
        queries = [self._head(self.queries, first + index) for index in range(count)]
        with k.loop(0, PAGE, lanes) as cell:
            sums = [k.register(splat(0.0, lanes)) for _ in queries]
            with k.loop(self.shape.head_size) as element:
                if upcoming:
                    self._prefetch(upcoming, cell * self.shape.head_size + element * lanes, lanes)
                key = k.let(self.isa.to_float(k, keys.load((element, cell), lanes)))
                for total, query in zip(sums, queries, strict=True):
                    total.value = fma(key, query[element], total.value)
            for index, total in enumerate(sums):
                self.scores[index, cell] = total.value

    def _score_paths(self, page: Expr, first: Expr, count: int) -> None:
        k = self.k
        self._score(page, first, count)
        with k.loop(count) as index:
            place = self._place(first + index)
            with k.loop(place[Place.POSITION] + 1 - place[Place.SHARED]) as step:
                cell = k.let(place[Place.PATH + step])
                with k.when(equal(cell // PAGE, page)):
                    self.path_scores[first + index, step] = self.scores[index, cell % PAGE]

    def _attend(self, page: Expr, upcoming: Expr, first: Expr, count: int) -> None:
        k = self.k
        self._score(page, first, count, self.pages.keys(upcoming))
        with k.loop(count) as index:
            self._soften(page, first + index, index)
        self._mix_shared(page, first, count, self.pages.values(upcoming))
        with k.loop(first, first + count) as query:
            place, result = self._place(query), self._head(self.result, query)
            with self._path_in_page(place, page) as (step, _):
                cell = k.let(place[Place.PATH + step])
                values = self.pages.values(cell // PAGE)
                for start, lanes in vectors(k, self.shape.head_size):
                    value = self.isa.to_float(k, values.load((cell % PAGE, start), lanes))
                    result[start] = fma(value, self.path_scores[query, step], result.load(start, lanes))

    def _soften(self, page: Expr, query: Expr, index: Expr) -> None:
        """Turns a query's scores into weights. Those of its ancestors go back to `path_scores`."""
        k, place, scores = self.k, self._place(query), self.scores.window(index)
        with self._path_in_page(place, page) as (step, offset):
            scores[offset] = self.path_scores[query, step]
        visible, window = k.let(place[Place.POSITION] - page * PAGE), self.shape.window
        capped = soft_cap(k, scores.load(0, PAGE), self.cap) if self.cap else scores.load(0, PAGE)
        masked = k.let(select(iota(0, PAGE) <= visible, capped, LOWEST))
        if window:
            masked = k.let(select(iota(0, PAGE) > visible - window, masked, LOWEST))
        peak = k.let(tirx.max(max_lanes(k, masked), self.peaks[query]))
        decay = exp(k, self.peaks[query] - peak)
        # A page may lie wholly before this query's window, and then nothing has raised the peak yet.
        scores[0] = exp(k, masked - (tirx.max(peak, like(LOWEST / 2, peak)) if window else peak))
        total = scores.load(0, LANES)
        for start in range(LANES, PAGE, LANES):
            total = total + scores.load(start, LANES)
        self.totals[query, 0] = fma(self.totals.load((query, 0), LANES), decay, total)
        self.peaks[query], self.decays[index] = peak, decay
        with self._path_in_page(place, page) as (step, offset):
            self.path_scores[query, step] = scores[offset]
            scores[offset] = 0.0

    def _mix_shared(self, page: Expr, first: Expr, count: int, upcoming: Array) -> None:
        k, values = self.k, self.pages.values(page)
        results = [self._head(self.result, first + index) for index in range(count)]
        cells = k.let(tirx.min(self._place(first + count - 1)[Place.SHARED] - page * PAGE, PAGE))
        for start, lanes in vectors(k, self.shape.head_size, self.isa.attention_lanes):
            sums = [k.register(result.load(start, lanes) * self.decays[index]) for index, result in enumerate(results)]
            with k.loop(cells) as cell:
                self._prefetch(upcoming, start * PAGE + cell * lanes, lanes)
                value = k.let(self.isa.to_float(k, values.load((cell, start), lanes)))
                for index, total in enumerate(sums):
                    total.value = fma(value, self.scores[index, cell], total.value)
            for result, total in zip(results, sums, strict=True):
                result[start] = total.value
