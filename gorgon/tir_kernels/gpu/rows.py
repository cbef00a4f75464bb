"""Element-wise kernels over rows that are too long for one block each."""

import math

from gorgon.tir_kernels.dsl.maths import soft_cap
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.vectors import VECTOR
from gorgon.tir_kernels.ops.rows import Concat, Rescale


def concat(k: GpuBuilder, op: Concat) -> None:
    """Joins rows with a thread for each vector. Where Q, K and V differ in format, attention waits for it."""
    parts = [k.operand(name) for name in op.inputs]
    result = k.operand("result")
    lanes = math.gcd(VECTOR, *op.widths)
    with k.thread_for_each("rows", sum(op.widths) // lanes, brief=True) as (row, vector):
        column = k.let(vector * lanes)
        start = 0
        for part, width in zip(parts, op.widths, strict=True):
            with k.when(column >= start, column < start + width):
                result[row, column] = part.load((row, column - start), lanes)
            start += width


def rescale(k: GpuBuilder, op: Rescale) -> None:
    """Scales and soft-caps [rows, width] with a thread for each element, since a row may be a whole vocabulary."""
    x = k.operand("x")
    result = k.operand("result")
    with k.thread_for_each("rows", op.width) as (row, column):
        value = x[row, column] * op.scale
        result[row, column] = soft_cap(k, value, op.cap) if op.cap else value
