"""Operators that pick, join, add and scale whole rows."""

from dataclasses import dataclass

import numpy as np

from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.maths import soft_cap
from gorgon.tir_kernels.ops.step import Step


@dataclass(frozen=True)
class ColumnSlice:
    """Where an input lies in a wider tensor, such as a joint projection. Kernels read it there, without a copy."""

    start: int
    tensor_width: int

    def take(self, tensor: np.ndarray, width: int) -> np.ndarray:
        return tensor[..., self.start : self.start + width]


@dataclass(frozen=True)
class Add(Operator):
    """result = x + scale * addend, as one fused multiply-add."""

    name = "add"
    width: int
    scale: float = 1.0

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "addend": rows_of(self.width)}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"add_{self.width}"

    def reference(self, x: np.ndarray, addend: np.ndarray) -> Arrays:
        return {"result": x + self.scale * addend.astype(float)}


@dataclass(frozen=True)
class MultiplyColumns(Operator):
    """result = x * factors[:, start : start + width]."""

    name = "multiply_columns"
    scalars = ("start",)
    width: int
    factors_width: int

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "factors": rows_of(self.factors_width)}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"multiply_columns_{self.width}"

    def reference(self, start: int, x: np.ndarray, factors: np.ndarray) -> Arrays:
        return {"result": x * factors[:, start : start + self.width]}


@dataclass(frozen=True)
class Rescale(Operator):
    """result = scale * x; or with a cap, cap * tanh(scale * x / cap)."""

    name = "rescale"
    width: int
    scale: float
    cap: float | None = None

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width)}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"rescale_{self.width}"

    def reference(self, x: np.ndarray) -> Arrays:
        return {"result": soft_cap(self.scale * x.astype(float), self.cap)}


@dataclass(frozen=True)
class Concat(Operator):
    """Joins tensors along their columns."""

    name = "concat"
    widths: tuple[int, ...]

    @property
    def inputs(self) -> Operands:
        return {f"part{index}": rows_of(width) for index, width in enumerate(self.widths)}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(sum(self.widths))}

    @property
    def label(self) -> str:
        return "_".join(["concat", *map(str, self.widths)])

    def reference(self, **parts: np.ndarray) -> Arrays:
        return {"result": np.hstack([parts[name] for name in self.inputs])}


@dataclass(frozen=True)
class GatherOutputs(Operator):
    """Keeps the rows that need logits: result[i] = x[output_row[i]]."""

    name = "gather_outputs"
    reads_state = True
    width: int

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width)}

    @property
    def outputs(self) -> Operands:
        return {"result": Operand(("outputs", self.width))}

    @property
    def label(self) -> str:
        return f"gather_outputs_{self.width}"

    def reference(self, step: Step, x: np.ndarray) -> Arrays:
        return {"result": x[step.output_row[: step.outputs]]}


@dataclass(frozen=True)
class AccumulateSquares(Operator):
    """totals += sum(x ** 2) over the rows. It gathers the importance matrix that `gorgon calibrate` stores."""

    name = "accumulate_squares"
    width: int

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width), "totals": Operand((self.width,), "float64", updated=True)}

    @property
    def label(self) -> str:
        return f"accumulate_squares_{self.width}"

    def reference(self, x: np.ndarray, totals: np.ndarray) -> Arrays:
        totals += np.sum(x.astype(float) ** 2, axis=0)
        return {}
