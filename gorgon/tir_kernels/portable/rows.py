"""Element-wise kernels and copies, with a task for each row."""

from gorgon.formats.weights import PANEL
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import cast
from gorgon.tir_kernels.dsl.maths import activate, fma, inverse_rms, sigmoid, sum_of_squares
from gorgon.tir_kernels.dsl.vector import copy, vectors
from gorgon.tir_kernels.ops.activations import is_gated
from gorgon.tir_kernels.ops.attention import GateHeads
from gorgon.tir_kernels.ops.linear import Activate
from gorgon.tir_kernels.ops.norms import AddNormed
from gorgon.tir_kernels.ops.rows import AccumulateSquares, Add, Concat, GatherOutputs, MultiplyColumns


def add(k: Builder, op: Add) -> None:
    x = k.operand("x")
    addend = k.operand("addend")
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        for start, lanes in vectors(k, op.width):
            result[row, start] = fma(addend.load((row, start), lanes), op.scale, x.load((row, start), lanes))


def add_normed(k: Builder, op: AddNormed) -> None:
    x = k.operand("x")
    addend = k.operand("addend")
    weight = k.operand("weight")
    scale = k.operand("scale") if op.scaled else None
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        factor = inverse_rms(k, sum_of_squares(k, addend.view(row)), op.width, op.epsilon)
        for start, lanes in vectors(k, op.width):
            total = fma(
                addend.load((row, start), lanes) * factor, weight.load(start, lanes), x.load((row, start), lanes)
            )
            result[row, start] = total * scale[0] if scale else total


def multiply_columns(k: Builder, op: MultiplyColumns) -> None:
    first = k.scalar("start")
    x = k.operand("x")
    factors = k.operand("factors")
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        for start, lanes in vectors(k, op.width):
            result[row, start] = x.load((row, start), lanes) * factors.load((row, first + start), lanes)


def concat(k: Builder, op: Concat) -> None:
    parts = [k.operand(name) for name in op.inputs]
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        column = 0
        for part, width in zip(parts, op.widths, strict=True):
            copy(k, part.view(row), result.view(row, column, shape=(width,)), width)
            column += width


def gather_outputs(k: Builder, op: GatherOutputs) -> None:
    x = k.operand("x")
    result = k.operand("result")
    with k.each_row(k.scalar("outputs")) as output:
        copy(k, x.view(k.state.output_row[output]), result.view(output), op.width)


def gate_heads(k: Builder, op: GateHeads) -> None:
    rows = k.scalar("rows")
    size = op.cache.head_size
    x = k.operand("x").reshape(rows, op.cache.heads, size)
    projected = k.operand("projected")
    result = k.operand("result").reshape(rows, op.cache.heads, size)
    with k.each_row(rows) as row, k.loop(op.cache.heads) as head:
        head_gate = k.let(sigmoid(k, projected[row, head])) if op.per_head else None
        for start, lanes in vectors(k, size):
            if head_gate is None:
                gates = sigmoid(k, projected.load((row, (2 * head + 1) * size + start), lanes))
            else:
                gates = head_gate
            result[row, head, start] = x.load((row, head, start), lanes) * gates


def activation(k: Builder, op: Activate) -> None:
    """This runs only where no matmul has taken the activation into its epilogue."""
    run = PANEL // 2  # gate columns that lie together
    x = k.operand("x")
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        for start, lanes in vectors(k, op.width, run):
            gate = start // run * PANEL + start % run
            columns = (gate, gate + run) if is_gated(op.activation) else (start,)
            result[row, start] = activate(k, op.activation, *(x.load((row, column), lanes) for column in columns))


def accumulate_squares(k: Builder, op: AccumulateSquares) -> None:
    """All rows add to the same totals, so this is one task."""
    x = k.operand("x")
    totals = k.operand("totals")
    with k.loop(k.scalar("rows")) as row:
        for start, lanes in vectors(k, op.width):
            value = k.let(cast(x.load((row, start), lanes), "float64"))
            totals[start] = fma(value, value, totals.load(start, lanes))
