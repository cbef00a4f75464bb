"""GEMV and GEMM over packed weights, as one kernel for any number of rows.

    result [rows, outputs] = activation(x [rows, inputs] @ weight [outputs, inputs].T + bias)

A task streams one panel of 32 outputs from memory, for up to 128 rows. Each block is decoded into registers once and
then meets every row. One row, a draft tree and a prefill chunk thus share one loop, and every output is summed over its
groups in order, whatever the other rows are.
"""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import tirx

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cpu.builder import CACHE_LINE, CpuBuilder
from gorgon.tir_kernels.cpu.decoders import RowUpdate, WeightDecoder, decoder_for
from gorgon.tir_kernels.cpu.epilogue import store_panel
from gorgon.tir_kernels.cpu.float_tiles import TILED_ROWS, multiply_tiled
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.packing import packer_for
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index
from gorgon.tir_kernels.dsl.vector import splat
from gorgon.tir_kernels.ops.linear import Matmul

ROW_TILE = 128  # rows whose sums fit the first-level cache


def matmul(k: CpuBuilder, op: Matmul) -> None:
    rows = k.scalar("rows")
    x = packer_for(k, op.format.input_packing).declare(k, "x", op.in_features)
    weight = k.operand("weight")
    bias = k.operand("bias") if op.bias else None
    result = k.operand("result")
    panels = weight.extent()

    with k.parallel(ceil_div(rows, ROW_TILE) * panels) as task:
        panel = k.let(task % panels)
        first_row = k.let(task // panels * ROW_TILE)
        count = k.let(tirx.min(rows - first_row, ROW_TILE))
        sums = start_sums(k, count, bias.load(panel * PANEL, PANEL) if bias else None)
        multiply_panel(k, op.format, weight.view(panel), x, first_row, count, sums)
        store_panel(k, sums, count, result.view(first_row, shape=result.shape), panel, op.activation)


def start_sums(k: CpuBuilder, count: Expr, bias: Expr | None = None) -> Array:
    """Returns the sums of one panel, as [row][PANEL], with `count` rows set to the bias or to zero."""
    sums = k.scratch("float32", ROW_TILE, PANEL)
    with k.loop(count) as row:
        sums[row, 0] = splat(0.0, PANEL) if bias is None else bias
    return sums


def multiply_panel(
    k: CpuBuilder, format: WeightFormat, panel: Array, x: Array, first_row: Expr, count: Expr, sums: Array
) -> None:
    """Adds to `sums` the products of one panel of weights and `count` packed rows from `first_row` on."""
    decoder = decoder_for(k, format)
    ways: dict[int, Callable[[Index], None]] = {  # by the number of rows from which each is the fastest
        fewest: partial(_stream_panel, k, isa, decoder, panel, x, first_row, sums=sums)
        for fewest, isa in decoder.micro_kernels.items()
    }
    if format.input_packing == "float":
        ways[TILED_ROWS] = partial(multiply_tiled, k, panel, x, first_row, sums=sums)
    if k.capacity.only_many_rows:
        ways = {1: ways[max(ways)]}
    for fewest, limit in itertools.pairwise([*ways, ROW_TILE + 1]):
        with k.when(count >= fewest, count < limit):
            ways[fewest](fewest if limit == fewest + 1 else count)


def _stream_panel(
    k: CpuBuilder,
    isa: Isa,
    decoder: WeightDecoder[WeightFormat],
    panel: Array,
    x: Array,
    first_row: Expr,
    count: Index,
    sums: Array,
) -> None:
    with k.loop(panel.extent()) as group:
        block = panel.view(group)
        records = x.view(group, first_row, shape=(ROW_TILE, x.extent(-1)))
        with k.loop(0, PANEL, isa.lanes * isa.matmul_columns) as column:
            _prefetch_ahead(k, isa, block, column)
            columns = [column + isa.lanes * index for index in range(isa.matmul_columns)]
            update = decoder.hold(isa, block, columns, records, sums)
            _update_rows(k, count, isa.matmul_rows, update)


def _prefetch_ahead(k: CpuBuilder, isa: Isa, block: Array, column: Expr) -> None:
    """Fetches these columns' share of a later block. A whole block at once would stall on the cache's miss buffers."""
    element_bytes = np.dtype(block.dtype).itemsize
    held_columns = isa.lanes * isa.matmul_columns
    share = block.extent() * held_columns // PANEL
    start = k.let(tirx.truncdiv(column, held_columns) * share)
    for offset in range(0, share * element_bytes, CACHE_LINE):
        for level, distance in k.isa.prefetches:
            k.prefetch(block, start + (distance + offset) // element_bytes, level=level)


def _update_rows(k: CpuBuilder, count: Index, interleaved: int, update: RowUpdate) -> None:
    """Takes the rows `interleaved` at a time, which is a power of two, and then the rest."""
    if isinstance(count, int):
        for first in range(0, count, interleaved):
            update(range(count)[first : first + interleaved])
        return
    whole = k.let(count & -interleaved)
    with k.loop(0, whole, interleaved) as row:
        update([row + index for index in range(interleaved)])
    if interleaved > 1:
        with k.loop(whole, count) as row:
            update([row])
