"""The part of an embedding lookup that all back ends share."""

from tvm import tirx

from gorgon.formats.state import IMAGE_ROW, Place
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, equal, select
from gorgon.tir_kernels.ops.linear import Embed


def embedded_entry(k: Builder, op: Embed, row: Expr) -> Expr:
    """Returns the entry of the table that a row reads."""
    wanted = k.let(k.state.row_place[row, Place.POSITION] if op.by_position else k.state.row_token[row])
    return k.let(tirx.min(select(equal(wanted, IMAGE_ROW), op.image_entry, wanted), op.entries - 1))
