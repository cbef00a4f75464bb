"""Kernels that read whole outputs of a packed matrix as floats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.decoders import decoder_for
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.ops.linear import Dequantize, Embed
from gorgon.tir_kernels.portable.embedding import embedded_entry


def embed(k: CpuBuilder, op: Embed) -> None:
    table = k.operand("table")
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        output = embedded_entry(k, op, row)
        with _each_weight(k, op.format, table, output, op.width) as (index, value):
            result[row, index] = value


def dequantize(k: CpuBuilder, op: Dequantize) -> None:
    weight = k.operand("weight")
    result = k.operand("result")
    with k.each_row(op.out_features) as output:
        with _each_weight(k, op.format, weight, output, op.in_features) as (index, value):
            result[index, output] = value


def open_table(k: CpuBuilder, name: str, format: WeightFormat, rows: int, width: int) -> Callable[[Expr, Array], None]:
    """Lets a portable kernel look rows up, as `OpenTable` describes."""
    table = k.operand(name)

    def decode(row: Expr, target: Array) -> None:
        with _each_weight(k, format, table, row, width) as (index, value):
            target[index] = value

    return decode


@contextmanager
def _each_weight(
    k: CpuBuilder, format: WeightFormat, matrix: Array, output: Expr, inputs: int
) -> Iterator[tuple[Expr, Expr]]:
    """Loops over one output's inputs, and yields each index with its weight."""
    column = k.let(output % PANEL)
    with k.loop(0, inputs, format.group_size) as first:
        block = matrix.view(output // PANEL, first // format.group_size)
        weight_at = decoder_for(k, format).output_reader(block, column)
        with k.loop(tirx.min(inputs - first, format.group_size)) as index:
            yield first + index, weight_at(index)
