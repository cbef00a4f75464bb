"""Operators that clamp rows between learned bounds. `bounds` holds the lowest and the highest value of each clamp."""

from dataclasses import dataclass

import numpy as np

from gorgon.tir_kernels.ops.activations import Activation, activate
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of


@dataclass(frozen=True)
class Clamp(Operator):
    """Clamps each part between its own bounds, and joins them along their columns."""

    name = "clamp"
    widths: tuple[int, ...]

    @property
    def parts(self) -> Operands:
        return {f"part{index}": rows_of(width) for index, width in enumerate(self.widths)}

    @property
    def inputs(self) -> Operands:
        return {**self.parts, "bounds": Operand((2 * len(self.widths),))}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(sum(self.widths))}

    @property
    def label(self) -> str:
        return "_".join(["clamp", *map(str, self.widths)])

    def reference(self, bounds: np.ndarray, **parts: np.ndarray) -> Arrays:
        pairs = zip(self.parts, bounds.reshape(-1, 2), strict=True)
        return {"result": np.hstack([parts[name].clip(*pair) for name, pair in pairs])}


@dataclass(frozen=True)
class ClampedGate(Operator):
    """result = clamp(activation(clamp(gate)) * clamp(up)). The bounds are those of gate, up and result."""

    name = "clamped_gate"
    activation: Activation
    width: int

    @property
    def inputs(self) -> Operands:
        return {"gate": rows_of(self.width), "up": rows_of(self.width), "bounds": Operand((6,))}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"clamped_gate_{self.activation}_{self.width}"

    def reference(self, gate: np.ndarray, up: np.ndarray, bounds: np.ndarray) -> Arrays:
        of_gate, of_up, of_result = bounds.reshape(3, 2)
        return {"result": (activate(self.activation, gate.clip(*of_gate)) * up.clip(*of_up)).clip(*of_result)}
