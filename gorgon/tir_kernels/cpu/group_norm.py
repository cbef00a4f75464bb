"""The norm that follows a recurrence: RMSNorm within groups of columns, and a SiLU gate after it."""

from tvm import tirx

from gorgon.tir_kernels.cpu.packing import each_row
from gorgon.tir_kernels.cpu.recurrence_rules import sum_of_squares
from gorgon.tir_kernels.cpu.recurrent_state import Placement
from gorgon.tir_kernels.dsl.builder import Builder, Kernel
from gorgon.tir_kernels.dsl.vector import silu, vectors


def group_norm(groups: int, size: int, epsilon: float, shared: bool, gate: Placement | None) -> Kernel:
    """With `shared`, all groups have the same weight."""
    k = Builder(f"{'gated_' * bool(gate)}group_norm_{groups}x{size}")
    rows = k.scalar("rows")
    x = k.tensor("x", "float32", (rows, groups * size))
    weight = k.tensor("weight", "float32", (size if shared else groups * size,))
    gates = k.tensor("gates", "float32", (rows, gate[1])) if gate else None
    result = k.tensor("result", "float32", (rows, groups * size), output=True)
    with each_row(k, rows) as row, k.loop(0, groups * size, size) as first:
        group = x.window(row, first, shape=(size,))
        factor = k.let(1.0 / tirx.sqrt(sum_of_squares(k, group) / float(size) + epsilon))
        for start, lanes in vectors(k, size):
            value = group.load(start, lanes) * factor * weight.load(start if shared else first + start, lanes)
            if gate and gates:
                value = value * silu(k, gates.load((row, gate[0] + first + start), lanes))
            result[row, first + start] = value
    return k.finish()
