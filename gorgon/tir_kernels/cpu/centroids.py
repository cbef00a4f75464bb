"""The logits of the chosen centroids' tokens, by the matmul's own micro-kernel."""

from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.matmul import multiply_panel, start_sums
from gorgon.tir_kernels.cpu.packing import packer_for
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import constant
from gorgon.tir_kernels.ops.centroids import CentroidLogits


def _packed(k: CpuBuilder, op: CentroidLogits, output: bool = False) -> Array:
    packer = packer_for(k, op.format.input_packing)
    return k.tensor("packed", packer.dtype, (packer.groups(op.width), "rows", packer.record_size), output=output)


def pack(k: CpuBuilder, op: CentroidLogits) -> None:
    x = k.operand("x")
    packed = _packed(k, op, output=True)
    with k.each_row(k.scalar("rows")) as row:
        packer_for(k, op.format.input_packing).pack_row(k, x.view(row), packed, row)


def multiply(k: CpuBuilder, op: CentroidLogits) -> None:
    """A task takes one centroid of one row, and multiplies the panels that hold its tokens."""
    rows = k.scalar("rows")
    packed = _packed(k, op)
    chosen = k.operand("chosen")
    weight = k.operand("weight")
    vocabulary = k.operand("vocabulary")
    logits = k.operand("logits")
    tokens = k.operand("tokens")
    one = constant(1, "int32")

    with k.parallel(rows * op.top_k) as task:
        row = k.let(task // op.top_k)
        rank = k.let(task % op.top_k)
        first = k.let(chosen[row, rank] * op.size)
        end = k.let(first + op.size)
        with k.loop(first // PANEL, ceil_div(end, PANEL)) as panel:
            sums = start_sums(k, one)
            multiply_panel(k, op.format, weight.view(panel), packed, row, one, sums)
            with k.loop(tirx.max(first, panel * PANEL), tirx.min(end, (panel + 1) * PANEL)) as entry:
                column = rank * op.size + entry - first
                logits[row, column] = sums[0, entry - panel * PANEL]
                tokens[row, column] = vocabulary[entry]
