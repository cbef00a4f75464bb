"""Paged attention under a tree mask, on tensor cores."""

from tvm import tirx

from gorgon.formats.state import PAGE, Place
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.kv_pages import TensorCoreKvCodec
from gorgon.tir_kernels.cuda.online_softmax import WARP_QUERIES, OnlineSoftmax
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.gpu.attention_tail import finish_attention
from gorgon.tir_kernels.gpu.kv_pages import KEYS, VALUES, head_slices
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.split_context import ContextSplits, RunningSoftmax, Span
from gorgon.tir_kernels.ops.attention import PagedAttention

_WARPS = 4
_NO_STEP = 2**30


def paged_attention(k: CudaBuilder, op: PagedAttention) -> None:
    """FlashAttention-2 (Dao, 2023) with GQA: result [rows, heads, size] = softmax(queries @ K.T, masked) @ V.

    A tile is up to 64 rows of one sequence. For one K/V head, each of its rows has a query for each head of the group,
    and a block takes 64 of those queries, rows and heads alike. They all read the same pages, which so pass through
    shared memory once. When that makes too few blocks, as in decoding, they also divide the splits along z.
    With heads larger than 256, a block's warps divide the values of the same 16 queries.

    This launch covers the committed text. A second one adds each row's tail, and so its path in the tree.
    """
    s = k.state
    cache = op.cache
    rows = k.scalar("rows")
    layer = k.scalar("layer")
    queries = k.operand("queries").reshape(rows, cache.heads, cache.head_size)
    codec = k.kv_codec(cache)
    slices = head_slices(cache)
    block_queries = _WARPS // slices * WARP_QUERIES
    splits = ContextSplits(k, cache, block_queries)

    def grid(rows: int, sequences: int) -> Grid:
        blocks_per_head = ceil_div(min(rows, PAGE) * cache.group, block_queries)
        tiles = min(sequences + (rows - 1) // PAGE, rows)
        blocks = splits.blocks(rows, sequences)
        return Grid(blocks_per_head * cache.kv_heads, tiles, blocks, split_count=blocks)

    with k.launch(["rows", "sequences"], grid, _WARPS * WARP, starts_early=True):
        tile = k.let(tirx.max(s.tile_count[0] - 1 - k.block_y, 0))  # a prompt's last rows see the most, so start first
        kv_head = k.let(k.block_x % cache.kv_heads)
        block_start = k.let(k.block_x // cache.kv_heads * block_queries)
        first_row = k.let(s.tile_start[tile])
        query_count = k.let((s.tile_start[tile + 1] - first_row) * cache.group)
        with k.when(k.block_y < s.tile_count[0], block_start < query_count):
            warp_start = block_start + k.warp // slices * WARP_QUERIES
            lane_queries = [k.let(warp_start + (k.lane >> 2) + offset) for offset in (0, WARP_QUERIES // 2)]
            places = []
            for query in lane_queries:
                existing = k.let(tirx.min(query, query_count - 1))  # one past the last repeats that, and stores nothing
                row = k.let(first_row + existing // cache.group)
                head = k.let(kv_head * cache.group + existing % cache.group)
                places.append((row, head))
            spans = [splits.span(s.row_place.view(row)) for row, _ in places]
            page_table = getattr(s, cache.table).view(s.row_place[first_row, Place.SLOT])
            pages = codec.pages.view(0, layer, kv_head, shape=codec.pages.shape)
            stream = _CellStream(k, codec, splits, pages, page_table, spans)
            with k.when(tirx.any(stream.upcoming.value < _NO_STEP, k.block_z < 1)):
                k.await_inputs()
            stream.fetch()
            warp_has_queries = warp_start < query_count
            softmax = OnlineSoftmax(k, codec, op.cap, spans, slices)
            with k.when(warp_has_queries, stream.upcoming.value < _NO_STEP):
                softmax.load_queries([queries.view(*place) for place in places])
            merged = [RunningSoftmax(k, len(softmax.elements)) for _ in places]

            with k.repeat_while(stream.upcoming.live < _NO_STEP):
                split = k.let(stream.upcoming.value % splits.count)
                with k.loop(stream.upcoming.value, stream.end_step, splits.count) as step:
                    stage = stream.advance(split)
                    with k.when(warp_has_queries):
                        softmax.attend(stage.view(KEYS), stage.view(VALUES), k.let(step * splits.cells))
                with k.when(warp_has_queries):
                    for index, place in enumerate(places):
                        partial = softmax.take(index)
                        with k.when(k.split_count < 2):
                            merged[index].add(partial)
                        with k.otherwise(), k.when(lane_queries[index] < query_count):
                            splits.store(*place, split, partial, softmax.elements)
            for index, place in enumerate(places):
                with k.when(k.split_count < 2, lane_queries[index] < query_count):
                    splits.store(*place, 0, merged[index].partial, softmax.elements)
        with k.otherwise(), k.when(k.block_z < 1):
            k.await_inputs()

    finish_attention(k, op, codec, splits, queries)


class _CellStream:
    """Streams the cells that any of the block's queries sees through two stages, one of its splits after another.

    `pages` starts at the block's layer and K/V head. Making one reads nothing that the last launch wrote.
    """

    def __init__(
        self,
        k: CudaBuilder,
        codec: TensorCoreKvCodec,
        splits: ContextSplits,
        pages: Array,
        page_table: Array,
        spans: list[Span],
    ) -> None:
        self._k = k
        self._codec = codec
        self._splits = splits
        self._pages = pages
        self._page_table = page_table
        self._stages = k.shared("int32", 2, 2, splits.cells, codec.stage_line_words)  # [stage][keys, values]
        self._next_stage = k.register(0)
        first = k.all_reduce(tirx.min(spans[0].first, spans[1].first), tirx.min)
        end = k.all_reduce(tirx.max(spans[0].end, spans[1].end), tirx.max)
        self._first_step, self.end_step = splits.steps(Span(first, end))
        self.upcoming = k.register(_NO_STEP)  # the step that is fetched next, or is on its way
        self._seek(k.block_z)
        with k.when(self.upcoming.value < _NO_STEP, k.thread < 2):
            k.prefetch(self._source().view(k.thread), splits.cells * codec.cell_words)

    def fetch(self) -> None:
        k = self._k
        with k.when(self.upcoming.value < _NO_STEP):
            self._codec.fetch(self._stages.view(self._next_stage.value), self._source())
        k.commit_copies()

    def advance(self, split: Expr) -> Array:
        """Waits for the upcoming step, which is of that split, and returns its float16. The next one is fetched."""
        k = self._k
        k.await_copies()
        k.barrier()
        stage = self._stages.view(self._next_stage.value)
        self._next_stage.value = self._next_stage.value ^ 1
        self.upcoming.value = self.upcoming.value + self._splits.count
        with k.when(self.upcoming.value >= self.end_step):
            self._seek(split + k.split_count)
        self.fetch()
        return self._codec.halves(stage)

    def _seek(self, first_split: Expr) -> None:
        """Goes to the first step of the block's next split that has any."""
        k = self._k
        split = k.register(first_split)
        self.upcoming.value = _NO_STEP
        splits = k.let(tirx.min(self.end_step, self._splits.count))
        with k.repeat_while(tirx.all(split.live < splits, self.upcoming.live >= _NO_STEP)):
            step = k.let(self._splits.first_step_of(split.value, self._first_step))
            self.upcoming.value = select(step < self.end_step, step, _NO_STEP)
            split.value = split.value + k.split_count

    def _source(self) -> Array:
        first_cell = self._k.let(self.upcoming.value * self._splits.cells)
        page = self._page_table[first_cell // PAGE]
        return self._pages.view(page, 0, 0, 0, first_cell % PAGE, shape=self._pages.shape[3:])
