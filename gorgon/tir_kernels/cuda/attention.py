"""Paged attention under a tree mask, on tensor cores."""

import functools

from tvm import tirx

from gorgon.formats.state import PAGE, Place
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.kv_pages import TensorCoreKvCodec
from gorgon.tir_kernels.cuda.online_softmax import WARP_QUERIES, OnlineSoftmax
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.kv_pages import KEYS, VALUES, padded_head_size
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.split_context import MAX_SPLITS, PartialAttention
from gorgon.tir_kernels.gpu.tree_mask import TreeMask
from gorgon.tir_kernels.gpu.vectors import VECTOR
from gorgon.tir_kernels.ops.attention import CacheShape, PagedAttention

_WARPS = 4
_BLOCK_QUERIES = _WARPS * WARP_QUERIES
_BLOCKS_PER_SM = 3  # that splitting the context aims for, since about that many fit
_LARGEST_HEAD_FOR_WHOLE_PAGES = 128  # a larger one takes half a page at a time, to spare registers and shared memory


def paged_attention(k: CudaBuilder, op: PagedAttention) -> None:
    """FlashAttention-2 (Dao, 2023) with GQA: result [rows, heads, size] = softmax(queries @ K.T, masked) @ V.

    A tile is up to 64 rows of one sequence. For one K/V head, each of its rows has a query for each head of the group,
    and a block takes 64 of those queries, rows and heads alike. They all read the same pages, which so pass through
    shared memory once. When that makes too few blocks, as in decoding, they also split the context along z.
    """
    s = k.state
    cache = op.cache
    size = cache.head_size
    rows = k.scalar("rows")
    layer = k.scalar("layer")
    queries = k.operand("queries").reshape(rows, cache.heads, size)
    codec = k.kv_codec(cache)
    result = k.operand("result")
    split_count = functools.partial(_split_count, k, cache)
    partials = PartialAttention(k, cache, split_count)

    def grid(rows: int, sequences: int) -> Grid:
        blocks_per_head = ceil_div(min(rows, PAGE) * cache.group, _BLOCK_QUERIES)
        tiles = min(sequences + (rows - 1) // PAGE, rows)
        splits = split_count(rows, sequences)
        return Grid(blocks_per_head * cache.kv_heads, tiles, splits, split_count=splits)

    with k.launch(["rows", "sequences"], grid, _WARPS * WARP), k.when(k.block_y < s.tile_count[0]):
        tile = k.let(s.tile_count[0] - 1 - k.block_y)  # a prompt's last rows see the most, so they start first
        kv_head = k.let(k.block_x % cache.kv_heads)
        block_start = k.let(k.block_x // cache.kv_heads * _BLOCK_QUERIES)
        first_row = k.let(s.tile_start[tile])
        query_count = k.let((s.tile_start[tile + 1] - first_row) * cache.group)
        with k.when(block_start < query_count):
            warp_start = block_start + k.warp * WARP_QUERIES
            lane_queries = [k.let(warp_start + (k.lane >> 2) + offset) for offset in (0, WARP_QUERIES // 2)]
            # A query past the last repeats that one, and stores nothing.
            existing = [k.let(tirx.min(query, query_count - 1)) for query in lane_queries]
            places = []
            for query in existing:
                row = k.let(first_row + query // cache.group)
                head = k.let(kv_head * cache.group + query % cache.group)
                places.append((row, head))
            page_table = getattr(s, cache.table).view(s.row_place[first_row, Place.SLOT])
            masks = [TreeMask(k, s.row_place.view(row), cache.window) for row, _ in places]
            softmax = OnlineSoftmax(k, codec, op.cap, [queries.view(*place) for place in places], masks)
            pages = codec.pages.view(0, layer, kv_head, shape=codec.pages.shape)
            _main_loop(k, codec, pages, page_table, masks, softmax, warp_has_queries=warp_start < query_count)

            for index, (row, head) in enumerate(places):
                total = softmax.total(index)
                with k.when(lane_queries[index] < query_count):
                    with k.when(k.split_count < 2):
                        softmax.store(index, result.view(row, head * size, shape=(size,)), k.let(1.0 / total))
                    with k.otherwise():
                        store_sums = functools.partial(softmax.store, index, factor=1.0)
                        partials.store(row, head, softmax.peak(index), total, store_sums)

    partials.merge(result)


def _split_count(k: CudaBuilder, cache: CacheShape, rows: int, sequences: int) -> int:
    """Returns how many blocks split the context in a bucket: enough to fill the GPU, with a page each at least."""
    fewest_blocks = max(min(sequences, rows), ceil_div(rows * cache.group, _BLOCK_QUERIES)) * cache.kv_heads
    pages = ceil_div(min(cache.window or k.capacity.context, k.capacity.context), PAGE)
    return max(min(_BLOCKS_PER_SM * k.limits.multiprocessors // fewest_blocks, pages, MAX_SPLITS), 1)


def _main_loop(
    k: CudaBuilder,
    codec: TensorCoreKvCodec,
    pages: Array,
    page_table: Array,
    masks: list[TreeMask],
    softmax: OnlineSoftmax,
    warp_has_queries: Expr,
) -> None:
    """Streams this split's share of the cells that any of the block's queries sees, through two stages.

    `pages` starts at the block's layer and K/V head.
    """
    cells = PAGE if padded_head_size(codec.cache) <= _LARGEST_HEAD_FOR_WHOLE_PAGES else PAGE // 2  # in a stage
    # [stage][keys, values][cell][word]. A vector of padding puts consecutive cells in different banks.
    stages = k.shared("int32", 2, 2, cells, codec.cell_words + VECTOR)
    first_step = k.all_reduce(tirx.min(masks[0].first, masks[1].first), tirx.min) // cells
    end_step = k.let(k.all_reduce(tirx.max(masks[0].last, masks[1].last), tirx.max) // cells + 1)
    steps_per_split = k.let(tirx.truncdiv(end_step - first_step + k.split_count - 1, k.split_count))
    first_step = k.let(first_step + k.block_z * steps_per_split)
    end_step = k.let(tirx.min(end_step, first_step + steps_per_split))

    def fetch(step: Expr) -> None:
        with k.when(step < end_step):
            first_cell = step * cells
            source = pages.view(page_table[first_cell // PAGE], 0, 0, 0, first_cell % PAGE, shape=pages.shape[3:])
            _copy_cells(k, stages.view(step & 1), source)
        k.commit_copies()

    fetch(first_step)
    with k.loop(first_step, end_step) as step:
        k.await_copies()
        k.barrier()
        fetch(k.let(step + 1))
        with k.when(warp_has_queries):
            stage = stages.view(step & 1)
            softmax.attend(stage.view(KEYS), stage.view(VALUES), k.let(step * cells))


def _copy_cells(k: CudaBuilder, stage: Array, source: Array) -> None:
    """The block starts to fill a stage. Both arrays are [keys, values][cell][word]."""
    cells = stage.extent(1)
    cell_vectors = source.extent(2) // VECTOR
    vectors = cells * cell_vectors
    for first in range(0, vectors, k.thread_count):
        cell = k.let((k.thread + first) // cell_vectors)
        word = k.let((k.thread + first) % cell_vectors * VECTOR)
        with k.when(True if first + k.thread_count <= vectors else cell < cells):
            for side in (KEYS, VALUES):
                k.copy_vector_async(stage.address(side, cell, word), source.address(side, cell, word))
