"""Kernels that read a packed matrix as floats, with a thread for each weight."""

from collections.abc import Callable

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.simt import DEFAULT_THREADS
from gorgon.tir_kernels.ops.linear import Dequantize, Embed
from gorgon.tir_kernels.portable.embedding import embedded_entry


def embed(k: GpuBuilder, op: Embed) -> None:
    """Embedding lookup: result [rows, width] = table[token of the row].

    An entry's weights are scattered over its panel, so each gets a thread, and all their loads are in flight at once.
    """
    decoder = k.decoder(op.format)
    table = decoder.declare("table", op.entries, op.width)
    result = k.operand("result")
    with k.thread_for_each("rows", op.width) as (row, index):
        output = embedded_entry(k, op, row)
        result[row, index] = decoder.weight(table.view(output // PANEL), k.let(output % PANEL), index)


def dequantize(k: GpuBuilder, op: Dequantize) -> None:
    """Expands a matrix to [inputs, outputs]. A warp takes one input of one panel, so its loads and stores coalesce."""
    decoder = k.decoder(op.format)
    weight = decoder.declare("weight", op.out_features, op.in_features)
    result = k.operand("result")
    with k.launch([], lambda: Grid(op.in_features, ceil_div(op.out_features, DEFAULT_THREADS)), DEFAULT_THREADS):
        index = k.block_x
        output = k.let(k.block_y * DEFAULT_THREADS + k.thread)
        with k.when(output < op.out_features):
            result[index, output] = decoder.weight(weight.view(output // PANEL), k.let(output % PANEL), index)


def open_table(k: GpuBuilder, name: str, format: WeightFormat, rows: int, width: int) -> Callable[[Expr, Array], None]:
    """Lets a portable kernel look rows up, as `OpenTable` describes."""
    decoder = k.decoder(format)
    table = decoder.declare(name, rows, width)

    def decode(row: Expr, target: Array) -> None:
        with k.thread_loop(width) as index:
            target[index] = decoder.weight(table.view(row // PANEL), k.let(row % PANEL), index)

    return decode
