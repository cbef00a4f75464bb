"""Vector arithmetic shared by the kernels. Nothing here calls libm, so results do not depend on the platform's."""

import math
from collections.abc import Callable, Iterator

from tvm import tirx

from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, cast, constant, lanes_of, vector_type

LANES = Builder.lanes
LOWEST = -3.0e38  # stands for minus infinity, whose differences are NaN
_ROUNDER = 12582912.0  # adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits
_ROUNDER_BITS = 0x4B400000


def ceil_div(size: Expr, unit: int) -> Expr:
    return (size + (unit - 1)) // unit


def round_up(size: int, unit: int = LANES) -> int:
    return ceil_div(size, unit) * unit


def equal(a: Expr, b: Expr) -> Expr:
    """Python's `==` on expressions builds no node until it is converted."""
    return constant(a == b, "bool")


def splat(value: Expr, lanes: int = LANES, dtype: str = "float32") -> Expr:
    return constant(value, vector_type(dtype, lanes))


def iota(start: Expr, lanes: int = LANES) -> Expr:
    return tirx.Ramp(constant(start, "int32"), tirx.const(1, "int32"), lanes) if lanes > 1 else start


def like(value: Expr, model: Expr) -> Expr:
    return constant(value, str(model.ty.dtype))


def select(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    """Evaluates both sides. Numbers and scalars take the type of the other side."""
    model = next((side for side in (chosen, other) if not isinstance(side, int | float)), None)
    element = (
        str(model.ty.dtype).partition("x")[0]
        if model is not None
        else ("int32" if isinstance(chosen, int) else "float32")
    )
    condition = constant(condition, "bool")
    sides = [constant(side, element) for side in (chosen, other)]
    dtype = vector_type(element, max(lanes_of(part) for part in (condition, *sides)))
    return tirx.Select(condition, *(constant(side, dtype) for side in sides))


def bits(value: Expr, dtype: str) -> Expr:
    """Reinterprets each 32-bit lane."""
    return tirx.reinterpret(vector_type(dtype, lanes_of(value)), value)


def fma(a: Expr, b: Expr, c: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(str(c.ty.dtype), "llvm.fmuladd", like(a, c), like(b, c), c)


def absolute(value: Expr) -> Expr:
    return bits(bits(value, "int32") & 0x7FFFFFFF, "float32")


def round_to_int(value: Expr) -> Expr:
    """Rounds to nearest, for magnitudes below 2**22."""
    return bits(value + _ROUNDER, "int32") - _ROUNDER_BITS


def shuffle(vector: Expr, lanes: range) -> Expr:
    return tirx.Shuffle([vector], [tirx.const(lane, "int32") for lane in lanes])


def reduce_lanes(k: Builder, vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Folds a power-of-two number of lanes by halves."""
    vector = k.let(vector)
    while (half := lanes_of(vector) // 2) >= 1:
        vector = k.let(combine(shuffle(vector, range(half)), shuffle(vector, range(half, 2 * half))))
    return k.across(vector, combine)


def sum_lanes(k: Builder, vector: Expr) -> Expr:
    return reduce_lanes(k, vector, lambda a, b: a + b)


def max_lanes(k: Builder, vector: Expr) -> Expr:
    return reduce_lanes(k, vector, tirx.max)


def exp(k: Builder, x: Expr) -> Expr:
    """Within 3e-7, relatively. Exactly 1 at zero and exactly 0 below -88."""
    x = k.let(tirx.min(tirx.max(x, like(-88.0, x)), like(88.0, x)))
    shifted = k.let(fma(x, math.log2(math.e), like(_ROUNDER, x)))
    whole = k.let(shifted - _ROUNDER)
    rest = k.let(fma(whole, 2.12194440e-4, fma(whole, -0.693359375, x)))  # ln 2 in two parts
    series = like(1 / math.factorial(6), x)
    for power in reversed(range(6)):
        series = fma(series, rest, like(1 / math.factorial(power), x))
    return k.let(series * bits((bits(shifted, "int32") + 127) << 23, "float32"))


def log(k: Builder, x: Expr) -> Expr:
    """The natural logarithm of a positive normal number, through the series of 2 atanh((m - 1) / (m + 1))."""
    word = k.let(bits(x, "int32"))
    exponent = k.let((word - 0x3F3504F3) >> 23)  # puts the mantissa m between sqrt(1/2) and sqrt(2)
    mantissa = k.let(bits(word - (exponent << 23), "float32"))
    ratio = k.let((mantissa - 1.0) / (mantissa + 1.0))
    square = k.let(ratio * ratio)
    series = like(2 / 9, ratio)
    for power in (7, 5, 3, 1):
        series = fma(series, square, like(2 / power, ratio))
    return k.let(fma(cast(exponent, "float32"), math.log(2), series * ratio))


def silu(k: Builder, x: Expr) -> Expr:
    x = k.let(x)
    return x / (exp(k, x * -1.0) + 1.0)


def sigmoid(k: Builder, x: Expr) -> Expr:
    return like(1.0, x) / (exp(k, x * -1.0) + 1.0)


def soft_cap(k: Builder, x: Expr, cap: float) -> Expr:
    """cap * tanh(x / cap)."""
    growth = exp(k, x * (2 / cap))
    return (growth - 1.0) / (growth + 1.0) * cap


def gelu_tanh(k: Builder, x: Expr) -> Expr:
    x, slope = k.let(x), math.sqrt(8 / math.pi)
    return x / (exp(k, x * fma(x * x, -0.044715 * slope, like(-slope, x))) + 1.0)


def gelu(k: Builder, x: Expr) -> Expr:
    """The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, which is within 1e-7."""
    x = k.let(x)
    t = k.let(like(1.0, x) / fma(absolute(x), 0.3275911 / math.sqrt(2), like(1.0, x)))
    series = like(1.061405429, x)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = fma(series, t, like(coefficient, x))
    tail = k.let(series * t * exp(k, x * x * -0.5) * 0.5)
    return x * select(x > like(0.0, x), like(1.0, x) - tail, tail)


def prefetch(k: Builder, array: Array, *index: Expr, level: int = 2) -> None:
    """Into that level of cache. The second can have more lines in flight than the first. Any address is safe."""
    read, locality, data = (tirx.const(value, "int32") for value in (0, 4 - level, 1))
    k.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", array.address(*index), read, locality, data))


def vectors(k: Builder, size: int, lanes: int = LANES) -> Iterator[tuple[Expr, int]]:
    """Covers `size` elements: yields (start, lanes) once inside a loop over whole vectors, and once for the rest."""
    if k.team > 1:
        with k.spread(size) as index:
            yield index, 1
        return
    whole = size - size % lanes
    if whole:
        with k.loop(0, whole, lanes) as start:
            yield start, lanes
    if whole < size:
        yield whole, size - whole


def padded(k: Builder, value: Expr, fill: Expr, lanes: int | None = None) -> Expr:
    """Widens a short vector with `fill`."""
    lanes = lanes or k.lanes
    if lanes_of(value) == lanes:
        return value
    dtype = str(value.ty.dtype).partition("x")[0]
    staging = k.scratch(dtype, lanes)
    staging[0] = splat(fill, lanes, dtype)
    staging[0] = value
    return k.let(staging.load(0, lanes))


def copy(k: Builder, source: Array, target: Array, size: int) -> None:
    for start, lanes in vectors(k, size):
        target[start] = source.load(start, lanes)


def argmax(k: Builder, values: Array) -> tuple[Expr, Expr]:
    """The first index of the largest value, and that value. The length must be a multiple of `LANES`."""
    best, where = k.register(values.load(0, LANES)), k.register(splat(0, dtype="int32"))
    with k.loop(LANES, values.shape[0], LANES) as start:
        chunk = k.let(values.load(start, LANES))
        where.value = select(chunk > best.value, start, where.value)
        best.value = tirx.max(chunk, best.value)
    peak = max_lanes(k, best.value)
    indices = select(best.value >= peak, where.value + iota(0), values.shape[0] - 1)
    return reduce_lanes(k, indices, tirx.min), peak
