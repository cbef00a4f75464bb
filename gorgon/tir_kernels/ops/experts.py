"""A mixture of experts (MoE): the router's top-k, and the experts' matmuls."""

from dataclasses import dataclass

import numpy as np

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.activations import Activation, projected_width
from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.linear import Matmul
from gorgon.tir_kernels.ops.maths import best_first, sigmoid, softmax


@dataclass(frozen=True)
class TopKGating(Operator):
    """Picks each row's `top_k` experts, best first and lowest index first among equals, and weighs them.

    An expert's score is the softmax over all experts, or the sigmoid of its own logit. The weights are the chosen
    scores, which `renormalize` divides by their sum. That makes a softmax the softmax over the chosen logits, so this
    covers both orders of softmax and top-k. NaN counts as minus infinity, and infinities as the largest finite logits:
    the experts are always distinct and the weights finite.

    Sigmoid scores may be ranked as DeepSeek-V3's are. A selection bias is added to them for the choice alone, and only
    the `top_groups` groups whose two best experts have the highest sums take part.
    """

    name = "topk_gating"
    experts: int
    top_k: int
    renormalize: bool
    spare_columns: int = 0  # of the logits, after those of the experts
    scale: float = 1.0  # of the weights
    has_expert_scales: bool = False  # whether each expert's weight has a factor of its own too
    sigmoid: bool = False
    # The rest apply to sigmoid scores only.
    has_selection_bias: bool = False
    groups: int = 1  # of consecutive experts
    top_groups: int = 1
    epsilon: float = 1e-20  # added to the sum that renormalises, since all scores may be zero

    def __post_init__(self) -> None:
        if not self.sigmoid and (self.has_selection_bias or self.drops_groups):
            raise ValueError("a selection bias and groups need sigmoid scores")

    @property
    def drops_groups(self) -> bool:
        return self.top_groups < self.groups

    @property
    def inputs(self) -> Operands:
        inputs = {"logits": rows_of(self.experts + self.spare_columns)}
        if self.has_selection_bias:
            inputs["selection_bias"] = Operand((self.experts,))
        if self.has_expert_scales:
            inputs["expert_scales"] = Operand((self.experts,))
        return inputs

    @property
    def outputs(self) -> Operands:
        return {"chosen": Operand(("rows", self.top_k), "int32"), "weights": rows_of(self.top_k)}

    @property
    def label(self) -> str:
        return f"{'sigmoid_' * self.sigmoid}top_{self.top_k}_of_{self.experts}"

    def reference(
        self, logits: np.ndarray, selection_bias: np.ndarray | None = None, expert_scales: np.ndarray | None = None
    ) -> Arrays:
        largest = float(np.finfo(np.float32).max)
        logits = np.nan_to_num(logits[:, : self.experts], nan=-largest, neginf=-largest, posinf=largest)
        scores = sigmoid(logits) if self.sigmoid else softmax(logits)
        keys = scores if self.sigmoid else logits
        if selection_bias is not None:
            keys = keys + selection_bias
        if self.drops_groups:
            grouped = keys.reshape(len(keys), self.groups, -1)
            ranks = best_first(np.sort(grouped)[:, :, -2:].sum(axis=2)).argsort()
            keys = np.where(ranks[:, :, None] < self.top_groups, grouped, -np.inf).reshape(keys.shape)
        chosen = best_first(keys)[:, : self.top_k]
        weights = np.take_along_axis(scores, chosen, axis=1)
        if self.renormalize:
            weights /= weights.sum(axis=1, keepdims=True) + self.sigmoid * self.epsilon
        if expert_scales is not None:
            weights *= expert_scales[chosen]
        return {"chosen": chosen, "weights": weights * self.scale}


@dataclass(frozen=True)
class ExpertMatmul(Operator):
    """Runs each row through its chosen experts, which are MLPs, and sums their weighted results in that order.

        result = shared + sum over i of weights[i] * down[chosen[i]] @ activation(gate_up[chosen[i]] @ x)

    With an ungated activation, `gate_up` is the up projection alone. If `biased`, both matmuls add a bias.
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
    biased: bool = False

    @property
    def up_outputs(self) -> int:
        return projected_width(self.width, self.activation)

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
            "gate_up": Operand((self.experts, *format.packed_shape(self.up_outputs, self.hidden)), format.dtype),
            "down": Operand((self.experts, *down.packed_shape(self.hidden, self.width)), down.dtype),
        }
        if self.biased:
            inputs["gate_up_bias"] = Operand((self.experts, round_up(self.up_outputs, PANEL)))
            inputs["down_bias"] = Operand((self.experts, round_up(self.hidden, PANEL)))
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
        gate_up_bias: np.ndarray | None = None,
        down_bias: np.ndarray | None = None,
        shared: np.ndarray | None = None,
        logits: np.ndarray | None = None,
    ) -> Arrays:
        result = np.zeros(x.shape) if shared is None else shared.astype(float)
        if logits is not None:
            result *= sigmoid(logits[:, -1:])
        first = Matmul(self.format, self.up_outputs, self.hidden, activation=self.activation)
        second = Matmul(self.down_format, self.hidden, self.width)
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            first_bias, second_bias = (None if bias is None else bias[expert] for bias in (gate_up_bias, down_bias))
            inner = first.reference(x[rows], gate_up[expert], first_bias)["result"]
            result[rows] += weights[rows, ranks, None] * second.reference(inner, down[expert], second_bias)["result"]
        return {"result": result}
