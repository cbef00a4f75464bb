"""Element-wise kernels over rows that are too long for one block each."""

from gorgon.tir_kernels.dsl.maths import soft_cap
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.ops.rows import Rescale


def rescale(k: GpuBuilder, op: Rescale) -> None:
    """Scales and soft-caps [rows, width] with a thread for each element, since a row may be a whole vocabulary."""
    x = k.operand("x")
    result = k.operand("result")
    with k.thread_for_each("rows", op.width) as (row, column):
        value = x[row, column] * op.scale
        result[row, column] = soft_cap(k, value, op.cap) if op.cap else value
