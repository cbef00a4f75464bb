"""A matmul's epilogue: the activation of one panel's sums, and their store."""

from gorgon.formats.weights import PANEL
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.maths import activate
from gorgon.tir_kernels.dsl.vector import take_lanes
from gorgon.tir_kernels.ops.activations import Activation, activated_width, is_gated


def store_panel(
    k: CpuBuilder, sums: Array, count: Expr, result: Array, panel: Expr, activation: Activation | None
) -> None:
    """Writes `count` rows of `sums` [row][PANEL] to that panel's columns of `result`, which may end inside it."""
    lanes = activated_width(PANEL, activation)
    whole_panels, rest = divmod(result.extent(1), lanes)
    with k.loop(count) as row:
        value = sums.load((row, 0), lanes)
        if activation:
            up = sums.load((row, lanes), lanes) if is_gated(activation) else None
            value = activate(k, activation, value, up)
        value = k.let(value)
        with k.when(panel < whole_panels):
            result[row, panel * lanes] = value
        if rest:
            with k.otherwise():
                result[row, panel * lanes] = take_lanes(value, range(rest))
