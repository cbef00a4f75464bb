"""RMSNorm and LayerNorm. A task takes a few whole rows, which stay in the first-level cache between its passes."""

from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.packing import packer_for
from gorgon.tir_kernels.dsl.maths import fma, inverse_rms, silu, sum_of_squares
from gorgon.tir_kernels.dsl.vector import padded, splat, sum_lanes, vectors
from gorgon.tir_kernels.ops.norms import GroupNorm, Norm


def norm(k: CpuBuilder, op: Norm) -> None:
    """LayerNorm takes the variance in a second pass, which keeps its digits when the mean is large."""
    width = op.width
    centred = op.kind == "layer"
    packer = packer_for(k, op.packing) if op.packing else None
    x = k.operand("x")
    addend = k.operand("addend") if op.adds else None
    weight = k.operand("weight")
    bias = k.operand("bias") if centred else None
    total = k.operand("total") if op.adds else x
    result = packer.declare(k, "result", width) if packer else k.operand("result")

    with k.each_row(k.scalar("rows")) as row:
        sums = k.register(splat(0.0))  # of the values if they are to be centred, and else of their squares
        for start, lanes in vectors(k, width):
            value = k.let(x.load((row, start), lanes))
            if addend and op.addend_scale is not None:
                value = k.let(fma(addend.load((row, start), lanes), op.addend_scale, value))
                total[row, start] = value
            value = padded(k, value, 0.0)
            sums.value = sums.value + value if centred else fma(value, value, sums.value)
        if centred:
            mean = k.let(sum_lanes(k, sums.value) / float(width))
            sums.value = splat(0.0)
            for start, lanes in vectors(k, width):
                value = k.let(padded(k, total.load((row, start), lanes) - mean, 0.0))
                sums.value = fma(value, value, sums.value)
        factor = inverse_rms(k, sum_lanes(k, sums.value), width, op.epsilon)

        normed = k.scratch("float32", width) if packer else result.view(row)
        for start, lanes in vectors(k, width):
            value = total.load((row, start), lanes)
            gain = weight.load(start, lanes)
            if bias:
                normed[start] = fma((value - mean) * factor, gain, bias.load(start, lanes))
            else:
                normed[start] = value * factor * gain
        if packer:
            packer.pack_row(k, normed, result, row)


def group_norm(k: CpuBuilder, op: GroupNorm) -> None:
    size = op.group_width
    x = k.operand("x")
    weight = k.operand("weight")
    gates = k.operand("gates") if op.gate else None
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row, k.loop(0, op.width, size) as first:
        group = x.view(row, first, shape=(size,))
        factor = inverse_rms(k, sum_of_squares(k, group), size, op.epsilon)
        for start, lanes in vectors(k, size):
            gain = weight.load(start if op.shared_weight else first + start, lanes)
            value = group.load(start, lanes) * factor * gain
            if op.gate and gates:
                value = value * silu(k, gates.load((row, op.gate.start + first + start), lanes))
            result[row, first + start] = value
