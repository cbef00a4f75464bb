"""The norms, with a block for each row. Their options and tensors are those of the CPU's."""

import operator
from collections.abc import Sequence

from tvm import tirx

from gorgon.tir_kernels.cpu.norm import declare_rows
from gorgon.tir_kernels.cpu.recurrence_rules import sum_of_squares
from gorgon.tir_kernels.cpu.recurrent_state import Placement
from gorgon.tir_kernels.cuda.builder import GpuBuilder, block_size
from gorgon.tir_kernels.cuda.gpu import Gpu
from gorgon.tir_kernels.cuda.packing import Row, packed_rows
from gorgon.tir_kernels.cuda.scalars import silu
from gorgon.tir_kernels.dsl.builder import Expr, Kernel
from gorgon.tir_kernels.dsl.vector import select


def norm(gpu: Gpu, size: int, epsilon: float, add: bool, quantized: bool | None, scale: float, centred: bool) -> Kernel:
    k = gpu.builder(f"{'add_' * add}{'layer' if centred else 'rms'}_norm{'_pack' * (quantized is not None)}_{size}")
    rows = k.scalar("rows")
    x, addend, weight, bias, total = declare_rows(k, rows, size, add, centred)
    if quantized is None:
        result = k.tensor("result", "float32", (rows, size), output=True)
    else:
        result = packed_rows(k, "result", rows, size, output=True)

    with k.launch(lambda rows: (rows,), Row.threads(size), waits=False):
        row, index = Row(k, size), k.block[0]
        gains = row.load(weight)
        offsets = row.load(bias) if bias else [0.0] * len(gains)
        k.await_inputs()
        with k.when(index < rows):
            values = row.load(x.window(index))
            if addend:
                values = [k.let(a + b * scale) for a, b in zip(values, row.load(addend.window(index)), strict=True)]
                row.store(total.window(index), values)
            if centred:
                mean = k.let(_sum(k, values) / float(size))
                values = [k.let(select(at < size, v - mean, 0.0)) for v, at in zip(values, row.columns, strict=True)]
            factor = k.let(1.0 / tirx.sqrt(_sum(k, [value * value for value in values]) / float(size) + epsilon))
            values = [k.let(v * factor * gain + offset) for v, gain, offset in zip(values, gains, offsets, strict=True)]
            if quantized is None:
                row.store(result.window(index), values)
            else:
                row.pack(values, result, [index], quantized)
    return k.finish()


def _sum(k: GpuBuilder, values: Sequence[Expr]) -> Expr:
    return k.across(sum(values[1:], values[0]), operator.add)


def group_norm(gpu: Gpu, groups: int, size: int, epsilon: float, shared: bool, gate: Placement | None) -> Kernel:
    k = gpu.builder(f"{'gated_' * bool(gate)}group_norm_{groups}x{size}")
    rows = k.scalar("rows")
    x = k.tensor("x", "float32", (rows, groups * size))
    weight = k.tensor("weight", "float32", (size if shared else groups * size,))
    gates = k.tensor("gates", "float32", (rows, gate[1])) if gate else None
    result = k.tensor("result", "float32", (rows, groups * size), output=True)
    with k.launch(lambda rows: (rows, groups), block_size(size)), k.when(k.block[0] < rows):
        row, first = k.block[0], k.let(k.block[1] * size)
        group = x.window(row, first, shape=(size,))
        factor = k.let(1.0 / tirx.sqrt(sum_of_squares(k, group) / float(size) + epsilon))
        with k.spread(size) as index:
            value = group[index] * factor * weight[index if shared else first + index]
            if gate and gates:
                value = value * silu(k, gates[row, gate[0] + first + index])
            result[row, first + index] = value
    return k.finish()
