"""A mixture of experts (MoE): the router's top-k, and the experts' matmuls."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights import WeightFormat
from gorgon.tir_kernels.ops.activations import Activation
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.linear import Matmul
from gorgon.tir_kernels.ops.maths import best_first, sigmoid, softmax


@dataclass(frozen=True)
class TopKGating(Operator):
    """Picks each row's `top_k` experts, best first and lowest index first among equals, and weighs them.

    The weights are the softmax over all experts. With `renormalize` they sum to one, which makes them the softmax over
    the chosen logits, so this covers both orders of softmax and top-k. NaN counts as minus infinity, and infinities
    as the largest finite scores: the experts are always distinct and the weights finite.
    """

    name = "topk_gating"
    experts: int
    top_k: int
    renormalize: bool
    spare_columns: int = 0  # of the logits, after those of the experts

    @property
    def inputs(self) -> Operands:
        return {"logits": rows_of(self.experts + self.spare_columns)}

    @property
    def outputs(self) -> Operands:
        return {"chosen": Operand(("rows", self.top_k), "int32"), "weights": rows_of(self.top_k)}

    @property
    def label(self) -> str:
        return f"top_{self.top_k}_of_{self.experts}"

    def reference(self, logits: np.ndarray) -> Arrays:
        largest = float(np.finfo(np.float32).max)
        scores = np.nan_to_num(logits[:, : self.experts], nan=-largest, neginf=-largest, posinf=largest)
        chosen = best_first(scores)[:, : self.top_k]
        weights = np.take_along_axis(softmax(scores), chosen, axis=1)
        if self.renormalize:
            weights /= weights.sum(axis=1, keepdims=True)
        return {"chosen": chosen, "weights": weights}


@dataclass(frozen=True)
class ExpertMatmul(Operator):
    """Runs each row through its chosen experts, which are gated MLPs, and sums their weighted results in that order.

        result = shared + sum over i of weights[i] * down[chosen[i]] @ activation(gate_up[chosen[i]] @ x)

    `shared` is the result of an expert that every row uses. If `gates_shared`, it is first scaled by the sigmoid of
    the router's last logit.
    """

    name = "expert_matmul"
    format: WeightFormat  # of `gate_up`, and by default of `down`
    experts: int
    top_k: int
    hidden: int
    width: int  # of one expert
    activation: Activation
    has_shared: bool = False
    gates_shared: bool = False
    other_format: WeightFormat | None = None  # of `down`, if that differs

    @property
    def down_format(self) -> WeightFormat:
        return self.other_format or self.format

    @property
    def inputs(self) -> Operands:
        format = self.format
        down = self.down_format
        inputs = {
            "x": rows_of(self.hidden),
            "chosen": Operand(("rows", self.top_k), "int32"),
            "weights": rows_of(self.top_k),
            "gate_up": Operand((self.experts, *format.packed_shape(2 * self.width, self.hidden)), format.dtype),
            "down": Operand((self.experts, *down.packed_shape(self.hidden, self.width)), down.dtype),
        }
        if self.has_shared:
            inputs["shared"] = rows_of(self.hidden)
        if self.gates_shared:
            inputs["logits"] = rows_of(self.experts + 1)
        return inputs

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.hidden)}

    @property
    def label(self) -> str:
        formats = "_".join(format.name for format in (self.format, self.other_format) if format)
        return f"experts_{formats}_{self.top_k}_of_{self.experts}_{self.hidden}x{self.width}"

    def reference(
        self,
        x: np.ndarray,
        chosen: np.ndarray,
        weights: np.ndarray,
        gate_up: np.ndarray,
        down: np.ndarray,
        shared: np.ndarray | None = None,
        logits: np.ndarray | None = None,
    ) -> Arrays:
        result = np.zeros(x.shape) if shared is None else shared.astype(float)
        if logits is not None:
            result *= sigmoid(logits[:, -1:])
        first = Matmul(self.format, 2 * self.width, self.hidden, activation=self.activation)
        second = Matmul(self.down_format, self.hidden, self.width)
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            inner = first.reference(x[rows], gate_up[expert])["result"]
            result[rows] += weights[rows, ranks, None] * second.reference(inner, down[expert])["result"]
        return {"result": result}
