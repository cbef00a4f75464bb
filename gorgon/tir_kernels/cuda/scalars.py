"""A thread's own arithmetic, and its loads and stores of four values at a time."""

import math
from collections.abc import Sequence

from tvm import tirx

from gorgon.formats.weights.base import FLOAT16_MAX
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, clamp, constant
from gorgon.tir_kernels.dsl.vector import take_lanes

LOG2_E = math.log2(math.e)


def exp2(k: Builder, x: Expr) -> Expr:
    return ptx.exp2(k, x)[0]


def exp(k: Builder, x: Expr) -> Expr:
    return exp2(k, x * LOG2_E)


def silu(k: Builder, x: Expr) -> Expr:
    x = k.let(x)
    return x * ptx.reciprocal(k, exp2(k, x * -LOG2_E) + 1.0)[0]


def saturated_halves(k: Builder, first: Expr, second: Expr) -> Expr:
    return ptx.to_halves(k, clamp(first, -FLOAT16_MAX, FLOAT16_MAX), clamp(second, -FLOAT16_MAX, FLOAT16_MAX))[0]


def split(k: Builder, vector: Expr, lanes: int) -> list[Expr]:
    vector = k.let(vector)
    return [take_lanes(vector, range(lane, lane + 1)) for lane in range(lanes)] if lanes > 1 else [vector]


def join(values: Sequence[Expr]) -> Expr:
    if len(values) == 1:
        return values[0]
    return tirx.Shuffle(list(values), [tirx.const(lane, "int32") for lane in range(len(values))])


def load_four(k: Builder, row: Array, start: Expr, fill: float = 0.0) -> list[Expr]:
    """From a multiple of four on, with `fill` past the end. A row whose length four divides must be aligned."""
    [size], start = row.shape, k.let(start)
    if size % 4:
        filler = constant(fill, row.dtype)
        return [k.let(tirx.if_then_else(start + lane < size, row[start + lane], filler)) for lane in range(4)]
    vector = k.register(fill, f"{row.dtype}x4")
    with k.when(start < size):
        vector.value = row.load(start, 4)
    return split(k, vector.value, 4)


def store_four(k: Builder, row: Array, start: Expr, values: Sequence[Expr]) -> None:
    [size], start = row.shape, k.let(start)
    lanes = 1 if size % 4 else 4
    for first in range(0, 4, lanes):
        with k.when(start + first < size):
            row[start + first] = join(values[first : first + lanes])
