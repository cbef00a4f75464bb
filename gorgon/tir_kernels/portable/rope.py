"""The cosines and sines of rotary position embedding (RoPE; Su et al., 2021)."""

import math

from tvm import tirx

from gorgon.formats.state import Offset, Place
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, Number, cast, equal, like, select
from gorgon.tir_kernels.dsl.maths import fma, log, polynomial
from gorgon.tir_kernels.dsl.vector import iota, vectors
from gorgon.tir_kernels.ops.attention import RopeAndStore
from gorgon.tir_kernels.ops.rope import MRopeTable, RopeTable
from gorgon.tir_kernels.portable.supplied import supplied_index

COS = 0
SIN = 1

_AXES = (Offset.TIME, Offset.HEIGHT, Offset.WIDTH)
_TERMS = 11  # of a Taylor series, which make it exact in float32 between -pi and pi


def rope_table(k: Builder, op: RopeTable) -> None:
    """The angle is rounded to float32, as in training. All later steps are in float64, and so lose nothing more."""
    rows = k.scalar("rows")
    frequencies = k.operand("frequencies")
    cos_sin = k.operand("cos_sin")
    if op.long_after:
        first = select(k.state.context_size[0] > op.long_after, op.pairs, 0)
        frequencies = frequencies.view(first, shape=(op.pairs,))
    with k.each_row(rows) as row:
        positions = _positions(k, op, row)
        for start, lanes in vectors(k, op.pairs):
            position = _of_pairs(k, op, positions, start, lanes) if isinstance(op, MRopeTable) else positions[0]
            store_cos_sin(k, cos_sin.view(row), start, frequencies.load(start, lanes) * position, op.magnitude)


def store_cos_sin(k: Builder, cos_sin: Array, start: Index, angle: Expr, magnitude: float = 1.0) -> None:
    """Fills one row's table from that pair on. No angle is negative."""
    angle = k.let(cast(angle, "float64"))
    turns = cast(cast(fma(angle, 1 / math.tau, like(0.5, angle)), "int32"), "float64")
    angle = k.let(fma(turns, -math.tau, angle))
    square = k.let(angle * angle)
    cos_sin[COS, start] = cast(polynomial(square, _series(magnitude, lowest_power=0)), "float32")
    cos_sin[SIN, start] = cast(polynomial(square, _series(magnitude, lowest_power=1)) * angle, "float32")


def _positions(k: Builder, op: RopeTable, row: Expr) -> list[Expr]:
    """Returns the row's position on each axis, as float32."""
    s = k.state
    position = k.let(s.row_place[row, Place.POSITION])
    if not isinstance(op, MRopeTable):
        return [k.let(cast(position, "float32"))]
    index = supplied_index(k, row)
    shift = k.let(s.rope_shift[s.row_place[row, Place.SLOT]])
    offsets = [tirx.if_then_else(index < 0, shift, s.supplied_offsets[index, axis]) for axis in _AXES]
    return [k.let(cast(position + offset, "float32")) for offset in offsets]


def _of_pairs(k: Builder, op: MRopeTable, positions: list[Expr], start: Index, lanes: int) -> Expr:
    """Returns the position by which each of those pairs turns."""
    pairs = k.let(iota(start, lanes))
    turns = k.let(tirx.truncdiv(pairs, like(len(_AXES), pairs)))
    axes = k.let(pairs - turns * len(_AXES))
    chosen = positions[0]
    for axis, section in list(enumerate(op.sections))[1:]:
        chosen = select(equal(axes, axis), select(turns < section, positions[axis], chosen), chosen)
    return k.let(chosen)


def query_scale(k: Builder, op: RopeAndStore, row: Expr) -> Number:
    if not op.growth:
        return op.scale
    periods = k.state.row_place[row, Place.POSITION] // op.growth.period
    return k.let((log(k, cast(periods + 1, "float32")) * op.growth.beta + 1.0) * op.scale)


def _series(magnitude: float, lowest_power: int) -> list[float]:
    """Returns the coefficients of cos(x), or of sin(x) / x, as a polynomial in x**2."""
    return [(-1) ** term * magnitude / math.factorial(2 * term + lowest_power) for term in reversed(range(_TERMS))]
