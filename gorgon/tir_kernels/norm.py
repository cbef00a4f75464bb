"""RMSNorm, optionally with the residual addition before it and the packing for a matmul after it."""

from tvm import tirx

from gorgon.tir_kernels.builder import Builder, Kernel
from gorgon.tir_kernels.packing import each_row, pack_row, packed_rows
from gorgon.tir_kernels.vector import fma, padded, splat, sum_lanes, vectors


def rms_norm(size: int, epsilon: float, add: bool = False, quantized: bool | None = None) -> Kernel:
    """Yields `x + addend` if `add`, then the normed rows: as floats, or packed if `quantized` is not None."""
    packing = {None: "", False: "_pack", True: "_quantize"}[quantized]
    k = Builder(f"{'add_' * add}rms_norm{packing}_{size}")
    rows = k.scalar("rows")
    x = k.tensor("x", "float32", (rows, size))
    addend = k.tensor("addend", "float32", (rows, size)) if add else None
    weight = k.tensor("weight", "float32", (size,))
    total = k.tensor("total", "float32", (rows, size), output=True) if add else x
    if quantized is None:
        result = k.tensor("result", "float32", (rows, size), output=True)
    else:
        result = packed_rows(k, "result", rows, size, quantized, output=True)

    with each_row(k, rows) as row:
        squares = k.register(splat(0.0))
        for start, lanes in vectors(k, size):
            value = k.let(x.load((row, start), lanes))
            if addend:
                value = k.let(value + addend.load((row, start), lanes))
                total[row, start] = value
            value = padded(k, value, 0.0)
            squares.value = fma(value, value, squares.value)
        factor = k.let(1.0 / tirx.sqrt(sum_lanes(k, squares.value) / float(size) + epsilon))
        normed = result.window(row) if quantized is None else k.scratch("float32", size)
        for start, lanes in vectors(k, size):
            normed[start] = total.load((row, start), lanes) * factor * weight.load(start, lanes)
        if quantized is not None:
            pack_row(k, normed, result, row)
    return k.finish()
