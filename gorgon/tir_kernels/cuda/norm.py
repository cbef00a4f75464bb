"""The norms, with a block for each row. Their options and tensors are those of the CPU's."""

import operator
from collections.abc import Sequence

from tvm import tirx

from gorgon.tir_kernels.cuda.builder import GpuBuilder, block_size
from gorgon.tir_kernels.cuda.packing import Row, packed_rows
from gorgon.tir_kernels.cuda.scalars import silu
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.dsl.maths import sum_of_squares
from gorgon.tir_kernels.ops.norms import GroupNorm, Norm


def norm(k: GpuBuilder, op: Norm) -> None:
    size = op.width
    epsilon = op.epsilon
    scale = op.addend_scale
    centred = op.kind == "layer"
    quantized = op.packing and op.packing == "quantized"
    rows = k.scalar("rows")
    x = k.operand("x")
    addend = k.operand("addend") if op.adds else None
    weight = k.operand("weight")
    bias = k.operand("bias") if centred else None
    total = k.operand("total") if op.adds else x
    if quantized is None:
        result = k.tensor("result", "float32", ("rows", size), output=True)
    else:
        result = packed_rows(k, "result", rows, size, output=True)

    with k.launch(lambda rows: (rows,), Row.threads(size), waits=False):
        row, index = Row(k, size), k.block[0]
        gains = row.load(weight)
        offsets = row.load(bias) if bias else [0.0] * len(gains)
        k.await_inputs()
        with k.when(index < rows):
            values = row.load(x.view(index))
            if addend:
                values = [k.let(a + b * scale) for a, b in zip(values, row.load(addend.view(index)), strict=True)]
                row.store(total.view(index), values)
            if centred:
                mean = k.let(_sum(k, values) / float(size))
                values = [k.let(select(at < size, v - mean, 0.0)) for v, at in zip(values, row.columns, strict=True)]
            factor = k.let(1.0 / tirx.sqrt(_sum(k, [value * value for value in values]) / float(size) + epsilon))
            values = [k.let(v * factor * gain + offset) for v, gain, offset in zip(values, gains, offsets, strict=True)]
            if quantized is None:
                row.store(result.view(index), values)
            else:
                row.pack(values, result, [index], quantized)


def _sum(k: GpuBuilder, values: Sequence[Expr]) -> Expr:
    return k.all_reduce(sum(values[1:], values[0]), operator.add)


def group_norm(k: GpuBuilder, op: GroupNorm) -> None:
    groups = op.groups
    size = op.group_width
    epsilon = op.epsilon
    shared = op.shared_weight
    gate = op.gate and (op.gate.start, op.gate.tensor_width)
    rows = k.scalar("rows")
    x = k.tensor("x", "float32", ("rows", groups * size))
    weight = k.tensor("weight", "float32", (size if shared else groups * size,))
    gates = k.tensor("gates", "float32", ("rows", gate[1])) if gate else None
    result = k.tensor("result", "float32", ("rows", groups * size), output=True)
    with k.launch(lambda rows: (rows, groups), block_size(size)), k.when(k.block[0] < rows):
        row, first = k.block[0], k.let(k.block[1] * size)
        group = x.view(row, first, shape=(size,))
        factor = k.let(1.0 / tirx.sqrt(sum_of_squares(k, group) / float(size) + epsilon))
        with k.thread_loop(size) as index:
            value = group[index] * factor * weight[index if shared else first + index]
            if gate and gates:
                value = value * silu(k, gates[row, gate[0] + first + index])
            result[row, first + index] = value
