"""Products of floats in register tiles, for work that is bound by arithmetic and not by memory."""

from collections.abc import Callable

import numpy as np
from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.formats.weights.floats import FLOAT_GROUP
from gorgon.tir_kernels.cpu.builder import CACHE_LINE, CpuBuilder
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, Index
from gorgon.tir_kernels.dsl.maths import fma

TILED_ROWS = 16  # with fewer, a matmul waits for its weights, and widening them to memory does not repay

_CHUNK_GROUPS = 8  # of inputs, over which a tile's sums stay in registers


def tile_shape(k: CpuBuilder) -> tuple[int, int]:
    """Returns how many vectors of sums the registers hold, and the lanes of each."""
    return k.isa.attention_queries, min(k.isa.attention_lanes, PANEL)


def add_outer_product(k: CpuBuilder, sums: list[Register], vector: Expr, factor: Callable[[int], Expr]) -> None:
    """Adds to each of the sums the vector times its own factor."""
    loaded = k.let(vector)
    for index, total in enumerate(sums):
        total.value = fma(loaded, factor(index), total.value)


def multiply_tiled(k: CpuBuilder, panel: Array, x: Array, first_row: Expr, count: Index, sums: Array) -> None:
    """Is `multiply_panel` for float weights and many rows. It too sums each output over its inputs in order."""
    tile_rows, lanes = tile_shape(k)
    groups = panel.extent()
    weights = k.scratch("float32", _CHUNK_GROUPS, FLOAT_GROUP, PANEL)
    whole = k.let(count - count % tile_rows)

    with k.loop(0, groups, _CHUNK_GROUPS) as first_group:
        chunk = k.let(tirx.min(groups - first_group, _CHUNK_GROUPS))
        with k.loop(chunk) as group, k.loop(FLOAT_GROUP) as index:
            stored = panel.view(first_group + group, index * PANEL, shape=(PANEL,))
            weights[group, index, 0] = k.isa.to_float(k, stored.load(0, PANEL))
            for offset in range(0, PANEL, CACHE_LINE // np.dtype(panel.dtype).itemsize):
                k.prefetch(stored, _CHUNK_GROUPS * panel.extent(1) + offset)

        def multiply(row: Expr, rows: int, column: Index, lanes: int) -> None:
            totals = [k.register(sums.load((row + each, column), lanes)) for each in range(rows)]
            with k.loop(chunk) as group:
                records = x.view(first_group + group, first_row + row, shape=(rows, FLOAT_GROUP))
                with k.loop(FLOAT_GROUP) as index:
                    vector = weights.load((group, index, column), lanes)
                    add_outer_product(k, totals, vector, lambda each: records[each, index])
            for each, total in enumerate(totals):
                sums[row + each, column] = total.value

        with k.loop(0, whole, tile_rows) as row, k.loop(0, PANEL, lanes) as column:
            multiply(row, tile_rows, column, lanes)
        with k.loop(whole, count) as row:
            multiply(row, 1, 0, PANEL)
