"""Element-wise kernels that clamp between learned bounds, with a task for each row."""

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, lanes_of
from gorgon.tir_kernels.dsl.maths import activate
from gorgon.tir_kernels.dsl.vector import splat, vectors
from gorgon.tir_kernels.ops.clamps import Clamp, ClampedGate


def clamp(k: Builder, op: Clamp) -> None:
    parts = [k.operand(name) for name in op.parts]
    bounds = k.operand("bounds")
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        for index, (part, width) in enumerate(zip(parts, op.widths, strict=True)):
            column = sum(op.widths[:index])
            for start, lanes in vectors(k, width):
                result[row, column + start] = _clamped(part.load((row, start), lanes), bounds, index)


def clamped_gate(k: Builder, op: ClampedGate) -> None:
    gates = k.operand("gate")
    ups = k.operand("up")
    bounds = k.operand("bounds")
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        for start, lanes in vectors(k, op.width):
            gate = k.let(_clamped(gates.load((row, start), lanes), bounds, 0))
            up = _clamped(ups.load((row, start), lanes), bounds, 1)
            result[row, start] = _clamped(activate(k, op.activation, gate) * up, bounds, 2)


def _clamped(value: Expr, bounds: Array, index: int) -> Expr:
    lowest, highest = (splat(bounds[2 * index + end], lanes_of(value)) for end in (0, 1))
    return tirx.min(tirx.max(value, lowest), highest)
