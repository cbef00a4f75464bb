"""The last launch of attention: it adds each query's tail to the splits' results, and writes the output."""

import operator
from collections.abc import Sequence

from tvm import tirx

from gorgon.formats.state import PAGE, Place
from gorgon.formats.weights import InputPacking
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, constant, equal, select
from gorgon.tir_kernels.dsl.maths import EXPONENT_BIAS, LOWEST, MANTISSA_BITS, fma, soft_cap
from gorgon.tir_kernels.gpu.block_row import RUN
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.kv_pages import KEYS, VALUES, GpuKvCodec, lane_elements
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import LOG2_E
from gorgon.tir_kernels.gpu.packing import PACKERS, declare_packed, write_row_scale
from gorgon.tir_kernels.gpu.split_context import TAIL, ContextSplits, Partial
from gorgon.tir_kernels.gpu.vectors import VECTOR, unpack_vector
from gorgon.tir_kernels.ops.attention import PagedAttention
from gorgon.tir_kernels.portable.sight import last_seen

_WARPS = 4  # of a block, whose heads mostly share their keys and values


def finish_attention(
    k: GpuBuilder, op: PagedAttention, codec: GpuKvCodec, splits: ContextSplits, queries: Array
) -> None:
    """A warp takes one head of one row. It attends to the tail while the last launch is still running."""
    cache = op.cache
    size = cache.head_size
    rows = k.scalar("rows")
    result = declare_packed(k, "result", cache.query_width) if op.packing else k.operand("result")
    sinks = k.operand("sinks") if op.has_sinks else None

    def grid(rows: int, sequences: int) -> Grid:
        return Grid(ceil_div(cache.heads, _WARPS), rows, split_count=splits.blocks(rows, sequences))

    with k.launch(["rows", "sequences"], grid, _WARPS * WARP, starts_early=True, brief=True):
        row = k.block_y
        head = k.let(k.block_x * _WARPS + k.warp)
        with k.when(row < rows, head < cache.heads):
            elements = lane_elements(k, codec.cache)
            place = k.state.row_place.view(row)
            span = splits.span(place)
            tail = _attend_to_tail(k, op, codec, place, span.first, queries.view(row, head), head // cache.group)
            k.await_inputs()
            merged = splits.merge(row, head, span, elements)
            merged.add(tail)
            if sinks:
                zeros = [constant(0.0, "float32")] * len(elements)
                merged.add(Partial(k.let(sinks[head] * LOG2_E), constant(1.0, "float32"), zeros))
            whole = merged.partial
            factor = k.let(1.0 / whole.total)
            values = [k.let(total * factor) for total in whole.sums]
            if op.packing:
                _write_packed(k, op.packing, result, row, head, size, elements, values)
            else:
                _write_head(k, result.view(row, head * size, shape=(size,)), elements, values)
        with k.otherwise():
            k.await_inputs()


def _attend_to_tail(
    k: GpuBuilder, op: PagedAttention, codec: GpuKvCodec, place: Array, first_seen: Expr, query: Array, kv_head: Expr
) -> Partial:
    """Lane i finds the cell of the tail's position i, and gets its score. All lanes share each key and value."""
    size = op.cache.head_size
    last = k.let(last_seen(op.cache, place))
    position = k.let(last + 1 - TAIL + (k.lane & (TAIL - 1)))
    is_seen = k.let(position >= first_seen)
    position = k.let(select(is_seen, position, last))  # whose cell is safe to read
    depth = k.let(position - place[Place.SHARED])
    cell = k.let(select(depth < 0, position, place[Place.PATH + tirx.max(depth, 0)]))
    page = getattr(k.state, op.cache.table)[place[Place.SLOT], cell // PAGE]
    lane_location = k.let(page * PAGE + cell % PAGE)
    pages = codec.pages.view(0, k.scalar("layer"), kv_head, shape=codec.pages.shape)

    def cell_at(location: Expr) -> Array:
        return pages.view(location // PAGE, 0, 0, 0, location % PAGE, shape=pages.shape[3:])

    lane_cell = cell_at(lane_location)
    cells = [cell_at(k.shuffle(lane_location, index)) for index in range(TAIL)]

    elements = [
        k.let(select(each < size, query[tirx.min(each, size - 1)], 0.0)) for each in lane_elements(k, codec.cache)
    ]
    keys = [codec.load(each.view(KEYS, 0)) for each in cells]
    values = [codec.load(each.view(VALUES, 0)) for each in cells]
    product = codec.scaled(lane_cell.view(KEYS, 0), k.warp_sums([_dot(k, elements, key) for key in keys]))
    capped = soft_cap(k, product, op.cap) if op.cap else product
    score = k.let(select(is_seen, capped * LOG2_E, LOWEST))
    peak = k.warp_reduce(score, tirx.max, TAIL)
    lane_weight = k.fast_exp2(score - peak)
    scaled_weight = codec.scaled(lane_cell.view(VALUES, 0), lane_weight)
    weights = [k.shuffle(scaled_weight, index) for index in range(TAIL)]
    sums = [_dot(k, weights, column) for column in zip(*values, strict=True)]
    return Partial(peak, k.warp_reduce(lane_weight, operator.add, TAIL), sums)


def _dot(k: GpuBuilder, first: Sequence[Expr], second: Sequence[Expr]) -> Expr:
    total = constant(0.0, "float32")
    for a, b in zip(first, second, strict=True):
        total = k.let(fma(a, b, total))
    return total


def _write_head(k: GpuBuilder, target: Array, elements: Sequence[Expr], values: Sequence[Expr]) -> None:
    for element, value in zip(elements, values, strict=True):
        with k.when(element < target.extent()):
            target[element] = value


def _write_packed(
    k: GpuBuilder,
    packing: InputPacking,
    tiles: Array,
    row: Expr,
    head: Expr,
    size: int,
    elements: Sequence[Expr],
    values: Sequence[Expr],
) -> None:
    """The result is a weighted mean of values that float16 holds, so the row needs no scale and no other head."""
    packer = PACKERS[packing]
    staged = k.shared("float32", _WARPS, size).view(k.warp)
    _write_head(k, staged, elements, values)
    k.warp_barrier()
    with k.loop(k.lane * RUN, size, WARP * RUN) as start:
        vectors = [staged.load(start + offset, VECTOR) for offset in range(0, RUN, VECTOR)]
        run = [value for vector in vectors for value in unpack_vector(k, vector)]
        packer.write_run(k, tiles, row, head * size + start, packer.run_words(k, run, factor=1.0))
    with k.when(equal(head, 0), k.lane < 1):
        write_row_scale(tiles, row, EXPONENT_BIAS << MANTISSA_BITS)
