"""Paged attention under a tree mask, on tensor cores.

A block takes 64 queries of one tile and one K/V head, rows and grouped heads alike, and streams their keys and values
through shared memory once. When that makes too few blocks, they also split the context, and a second launch merges
their parts. A draft node's ancestors lie within 64 cells of the shared text, so its mask is one word.
"""

import operator

from tvm import tirx

from gorgon.formats.state import PAGE, Place
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder, block_size
from gorgon.tir_kernels.cuda.kv_cache import page_pool
from gorgon.tir_kernels.cuda.layout import cell_size
from gorgon.tir_kernels.cuda.scalars import LOG2_E, exp2, saturated_halves
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, cast, equal, select
from gorgon.tir_kernels.dsl.maths import LOWEST, soft_cap
from gorgon.tir_kernels.ops.attention import CacheShape, PagedAttention

_WARPS, _WARP_QUERIES = 4, 16
_QUERIES = _WARPS * _WARP_QUERIES
_MOST_SPLITS = WARP
PEAK, TOTAL = range(2)


def paged_attention(k: GpuBuilder, op: PagedAttention) -> None:
    shape = op.cache
    cap = op.cap
    s, rows, layer = k.state, k.scalar("rows"), k.scalar("layer")
    size, group = shape.head_size, shape.group
    queries, pool = k.tensor("queries", "float32", ("rows", shape.heads, size)), page_pool(k, shape)
    result = k.tensor("result", "float32", ("rows", shape.heads * size), output=True)

    def splits(rows: int, sequences: int) -> int:
        busy = max(min(sequences, rows), ceil_div(rows * group, _QUERIES)) * shape.kv_heads
        pages = ceil_div(min(shape.window or k.capacity.context, k.capacity.context), PAGE)
        return max(min(3 * k.architecture.processors // busy, pages, _MOST_SPLITS), 1)

    def grid(rows: int, sequences: int) -> tuple[int, ...]:
        shares, tiles = ceil_div(min(rows, PAGE) * group, _QUERIES), min(sequences + (rows - 1) // PAGE, rows)
        return shares * shape.kv_heads, tiles, splits(rows, sequences), splits(rows, sequences)

    lines = max(splits(count, 1) * count * (splits(count, 1) > 1) for count in k.bounds("rows"))
    parts, scales = (k.workspace("float32", lines, shape.heads, width) for width in (size, 2))  # by row, then split

    with k.launch(grid, _WARPS * WARP), k.when(k.block[1] < s.tile_count[0]):
        tile = k.let(s.tile_count[0] - 1 - k.block[1])  # the longest rows of a prompt go first
        kv_head, first_query = k.let(k.block[0] % shape.kv_heads), k.let(k.block[0] // shape.kv_heads * _QUERIES)
        first_row = k.let(s.tile_start[tile])
        count = k.let((s.tile_start[tile + 1] - first_row) * group)
        with k.when(first_query < count):
            own = [k.let(first_query + k.warp * _WARP_QUERIES + (k.lane >> 2) + 8 * index) for index in (0, 1)]
            kept = [k.let(tirx.min(query, count - 1)) for query in own]
            places = [(k.let(first_row + query // group), k.let(kv_head * group + query % group)) for query in kept]
            table = getattr(s, shape.table).view(s.row_place[first_row, Place.SLOT])
            views = [_View(k, s.row_place.view(row), shape.window) for row, _ in places]
            softmax = _Softmax(k, shape, cap, [queries.view(*place) for place in places], views)
            softmax.run(
                pool.view(0, layer, kv_head, shape=pool.shape), table, first_query + k.warp * _WARP_QUERIES < count
            )
            for index, (query, (row, head)) in enumerate(zip(own, places, strict=True)):
                total = k.across_lanes(softmax.totals[index].value, operator.add, 4)
                with k.when(query < count):
                    with k.when(k.setting < 2):
                        softmax.store(index, result.view(row, head * size, shape=(size,)), k.let(1.0 / total))
                    with k.otherwise():
                        line = k.let(row * k.setting + k.block[2])
                        scales[line, head, PEAK], scales[line, head, TOTAL] = softmax.peaks[index].value, total
                        with k.when(total > 0.0):
                            softmax.store(index, parts.view(line, head), 1.0)

    def merging(rows: int, sequences: int) -> tuple[int, ...] | None:
        return (shape.heads, rows, 1, splits(rows, sequences)) if splits(rows, sequences) > 1 else None

    with k.launch(merging, block_size(size)), k.when(k.block[1] < rows):
        head, row = k.block[:2]
        first_line = k.let(row * k.setting)
        mine = scales.view(first_line + tirx.min(k.lane, k.setting - 1), head)
        peak, total = k.let(mine[PEAK]), k.let(select(k.lane < k.setting, mine[TOTAL], 0.0))
        weight = k.let(select(total > 0.0, exp2(k, peak - k.across_lanes(peak, tirx.max)), 0.0))
        weight = k.let(weight / k.across_lanes(weight * total, operator.add))
        element, merged = k.let(tirx.min(k.thread, size - 1)), k.register(0.0, "float32")
        weights = [k.from_lane(weight, part) for part in range(_MOST_SPLITS)]
        values = [
            tirx.if_then_else(w > 0.0, parts[first_line + part, head, element], 0.0) for part, w in enumerate(weights)
        ]
        for share, value in zip(weights, [k.let(value) for value in values], strict=True):
            merged.value = merged.value + share * value
        with k.when(k.thread < size):
            result[row, head * size + element] = merged.value


class _View:
    """The cells that a row sees."""

    def __init__(self, k: GpuBuilder, place: Array, window: int) -> None:
        self._k, self.shared, position = k, k.let(place[Place.SHARED]), k.let(place[Place.POSITION])
        self.first = k.let(tirx.max(position - (window - 1), 0) if window else tirx.const(0, "int32"))
        self.last = k.let(tirx.max(position, place[Place.CELL]))
        path = k.register(0, "uint64")
        with k.loop(tirx.max(self.first - self.shared, 0), position + 1 - self.shared) as step:
            path.value = path.value | _ONE << cast(place[Place.PATH + step] - self.shared, "uint64")
        self._path = path.value

    def mask(self, start: Expr) -> Expr:
        """A bit for each cell from `start` on."""
        k = self._k
        gap = k.let(self.shared - start)
        distance = cast(tirx.min(tirx.max(gap, 0 - gap), 63), "uint64")
        path = tirx.Select(gap >= 0, self._path << distance, self._path >> distance)
        path = tirx.Select(tirx.all(gap > -64, gap < 64), path, _ONE - _ONE)
        return k.let(_below(gap) & ~_below(k.let(self.first - start)) | path)


_ONE = tirx.const(1, "uint64")


def _below(count: Expr) -> Expr:
    some = (_ONE << cast(tirx.min(tirx.max(count, 0), 63), "uint64")) - _ONE
    return tirx.Select(count > 63, tirx.const(2**64 - 1, "uint64"), some)


class _Softmax:
    """A running softmax in base 2. Lane 4 g + t serves the warp's queries g and g + 8."""

    def __init__(
        self, k: GpuBuilder, shape: CacheShape, cap: float | None, queries: list[Array], views: list[_View]
    ) -> None:
        self._k, self._cap, self._views, self._size = k, cap, views, cell_size(shape)
        self._cells = PAGE if self._size <= 128 else PAGE // 2  # in a stage
        self._column = k.let((k.lane & 3) * 2)

        def pair(query: Array, start: int) -> Expr:
            places = [self._column + start + odd for odd in (0, 1)]
            if start + 8 <= shape.head_size:
                return saturated_halves(k, *(query[at] for at in places))
            return saturated_halves(k, *(tirx.if_then_else(at < shape.head_size, query[at], 0.0) for at in places))

        self._queries = [
            [pair(query, start + offset) for offset in (0, 8) for query in queries]
            for start in range(0, self._size, 16)
        ]
        self._mixed = [[k.register(0.0, "float32") for _ in range(4)] for _ in range(self._size // 8)]
        self.peaks = [k.register(LOWEST / 2, "float32") for _ in range(2)]  # above any masked score
        self.totals = [k.register(0.0, "float32") for _ in range(2)]

    def run(self, pool: Array, table: Array, has_queries: Expr) -> None:
        k, cells, views = self._k, self._cells, self._views
        # The padding of a line puts consecutive cells in different banks.
        stages = k.shared("int32", 2, 2, cells, self._size // 2 + 4)
        first = k.all_reduce(tirx.min(views[0].first, views[1].first), tirx.min) // cells
        end = k.let(k.all_reduce(tirx.max(views[0].last, views[1].last), tirx.max) // cells + 1)
        share = k.let(tirx.truncdiv(end - first + k.setting - 1, k.setting))
        first = k.let(first + k.block[2] * share)
        end = k.let(tirx.min(end, first + share))

        def fetch(run: Expr) -> None:
            with k.when(run < end):
                source = pool.view(table[run * cells // PAGE], 0, 0, 0, run * cells % PAGE, shape=pool.shape[3:])
                target, pieces = stages.view(run & 1), self._size // 8
                for start in range(0, cells * pieces, k.thread_count):
                    cell, word = k.let((k.thread + start) // pieces), k.let((k.thread + start) % pieces * 4)
                    with k.when(cell < cells if start + k.thread_count > cells * pieces else True):
                        for side in (0, 1):
                            k.copy_async(target.address(side, cell, word), source.address(side, cell, word))
            ptx.commit_copies(k)

        fetch(first)
        with k.loop(first, end) as run:
            ptx.await_copies(0)(k)
            k.barrier()
            fetch(k.let(run + 1))
            with k.when(has_queries):
                stage = stages.view(run & 1)
                self._mix(self._soften(self._score(stage.view(0)), k.let(run * cells)), stage.view(1))

    def store(self, index: int, target: Array, factor: Expr) -> None:
        [size] = target.shape
        for tile, sums in enumerate(self._mixed):
            for odd in (0, 1):
                element = self._column + 8 * tile + odd
                with self._k.when(element < size if 8 * tile + 8 > size else True):
                    target[element] = sums[2 * index + odd].value * factor

    def _score(self, keys: Array) -> list[list[Expr]]:
        """For each eight cells: two of the first query, then two of the second."""
        k = self._k
        scores = [[k.register(0.0, "float32") for _ in range(4)] for _ in range(self._cells // 8)]
        own = keys.view((k.lane & 7) + (k.lane >> 4) * 8, (k.lane & 8) >> 1, shape=keys.shape)
        for step, query in enumerate(self._queries):
            for tile in range(0, len(scores), 2):
                held = ptx.load_matrices(k, own.address(8 * tile, 8 * step))
                ptx.mma(k, *scores[tile], *query, *held[:2])
                ptx.mma(k, *scores[tile + 1], *query, *held[2:])
        return [[score.value for score in tile] for tile in scores]

    def _soften(self, scores: list[list[Expr]], start: Expr) -> list[list[Expr]]:
        """The weights as pairs of halves, by query and then by eight cells."""
        k, weights = self._k, []
        for index, view in enumerate(self._views):
            own = [score for tile in scores for score in tile[2 * index : 2 * index + 2]]
            own = [k.register((soft_cap(k, score, self._cap) if self._cap else score) * LOG2_E) for score in own]
            with k.when(tirx.any(start < view.first, start + self._cells > view.shared)):
                mask = k.let(view.mask(start) >> cast(self._column, "uint64"))
                for at, score in enumerate(own):
                    hidden = equal(mask & tirx.const(1 << at // 2 * 8 + at % 2, "uint64"), _ONE - _ONE)
                    score.value = select(hidden, LOWEST, score.value)
            peak = self.peaks[index].value
            for score in own:
                peak = k.let(tirx.max(peak, score.value))
            peak = k.across_lanes(peak, tirx.max, 4)
            decay, shares = exp2(k, self.peaks[index].value - peak), [exp2(k, score.value - peak) for score in own]
            self.peaks[index].value, self.totals[index].value = peak, sum(shares, self.totals[index].value * decay)
            for total in (total for tile in self._mixed for total in tile[2 * index : 2 * index + 2]):
                total.value = total.value * decay
            weights.append([ptx.to_halves(k, *shares[at : at + 2])[0] for at in range(0, len(shares), 2)])
        return weights

    def _mix(self, weights: list[list[Expr]], values: Array) -> None:
        k = self._k
        own = values.view(k.lane & 15, (k.lane >> 4) * 4, shape=values.shape)
        for step in range(self._cells // 16):
            left = [query[2 * step + offset] for offset in (0, 1) for query in weights]
            for tile in range(0, len(self._mixed), 2):
                held = ptx.load_transposed(k, own.address(16 * step, 4 * tile))
                ptx.mma(k, *self._mixed[tile], *left, *held[:2])
                ptx.mma(k, *self._mixed[tile + 1], *left, *held[2:])
