"""Functions of one thread's values, on the GPU's fast approximations. `dsl.maths` has those that match a CPU's."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gorgon.formats.weights.base import FLOAT16_MAX
from gorgon.tir_kernels.dsl.expressions import Expr, clamp
from gorgon.tir_kernels.dsl.maths import absolute, softplus_from

if TYPE_CHECKING:
    from gorgon.tir_kernels.gpu.builder import GpuBuilder

LOG2_E = math.log2(math.e)


def fast_exp(k: "GpuBuilder", x: Expr) -> Expr:
    return k.fast_exp2(x * LOG2_E)


def fast_silu(k: "GpuBuilder", x: Expr) -> Expr:
    x = k.let(x)
    return x * k.fast_reciprocal(k.fast_exp2(x * -LOG2_E) + 1.0)


def fast_softplus(k: "GpuBuilder", x: Expr) -> Expr:
    x = k.let(x)
    small = k.fast_exp2(absolute(x) * -LOG2_E)
    return softplus_from(k, x, k.let(small * k.fast_reciprocal(small + 2.0)))


def saturated_halves(k: "GpuBuilder", low: Expr, high: Expr) -> Expr:
    """Packs two floats as float16, and clamps what would overflow that."""
    return k.pack_halves(clamp(low, -FLOAT16_MAX, FLOAT16_MAX), clamp(high, -FLOAT16_MAX, FLOAT16_MAX))


def sum_in_order(values: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, values)
