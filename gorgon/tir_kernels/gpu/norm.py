"""RMSNorm and LayerNorm, with a block for each vector that is normalised."""

import operator
from collections.abc import Iterable, Sequence

from gorgon.tir_kernels.dsl.expressions import Expr, Number, select
from gorgon.tir_kernels.dsl.maths import inverse_rms, sum_of_squares
from gorgon.tir_kernels.gpu.block_row import BlockRow, row_threads
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import block_threads
from gorgon.tir_kernels.gpu.maths import fast_silu, sum_in_order
from gorgon.tir_kernels.gpu.packing import PACKERS, declare_packed
from gorgon.tir_kernels.ops.norms import GroupNorm, Norm


def norm(k: GpuBuilder, op: Norm) -> None:
    """Fused add + norm + packing of [rows, width]: result = (total - mean) / sqrt(variance + epsilon) * weight + bias.

    A block holds its row in registers throughout, so memory is read once. It loads the weights while the launch before
    it is still producing x. RMSNorm has no mean and no bias.
    """
    width = op.width
    centred = op.kind == "layer"
    rows = k.scalar("rows")
    x = k.operand("x")
    addend = k.operand("addend") if op.adds else None
    weight = k.operand("weight")
    bias = k.operand("bias") if centred else None
    total = k.operand("total") if op.adds else x
    result = declare_packed(k, "result", width) if op.packing else k.operand("result")

    with k.launch(["rows"], Grid, row_threads(width), starts_early=True, brief=True):
        row = k.block_x
        held = BlockRow(k, width)
        gains = held.load(weight)
        offsets: Sequence[Number] = held.load(bias) if bias else [0.0] * len(gains)
        k.await_inputs()
        with k.when(row < rows):
            values = held.load(x.view(row))
            if addend and op.addend_scale is not None:
                terms = zip(values, held.load(addend.view(row)), strict=True)
                values = [k.let(value + added * op.addend_scale) for value, added in terms]
                held.store(total.view(row), values)
            if centred:
                mean = k.let(_block_sum(k, values) / float(width))
                placed = zip(values, held.columns, strict=True)
                values = [k.let(select(column < width, value - mean, 0.0)) for value, column in placed]
            factor = inverse_rms(k, _block_sum(k, (value * value for value in values)), width, op.epsilon)
            normed = []
            for value, gain, offset in zip(values, gains, offsets, strict=True):
                normed.append(k.let(value * factor * gain + offset))
            if op.packing:
                PACKERS[op.packing].pack(k, held, normed, result, [row])
            else:
                held.store(result.view(row), normed)


def _block_sum(k: GpuBuilder, values: Iterable[Expr]) -> Expr:
    return k.all_reduce(sum_in_order(values), operator.add)


def group_norm(k: GpuBuilder, op: GroupNorm) -> None:
    """Gated group RMSNorm of [rows, groups * size]: result = x / sqrt(mean(x**2) + epsilon) * weight * silu(gates).

    A block takes one group of one row, so that even a single row keeps several multiprocessors busy.
    """
    size = op.group_width
    rows = k.scalar("rows")
    x = k.operand("x")
    weight = k.operand("weight")
    gates = k.operand("gates") if op.gate else None
    result = k.operand("result")
    with k.launch(["rows"], lambda rows: Grid(rows, op.groups), block_threads(size)), k.when(k.block_x < rows):
        row = k.block_x
        first = k.let(k.block_y * size)
        group = x.view(row, first, shape=(size,))
        factor = inverse_rms(k, sum_of_squares(k, group), size, op.epsilon)
        with k.thread_loop(size) as index:
            value = group[index] * factor * weight[index if op.shared_weight else first + index]
            if op.gate and gates:
                value = value * fast_silu(k, gates[row, op.gate.start + first + index])
            result[row, first + index] = value
