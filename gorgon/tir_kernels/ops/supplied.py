"""Prompt rows that the host supplies: the embeddings of images, and how their places differ from those of text."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.state import IMAGE_ROW, IMAGE_ROWS, Offset, Place, Supplied
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.step import Step


def supplied_index(step: Step, row: int, shift: int = 0) -> int | None:
    """Returns where the host describes the token that lies `shift` after the row's position, if it does."""
    span = step.supplied_span[step.row_place[row, Place.SLOT]]
    offset = step.row_place[row, Place.POSITION] + shift - span[Supplied.POSITION]
    return int(span[Supplied.INDEX] + offset) if 0 <= offset < span[Supplied.COUNT] else None


def rope_positions(step: Step, row: int) -> np.ndarray:
    """Returns the row's M-RoPE position in time, height and width."""
    slot, position = step.row_place[row, [Place.SLOT, Place.POSITION]]
    index = supplied_index(step, row)
    if index is None:
        return np.full(3, position + step.rope_shift[slot])
    return position + step.supplied_offsets[index, Offset.TIME :]


@dataclass(frozen=True)
class SupplyImageRows(Operator):
    """result = the host's embedding for a row of an image, and scale * x for any other.

    It also raises each row's SHARED by its `Offset.AHEAD`, so that the row sees the rest of its image. A drafter's rows
    hold the token that lies `shift` after their position, and stay causal.
    """

    name = "supply_image_rows"
    updates_state = ("row_place",)
    capabilities = (IMAGE_ROWS,)
    width: int
    scale: float = 1.0
    shift: int = 0

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "embeddings": Operand(("max_rows", self.width))}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"supply_image_rows_{self.width}"

    def reference(self, step: Step, x: np.ndarray, embeddings: np.ndarray) -> Arrays:
        result = self.scale * x.astype(float)
        for row in range(step.rows):
            index = supplied_index(step, row, self.shift)
            if index is not None and step.row_token[row] == IMAGE_ROW:
                result[row] = embeddings[index]
                if not self.shift:
                    ahead = step.supplied_offsets[index, Offset.AHEAD]
                    step.row_place[row, Place.SHARED] = step.row_place[row, Place.POSITION] + 1 + ahead
        return {"result": result}
