"""Attention over ragged segments without a causal mask, on tensor cores."""

from tvm import tirx

from gorgon.formats.kv import KV_FORMATS
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.kv_pages import TensorCoreKvCodec
from gorgon.tir_kernels.cuda.online_softmax import WARP_QUERIES, OnlineSoftmax
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import equal, select
from gorgon.tir_kernels.gpu.kv_pages import KEYS, VALUES, lane_elements
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.split_context import Span, step_cells
from gorgon.tir_kernels.ops.attention import CacheShape
from gorgon.tir_kernels.ops.encoder import START, STOP, DenseAttention

_WARPS = 4
_BLOCK_ROWS = _WARPS * WARP_QUERIES


def dense_attention(k: CudaBuilder, op: DenseAttention) -> None:
    """FlashAttention-2 (Dao, 2023). A block takes one head of 64 consecutive rows, and each of their segments in turn.

    A segment's keys come in steps that are counted from its start, so no result depends on the other segments.
    """
    heads = op.heads
    rows = k.scalar("rows")
    projected = k.operand("projected").reshape(rows, heads.count, heads.size)
    segments = k.operand("segments")
    result = k.operand("result").reshape(rows, heads.queries, heads.size)
    codec = k.kv_codec(CacheShape(1, heads.queries, heads.kv, heads.size, KV_FORMATS["f16"]))
    step = step_cells(codec.cache)
    cells = k.workspace("cells", "int32", heads.kv, 2, k.capacity.rows + step, codec.cell_words)
    _store_cells(k, op, codec, projected, cells, step)

    with k.launch(["rows"], lambda rows: Grid(ceil_div(rows, _BLOCK_ROWS), heads.queries), _WARPS * WARP):
        first_row = k.let(k.block_x * _BLOCK_ROWS)
        with k.when(first_row < rows):
            head = k.block_y
            source = cells.view(head // heads.group)
            warp_row = k.let(first_row + k.warp * WARP_QUERIES)
            lane_rows = [k.let(warp_row + (k.lane >> 2) + offset) for offset in (0, WARP_QUERIES // 2)]
            existing = [k.let(tirx.min(row, rows - 1)) for row in lane_rows]  # one past the last stores nothing
            own_starts = [k.let(segments[row, START]) for row in existing]
            ends = [k.register(0) for _ in existing]  # of what each query sees of the current segment
            spans = [Span(start, end.live) for start, end in zip(own_starts, ends, strict=True)]
            softmax = OnlineSoftmax(k, codec, None, spans)
            softmax.load_queries([projected.view(row, head) for row in existing])

            stages = k.shared("int32", 2, 2, step, codec.stage_line_words)  # [stage][keys, values]
            last_stop = k.let(segments[tirx.min(first_row + _BLOCK_ROWS, rows) - 1, STOP])
            upcoming = k.register(segments[first_row, START])  # the first cell of the step that is on its way
            turn = k.register(0)
            codec.fetch(stages.view(0), source.view(0, upcoming.value, shape=source.shape))
            k.commit_copies()
            with k.repeat_while(upcoming.live < last_stop):
                cell = upcoming.value
                start, stop = (k.let(segments[cell, field]) for field in (START, STOP))
                stage = stages.view(turn.value)
                turn.value = turn.value ^ 1
                upcoming.value = tirx.min(cell + step, stop)
                k.await_copies()
                k.barrier()
                with k.when(upcoming.value < last_stop):
                    codec.fetch(stages.view(turn.value), source.view(0, upcoming.value, shape=source.shape))
                k.commit_copies()
                for end, own_start in zip(ends, own_starts, strict=True):
                    end.value = select(equal(own_start, start), stop, 0)
                with k.when(warp_row < stop, warp_row + WARP_QUERIES > start):
                    softmax.attend(stage.view(KEYS), stage.view(VALUES), cell)

            for index, row in enumerate(lane_rows):
                partial = softmax.take(index)
                factor = k.let(1.0 / partial.total)
                for element, total in zip(softmax.elements, partial.sums, strict=True):
                    with k.when(row < rows, element < heads.size):
                        result[row, head, element] = total * factor


def _store_cells(
    k: CudaBuilder, op: DenseAttention, codec: TensorCoreKvCodec, projected: Array, cells: Array, step: int
) -> None:
    """A warp rounds one key, which takes the scale, or one value to float16. A step of zeros follows the last row."""
    heads = op.heads
    rows = k.scalar("rows")
    with k.launch(["rows"], lambda rows: Grid(ceil_div(rows + step, _WARPS), heads.kv, 2), _WARPS * WARP):
        row = k.let(k.block_x * _WARPS + k.warp)
        side = k.block_z
        with k.when(row < rows + step):
            head = projected.view(row, heads.queries + side * heads.kv + k.block_y)
            scale = k.let(select(equal(side, KEYS), op.scale, 1.0))
            values = [
                k.let(tirx.if_then_else(tirx.all(row < rows, element < heads.size), head[element] * scale, 0.0))
                for element in lane_elements(k, codec.cache)
            ]
            codec.store(cells.view(k.block_y, side, row), values)
