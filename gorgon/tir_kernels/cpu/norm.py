"""RMSNorm and LayerNorm, optionally with the residual addition before and the packing for a matmul after."""

from tvm import tirx

from gorgon.tir_kernels.cpu.packing import each_row, pack_row, packed_rows
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel
from gorgon.tir_kernels.dsl.vector import fma, padded, splat, sum_lanes, vectors


def rms_norm(size: int, epsilon: float, add: bool = False, quantized: bool | None = None, scale: float = 1.0) -> Kernel:
    """Yields `x + scale * addend` if `add`, then the normed rows: as floats, or packed if `quantized` is not None."""
    return _norm(size, epsilon, add, quantized, scale, centred=False)


def layer_norm(
    size: int, epsilon: float, add: bool = False, quantized: bool | None = None, scale: float = 1.0
) -> Kernel:
    """As `rms_norm`, but takes the mean away first and adds a bias last."""
    return _norm(size, epsilon, add, quantized, scale, centred=True)


def declare_rows(
    k: Builder, rows: Expr, size: int, add: bool, centred: bool
) -> tuple[Array, Array | None, Array, Array | None, Array]:
    """x, the addend, the weight, the bias, and the rows to norm: their sum if `add`, which is then the first output."""
    x = k.tensor("x", "float32", (rows, size))
    addend = k.tensor("addend", "float32", (rows, size)) if add else None
    weight = k.tensor("weight", "float32", (size,))
    bias = k.tensor("bias", "float32", (size,)) if centred else None
    return x, addend, weight, bias, k.tensor("total", "float32", (rows, size), output=True) if add else x


def _norm(size: int, epsilon: float, add: bool, quantized: bool | None, scale: float, centred: bool) -> Kernel:
    packing = {None: "", False: "_pack", True: "_quantize"}[quantized]
    k = Builder(f"{'add_' * add}{'layer' if centred else 'rms'}_norm{packing}_{size}")
    rows = k.scalar("rows")
    x, addend, weight, bias, total = declare_rows(k, rows, size, add, centred)
    if quantized is None:
        result = k.tensor("result", "float32", (rows, size), output=True)
    else:
        result = packed_rows(k, "result", rows, size, quantized, output=True)

    with each_row(k, rows) as row:
        sums = k.register(splat(0.0))  # of squares, or first of values if centred
        for start, lanes in vectors(k, size):
            value = k.let(x.load((row, start), lanes))
            if addend:
                value = k.let(fma(addend.load((row, start), lanes), scale, value))
                total[row, start] = value
            value = padded(k, value, 0.0)
            sums.value = sums.value + value if centred else fma(value, value, sums.value)
        if centred:
            mean, sums.value = k.let(sum_lanes(k, sums.value) / float(size)), splat(0.0)
            for start, lanes in vectors(k, size):
                value = k.let(padded(k, total.load((row, start), lanes) - mean, 0.0))
                sums.value = fma(value, value, sums.value)
        factor = k.let(1.0 / tirx.sqrt(sum_lanes(k, sums.value) / float(size) + epsilon))
        normed = result.window(row) if quantized is None else k.scratch("float32", size)
        for start, lanes in vectors(k, size):
            value, gain = total.load((row, start), lanes), weight.load(start, lanes)
            normed[start] = (
                fma((value - mean) * factor, gain, bias.load(start, lanes)) if bias else value * factor * gain
            )
        if quantized is not None:
            pack_row(k, normed, result, row)
    return k.finish()
