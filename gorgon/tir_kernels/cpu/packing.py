"""Turns rows of floats into a matmul's input: grouped, zero-padded and, for q8 and q4 weights, rounded to int8."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from gorgon.formats.weights.layout import FORMATS, RECORD_OFFSET, RECORD_SCALE, RECORD_VALUES, RECORD_WORDS
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel, cast
from gorgon.tir_kernels.dsl.vector import absolute, bits, ceil_div, max_lanes, padded, round_to_int, select, sum_lanes


def packed_type(rows: Expr, size: int, quantized: bool) -> tuple[str, tuple[Expr, ...]]:
    dtype, record = ("int32", RECORD_WORDS) if quantized else ("float32", _group(quantized))
    return dtype, (ceil_div(size, _group(quantized)), rows, record)


def packed_rows(k: Builder, name: str, rows: Expr, size: int, quantized: bool, output: bool = False) -> Array:
    return k.tensor(name, *packed_type(rows, size, quantized), output)


def _group(quantized: bool) -> int:
    return FORMATS["q8" if quantized else "f32"].group


@contextmanager
def each_row(k: Builder, rows: Expr) -> Iterator[Expr]:
    """For work so light that a few rows are not worth a second thread."""
    run = k.rows_per_task
    with k.parallel(ceil_div(rows, run)) as task, k.loop(task * run, tirx.min(rows, (task + 1) * run)) as row:
        yield row


def pack_row(k: Builder, values: Array, packed: Array, row: Expr) -> None:
    quantized = packed.dtype == "int32"
    size = _group(quantized)
    whole, rest = divmod(values.shape[0], size)

    def write(group: Expr, vector: Expr) -> None:
        if quantized:
            _quantize(k, k.let(vector), packed.window(group, row))
        else:
            packed[group, row, 0] = vector

    with k.loop(whole) as group:
        write(group, values.load(group * size, size))
    if rest:
        write(whole, padded(k, values.load(whole * size, rest), 0.0, size))


def _quantize(k: Builder, vector: Expr, record: Array) -> None:
    peak = max_lanes(k, absolute(vector))
    integers = k.let(round_to_int(vector * select(peak > 1e-30, 127.0 / peak, 0.0)))
    record[0] = tirx.reinterpret(f"int32x{RECORD_VALUES}", cast(integers, "int8"))
    record[RECORD_SCALE] = bits(peak * (1 / 127), "int32")
    total = sum_lanes(k, integers)
    for weight_bits, index in RECORD_OFFSET.items():
        record[index] = total * -(1 << (weight_bits - 1))


def pack(size: int, quantized: bool) -> Kernel:
    k = Builder(f"{'quantize' if quantized else 'pack'}_{size}")
    rows = k.scalar("rows")
    x = k.tensor("x", "float32", (rows, size))
    packed = packed_rows(k, "packed", rows, size, quantized, output=True)
    with each_row(k, rows) as row:
        pack_row(k, x.window(row), packed, row)
    return k.finish()
