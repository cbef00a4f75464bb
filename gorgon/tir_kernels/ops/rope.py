"""The tables of rotary position embedding (RoPE), which `RopeAndStore` applies."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.state import IMAGE_ROWS, Place
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator
from gorgon.tir_kernels.ops.step import Step
from gorgon.tir_kernels.ops.supplied import rope_positions


@dataclass(frozen=True)
class RopeTable(Operator):
    """Computes magnitude * cos and magnitude * sin of position * frequency for each row, once for all layers.

    With `long_after` (LongRoPE), a second set of frequencies follows the first, and serves contexts longer than that.
    """

    name = "rope_table"
    reads_state = True
    pairs: int  # of elements that are rotated in each head
    magnitude: float = 1.0
    long_after: int = 0

    @property
    def inputs(self) -> Operands:
        return {"frequencies": Operand((2 * self.pairs if self.long_after else self.pairs,))}

    @property
    def outputs(self) -> Operands:
        return {"cos_sin": Operand(("rows", 2, self.pairs))}

    @property
    def label(self) -> str:
        return f"rope_table_{self.pairs}"

    def reference(self, step: Step, frequencies: np.ndarray) -> Arrays:
        first = self.pairs if 0 < self.long_after < step.context_size[0] else 0
        # The angle is rounded to float32, as it is in training.
        angles = (self._positions(step).astype(np.float32) * frequencies[first : first + self.pairs]).astype(float)
        return {"cos_sin": self.magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=1)}

    def _positions(self, step: Step) -> np.ndarray:
        return step.row_place[: step.rows, Place.POSITION, None]


@dataclass(frozen=True)
class MRopeTable(RopeTable):
    """The same for interleaved M-RoPE (Qwen3-VL), in which a row has a position in time, in height and in width.

    The pairs take those three axes in turn, until an axis has had its section of them. The others take time.
    """

    name = "mrope_table"
    capabilities = (IMAGE_ROWS,)
    sections: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        return f"mrope_table_{self.pairs}"

    def _positions(self, step: Step) -> np.ndarray:
        axes = np.zeros(self.pairs, int)
        for axis, section in enumerate(self.sections):
            axes[axis : 3 * section : 3] = axis
        return np.array([rope_positions(step, row)[axes] for row in range(step.rows)])
