"""Element-wise kernels whose rows are as long as the vocabulary, and so worth a task each."""

from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl.maths import soft_cap
from gorgon.tir_kernels.dsl.vector import vectors
from gorgon.tir_kernels.ops.rows import Rescale


def rescale(k: CpuBuilder, op: Rescale) -> None:
    x = k.operand("x")
    result = k.operand("result")
    with k.parallel(k.scalar("rows")) as row:
        for start, lanes in vectors(k, op.width):
            value = x.load((row, start), lanes) * op.scale
            result[row, start] = soft_cap(k, value, op.cap) if op.cap else value
