"""RMSNorm and LayerNorm, over whole rows or over groups of their columns."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from gorgon.formats.weights import InputPacking
from gorgon.tir_kernels.ops.activations import silu
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.linear import packed_rows
from gorgon.tir_kernels.ops.rows import ColumnSlice


def rms_normed(x: np.ndarray, epsilon: float) -> np.ndarray:
    """Divides by the root mean square of the last axis."""
    return x / np.sqrt(np.mean(x.astype(float) ** 2, axis=-1, keepdims=True) + epsilon)


@dataclass(frozen=True)
class Norm(Operator):
    """RMSNorm or LayerNorm, with the residual addition before it and a matmul's packing after it if they are fused.

    total  = x + addend_scale * addend
    rms:     result = total / sqrt(mean(total ** 2) + epsilon) * weight
    layer:   result = (total - mean(total)) / sqrt(var(total) + epsilon) * weight + bias
    """

    name = "norm"
    kind: Literal["rms", "layer"]
    width: int
    epsilon: float
    addend_scale: float | None = None  # None if there is no addition
    packing: InputPacking | None = None  # None if the result is plain rows

    @property
    def adds(self) -> bool:
        return self.addend_scale is not None

    @property
    def inputs(self) -> Operands:
        inputs = {"x": rows_of(self.width)}
        if self.adds:
            inputs["addend"] = rows_of(self.width)
        inputs["weight"] = Operand((self.width,))
        if self.kind == "layer":
            inputs["bias"] = Operand((self.width,))
        return inputs

    @property
    def outputs(self) -> Operands:
        result = packed_rows(self.width) if self.packing else rows_of(self.width)
        return {"total": rows_of(self.width), "result": result} if self.adds else {"result": result}

    @property
    def label(self) -> str:
        prefix = "add_" if self.adds else ""
        suffix = f"_pack_{self.packing}" if self.packing else ""
        return f"{prefix}{self.kind}_norm{suffix}_{self.width}"

    def reference(
        self, x: np.ndarray, weight: np.ndarray, addend: np.ndarray | None = None, bias: np.ndarray | None = None
    ) -> Arrays:
        total = x.astype(float)
        if addend is not None and self.addend_scale is not None:
            total += self.addend_scale * addend.astype(float)
        if self.kind == "layer":
            result = rms_normed(total - total.mean(axis=1, keepdims=True), self.epsilon) * weight + bias
        else:
            result = rms_normed(total, self.epsilon) * weight
        return {"total": total, "result": result} if self.adds else {"result": result}


@dataclass(frozen=True)
class AddNormed(Operator):
    """result = (x + RMSNorm(addend)) * scale. It ends a block whose result is normed before it joins the stream."""

    name = "add_normed"
    width: int
    epsilon: float
    scaled: bool = False  # whether there is a scale, which is one learned number

    @property
    def inputs(self) -> Operands:
        inputs = {"x": rows_of(self.width), "addend": rows_of(self.width), "weight": Operand((self.width,))}
        return {**inputs, "scale": Operand((1,))} if self.scaled else inputs

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"add_normed_scale_{self.width}" if self.scaled else f"add_normed_{self.width}"

    def reference(self, x: np.ndarray, addend: np.ndarray, weight: np.ndarray, scale: np.ndarray | float = 1) -> Arrays:
        return {"result": (x + rms_normed(addend, self.epsilon) * weight) * scale}


@dataclass(frozen=True)
class GroupNorm(Operator):
    """RMSNorm within each group of columns, times silu(gates) if there is a gate. It follows a state update."""

    name = "group_norm"
    groups: int
    group_width: int
    epsilon: float
    shared_weight: bool  # whether all groups have the same weight
    gate: ColumnSlice | None = None

    @property
    def width(self) -> int:
        return self.groups * self.group_width

    @property
    def inputs(self) -> Operands:
        inputs = {
            "x": rows_of(self.width),
            "weight": Operand((self.group_width if self.shared_weight else self.width,)),
        }
        if self.gate:
            inputs["gates"] = rows_of(self.gate.tensor_width)
        return inputs

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        prefix = "gated_" if self.gate else ""
        return f"{prefix}group_norm_{self.groups}x{self.group_width}"

    def reference(self, x: np.ndarray, weight: np.ndarray, gates: np.ndarray | None = None) -> Arrays:
        groups = x.reshape(-1, self.groups, self.group_width)
        normed = rms_normed(groups, self.epsilon) * weight.reshape(-1, self.group_width)
        result = normed.reshape(x.shape)
        if self.gate and gates is not None:
            result *= silu(self.gate.take(gates, self.width))
        return {"result": result}
