"""Puts the host's embeddings in the place of an image's rows, with a task for each row."""

from tvm import tirx

from gorgon.formats.state import IMAGE_ROW, Offset, Place, Supplied
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, equal, select
from gorgon.tir_kernels.dsl.vector import copy, vectors
from gorgon.tir_kernels.ops.supplied import SupplyImageRows


def supplied_index(k: Builder, row: Expr, shift: int = 0) -> Expr:
    """Returns where the host describes the token that lies `shift` after the row's position, or -1."""
    place = k.state.row_place.view(row)
    span = k.state.supplied_span.view(k.let(place[Place.SLOT]))
    offset = k.let(place[Place.POSITION] + shift - span[Supplied.POSITION])
    return k.let(select(tirx.all(offset >= 0, offset < span[Supplied.COUNT]), span[Supplied.INDEX] + offset, -1))


def supply_image_rows(k: Builder, op: SupplyImageRows) -> None:
    s = k.state
    x = k.operand("x")
    embeddings = k.operand("embeddings")
    result = k.operand("result")
    with k.each_row(k.scalar("rows")) as row:
        index = supplied_index(k, row, op.shift)
        with k.when(index >= 0, equal(s.row_token[row], IMAGE_ROW)):
            copy(k, embeddings.view(index), result.view(row), op.width)
            if not op.shift:
                place = s.row_place.view(row)
                place[Place.SHARED] = place[Place.POSITION] + 1 + s.supplied_offsets[index, Offset.AHEAD]
        with k.otherwise():
            for start, lanes in vectors(k, op.width):
                result[row, start] = x.load((row, start), lanes) * op.scale
