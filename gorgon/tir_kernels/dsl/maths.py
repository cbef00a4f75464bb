"""Elementary functions of scalars and vectors. Nothing here calls libm, so no result depends on the platform's."""

import math
from collections.abc import Callable

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Number, bits, cast, clamp, dtype_of, like, select
from gorgon.tir_kernels.dsl.vector import padded, splat, sum_lanes, vectors
from gorgon.tir_kernels.ops.activations import GATE_FUNCTIONS, QUICK_GELU_SLOPE, Activation, ClampedSwiglu

LOWEST = -3.0e38  # stands for minus infinity, whose differences are NaN

# The layout of a float32.
MANTISSA_BITS = 23
EXPONENT_BIAS = 127
MAGNITUDE_MASK = 0x7FFFFFFF
INFINITY_BITS = 0x7F800000  # a larger magnitude is NaN

_ROUNDER = 1.5 * 2**MANTISSA_BITS  # adding it rounds to an integer, and leaves that in the low bits
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3
_EXP_LIMIT = 88.0  # beyond it, the result's exponent would leave float32's range
# ln 2 = HIGH - LOW. The product of HIGH with a small integer is exact (Cody and Waite's reduction).
_LN2_HIGH = 0.693359375
_LN2_LOW = 2.12194440e-4
_EXP_DEGREE = 6
_GELU_CUBIC = 0.044715
# Formula 7.1.26 of Abramowitz and Stegun: erfc(x) = polynomial(t) * t * exp(-x * x), with t = 1 / (1 + P * x).
_ERFC_P = 0.3275911
_ERFC_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def fma(a: Number, b: Number, c: Expr) -> Expr:
    """Returns a * b + c, rounded once wherever the hardware can."""
    return tirx.call_intrin(dtype_of(c), "tirx.fma", like(a, c), like(b, c), c)


def polynomial(x: Expr, coefficients: list[float] | tuple[float, ...]) -> Expr:
    """Evaluates by Horner's rule. The highest power's coefficient comes first."""
    total = like(coefficients[0], x)
    for coefficient in coefficients[1:]:
        total = fma(total, x, like(coefficient, x))
    return total


def magnitude_bits(value: Expr) -> Expr:
    """Returns a float's bits without its sign. They are ordered as magnitudes are, with NaN above infinity."""
    return bits(value, "int32") & MAGNITUDE_MASK


def absolute(value: Expr) -> Expr:
    return bits(magnitude_bits(value), "float32")


def round_to_int(value: Expr) -> Expr:
    """Rounds to nearest, for magnitudes below 2**22."""
    return bits(value + _ROUNDER, "int32") - _ROUNDER_BITS


def exp(k: Builder, x: Expr) -> Expr:
    """Is within 3e-7, relatively. The result is exactly 1 at zero, and exactly 0 below -88."""
    x = k.let(clamp(x, -_EXP_LIMIT, _EXP_LIMIT))
    shifted = k.let(fma(x, math.log2(math.e), like(_ROUNDER, x)))
    exponent = k.let(shifted - _ROUNDER)
    remainder = k.let(fma(exponent, _LN2_LOW, fma(exponent, -_LN2_HIGH, x)))
    series = polynomial(remainder, [1 / math.factorial(power) for power in range(_EXP_DEGREE, -1, -1)])
    power_of_two = bits((bits(shifted, "int32") + EXPONENT_BIAS) << MANTISSA_BITS, "float32")
    return k.let(series * power_of_two)


def _atanh_series(k: Builder, ratio: Expr, degree: int) -> Expr:
    """Returns 2 atanh(ratio) / ratio, by its Taylor series up to that odd degree."""
    square = k.let(ratio * ratio)
    return polynomial(square, [2 / power for power in range(degree, 0, -2)])


def log(k: Builder, x: Expr) -> Expr:
    """Returns the natural logarithm of a positive normal number, as 2 atanh((m - 1) / (m + 1)) of its mantissa m."""
    word = k.let(bits(x, "int32"))
    exponent = k.let((word - _SQRT_HALF_BITS) >> MANTISSA_BITS)  # puts m between sqrt(1/2) and sqrt(2)
    mantissa = k.let(bits(word - (exponent << MANTISSA_BITS), "float32"))
    ratio = k.let((mantissa - 1.0) / (mantissa + 1.0))
    return k.let(fma(cast(exponent, "float32"), math.log(2), _atanh_series(k, ratio, degree=9) * ratio))


def softplus(k: Builder, x: Expr) -> Expr:
    """Returns max(x, 0) + log(1 + e) for e = exp(-|x|). As 2 atanh(e / (2 + e)), the log keeps a small e's digits."""
    x = k.let(x)
    small = exp(k, absolute(x) * -1.0)
    return softplus_from(k, x, k.let(small / (small + 2.0)))


def softplus_from(k: Builder, x: Expr, ratio: Expr) -> Expr:
    """Finishes `softplus`, given e / (2 + e)."""
    return k.let(fma(_atanh_series(k, ratio, degree=13), ratio, (x + absolute(x)) * 0.5))


def sigmoid(k: Builder, x: Expr) -> Expr:
    return like(1.0, x) / (exp(k, x * -1.0) + 1.0)


def soft_cap(k: Builder, x: Expr, cap: float) -> Expr:
    """Returns cap * tanh(x / cap)."""
    growth = exp(k, x * (2 / cap))
    return (growth - 1.0) / (growth + 1.0) * cap


def silu(k: Builder, x: Expr, slope: float = 1.0) -> Expr:
    """Returns x * sigmoid(slope * x)."""
    x = k.let(x)
    return x / (exp(k, x * -slope) + 1.0)


def relu2(k: Builder, x: Expr) -> Expr:
    x = k.let(x)
    return select(x < like(0.0, x), 0.0, x * x)


def gelu_tanh(k: Builder, x: Expr) -> Expr:
    """Returns GELU's tanh approximation, as x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x**3))."""
    x = k.let(x)
    slope = math.sqrt(8 / math.pi)
    return x / (exp(k, x * fma(x * x, -_GELU_CUBIC * slope, like(-slope, x))) + 1.0)


def gelu(k: Builder, x: Expr) -> Expr:
    """Returns x times the normal distribution function, whose tail is within 1e-7."""
    x = k.let(x)
    one = like(1.0, x)
    t = k.let(one / fma(absolute(x), _ERFC_P / math.sqrt(2), one))
    tail = k.let(polynomial(t, _ERFC_COEFFICIENTS) * t * exp(k, x * x * -0.5) * 0.5)
    return x * select(x > like(0.0, x), one - tail, tail)


_FUNCTIONS: dict[Activation, Callable[[Builder, Expr], Expr]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "quick_gelu": lambda k, x: silu(k, x, QUICK_GELU_SLOPE),
    "relu2": relu2,
    "sigmoid": sigmoid,
    "tanh": lambda k, x: soft_cap(k, x, 1.0),
}


def activate(k: Builder, activation: Activation, x: Expr, up: Expr | None = None) -> Expr:
    """Applies an activation. For a gated one, `x` is the gate of `up`."""
    if up is None:
        return _FUNCTIONS[activation](k, x)
    if isinstance(activation, ClampedSwiglu):
        limit = activation.limit
        return silu(k, tirx.min(x, like(limit, x)), activation.alpha) * (clamp(up, -limit, limit) + 1.0)
    return _FUNCTIONS[GATE_FUNCTIONS[activation]](k, x) * up


def sum_of_squares(k: Builder, values: Array) -> Expr:
    squares = k.register(splat(0.0, k.lanes))
    for start, lanes in vectors(k, values.extent()):
        value = padded(k, k.let(values.load(start, lanes)), 0.0)
        squares.value = fma(value, value, squares.value)
    return sum_lanes(k, squares.value)


def inverse_rms(k: Builder, squares: Expr, size: int, epsilon: float) -> Expr:
    """Returns RMSNorm's factor, from the sum of the squares of `size` values."""
    return k.let(1.0 / tirx.sqrt(squares / float(size) + epsilon))
