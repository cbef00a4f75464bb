"""The arithmetic of `Int8KvFormat`, which all back ends share, for scalars and vectors."""

from tvm import tirx

from gorgon.formats.kv import LARGEST_CODE, LARGEST_SCALE
from gorgon.tir_kernels.dsl.expressions import Expr, clamp, like, select
from gorgon.tir_kernels.dsl.maths import round_to_int


def unrounded_scale(peak: Expr) -> Expr:
    """Returns the scale of a head with that largest magnitude, which has yet to be rounded to float16."""
    return tirx.min(peak * (1 / LARGEST_CODE), like(LARGEST_SCALE, peak))


def inverse_scale(scale: Expr) -> Expr:
    return select(scale > 0.0, 1.0 / scale, 0.0)


def to_code(value: Expr, inverse: Expr) -> Expr:
    """Returns the int32 code of an element. A scale that was rounded down can put it out of range."""
    return round_to_int(clamp(value * inverse, -LARGEST_CODE, LARGEST_CODE))
