"""Operators on packed weights: the matmul with its input and its epilogue, and the embedding."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.state import IMAGE_ROW, Place
from gorgon.formats.weights import PANEL, InputPacking, WeightFormat
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.activations import Activation, activate, activated_width, is_gated
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.step import Step


def packed_weight(format: WeightFormat, outputs: int, inputs: int) -> Operand:
    return Operand(format.packed_shape(outputs, inputs), format.dtype)


def packed_rows(width: int) -> Operand:
    return Operand(("rows", width), opaque=True)


@dataclass(frozen=True)
class Dequantize(Operator):
    """Expands a packed matrix to float32 [inputs, outputs]. A fusion normally removes it."""

    name = "dequantize"
    format: WeightFormat
    out_features: int
    in_features: int

    @property
    def inputs(self) -> Operands:
        return {"weight": packed_weight(self.format, self.out_features, self.in_features)}

    @property
    def outputs(self) -> Operands:
        return {"result": Operand((self.in_features, self.out_features))}

    @property
    def label(self) -> str:
        return f"dequantize_{self.format.name}_{self.out_features}x{self.in_features}"

    def reference(self, weight: np.ndarray) -> Arrays:
        return {"result": self.format.decode(weight)[: self.out_features, : self.in_features].T}


@dataclass(frozen=True)
class PackInput(Operator):
    """Puts rows into the form in which a matmul takes them. A back end may round them: to int8, or to float16."""

    name = "pack_input"
    width: int
    packing: InputPacking

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(self.width)}

    @property
    def outputs(self) -> Operands:
        return {"packed": packed_rows(self.width)}

    @property
    def label(self) -> str:
        return f"pack_{self.packing}_{self.width}"

    def reference(self, x: np.ndarray) -> Arrays:
        return {"packed": x}


@dataclass(frozen=True)
class Matmul(Operator):
    """result = activation(x @ weight.T + bias), where x comes from `PackInput` and the weight is never expanded."""

    name = "matmul"
    format: WeightFormat
    out_features: int  # with a gated activation, the gate's and the up projection's together
    in_features: int
    bias: bool = False
    activation: Activation | None = None

    @property
    def inputs(self) -> Operands:
        inputs = {
            "x": packed_rows(self.in_features),
            "weight": packed_weight(self.format, self.out_features, self.in_features),
        }
        if self.bias:
            inputs["bias"] = Operand((round_up(self.out_features, PANEL),))
        return inputs

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(activated_width(self.out_features, self.activation))}

    @property
    def label(self) -> str:
        label = f"matmul_{self.format.name}_{self.out_features}x{self.in_features}"
        if self.bias:
            label += "_bias"
        return f"{label}_{self.activation}" if self.activation else label

    def reference(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> Arrays:
        matrix = self.format.decode(weight)[:, : self.in_features]
        sums = x.astype(float) @ matrix.T
        if bias is not None:
            sums += bias
        width = activated_width(self.out_features, self.activation)
        return {"result": activate(self.activation, sums)[:, :width]}


@dataclass(frozen=True)
class Activate(Operator):
    """Applies an activation. A gated one takes columns that alternate between 16 gates and their 16 up outputs."""

    name = "activate"
    activation: Activation
    width: int  # of the result

    @property
    def inputs(self) -> Operands:
        return {"x": rows_of(round_up(2 * self.width, PANEL) if is_gated(self.activation) else self.width)}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"{self.activation}_{self.width}"

    def reference(self, x: np.ndarray) -> Arrays:
        return {"result": activate(self.activation, x)[:, : self.width]}


@dataclass(frozen=True)
class Embed(Operator):
    """Looks up each row's token, or its position, in a packed matrix. An index past the end reads the last entry.

    The table has the layout of any other matrix, so that a tied output layer is stored once.
    """

    name = "embed"
    reads_state = True
    format: WeightFormat
    entries: int
    width: int
    by_position: bool = False
    image_entry: int = 0  # that the rows of an image read

    @property
    def inputs(self) -> Operands:
        return {"table": packed_weight(self.format, self.entries, self.width)}

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"embed_{self.format.name}_{self.width}"

    def reference(self, step: Step, table: np.ndarray) -> Arrays:
        wanted = step.row_place[:, Place.POSITION] if self.by_position else step.row_token
        indices = np.minimum(np.where(wanted == IMAGE_ROW, self.image_entry, wanted)[: step.rows], self.entries - 1)
        return {"result": self.format.decode(table)[indices, : self.width]}
