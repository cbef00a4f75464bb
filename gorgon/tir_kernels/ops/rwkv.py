"""The work of an RWKV layer that lies between its matmuls and its recurrence."""

import math
from dataclasses import dataclass

import numpy as np

from gorgon.tir_kernels.ops.base import Arrays, Operand, Operands, Operator, rows_of
from gorgon.tir_kernels.ops.maths import sigmoid
from gorgon.tir_kernels.ops.norms import rms_normed

FASTEST_LOG_DECAY = -math.exp(-0.5)  # of RWKV-7
SHORTEST_KEY = 1e-12  # a shorter one is divided by this, and not by its length


@dataclass(frozen=True)
class MultiplyAdd(Operator):
    """result{i} = x + addend * factor{i}, for each of `count` factors.

    With the previous token's x less this token's as the addend, these are the mixes of a token shift.
    """

    name = "multiply_add"
    width: int
    count: int
    per_row: bool  # whether each row has factors of its own

    @property
    def factor_names(self) -> list[str]:
        return [f"factor{index}" for index in range(self.count)]

    @property
    def inputs(self) -> Operands:
        factor = rows_of(self.width) if self.per_row else Operand((self.width,))
        return {"x": rows_of(self.width), "addend": rows_of(self.width), **dict.fromkeys(self.factor_names, factor)}

    @property
    def outputs(self) -> Operands:
        return {f"result{index}": rows_of(self.width) for index in range(self.count)}

    @property
    def label(self) -> str:
        return f"multiply_add_{'rows_' if self.per_row else ''}{self.count}x{self.width}"

    def reference(self, x: np.ndarray, addend: np.ndarray, **factors: np.ndarray) -> Arrays:
        pairs = zip(self.outputs, self.factor_names, strict=True)
        return {result: x + addend.astype(float) * factors[factor] for result, factor in pairs}


@dataclass(frozen=True)
class PrepareWkv7(Operator):
    """Makes the inputs of RWKV-7's recurrence, and the bonus that joins its output. Sums and norms cover one head.

    decay = -exp(-0.5) * sigmoid(raw_decay)
    a     = -normalised(raw_key * k_k)
    b     = -a * sigmoid(rate)
    key   = raw_key * (1 + (sigmoid(rate) - 1) * k_a)
    value = raw_value + (first_value - raw_value) * sigmoid(first_share)
    bonus = sum(receptance * key * r_k) * value
    """

    name = "prepare_wkv7"
    heads: int
    head_size: int
    value_residual: bool  # without it, as in the first layer, value = raw_value

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def inputs(self) -> Operands:
        residual = ["first_value", "first_share"] if self.value_residual else []
        return {
            **dict.fromkeys(
                ["receptance", "raw_decay", "raw_key", "raw_value", "rate", *residual], rows_of(self.width)
            ),
            **dict.fromkeys(["k_k", "k_a", "r_k"], Operand((self.width,))),
        }

    @property
    def outputs(self) -> Operands:
        return dict.fromkeys(["decay", "key", "value", "a", "b", "bonus"], rows_of(self.width))

    @property
    def label(self) -> str:
        return f"prepare_wkv7_{'residual_' if self.value_residual else ''}{self.heads}x{self.head_size}"

    def reference(self, **inputs: np.ndarray) -> Arrays:
        given = {name: each.astype(float).reshape(-1, self.heads, self.head_size) for name, each in inputs.items()}
        rate = sigmoid(given["rate"])
        removed = given["raw_key"] * given["k_k"]
        removed /= np.maximum(np.linalg.norm(removed, axis=-1, keepdims=True), SHORTEST_KEY)
        key = given["raw_key"] * (1 + (rate - 1) * given["k_a"])
        value = given["raw_value"]
        if self.value_residual:
            value = value + (given["first_value"] - value) * sigmoid(given["first_share"])
        outputs = {
            "decay": FASTEST_LOG_DECAY * sigmoid(given["raw_decay"]),
            "key": key,
            "value": value,
            "a": -removed,
            "b": removed * rate,
            "bonus": np.sum(given["receptance"] * key * given["r_k"], axis=-1, keepdims=True) * value,
        }
        return {name: each.reshape(-1, self.width) for name, each in outputs.items()}


@dataclass(frozen=True)
class FinishWkv(Operator):
    """result = (LayerNorm of each head of x + bonus) * gates. It follows RWKV's recurrence."""

    name = "finish_wkv"
    heads: int
    head_size: int
    epsilon: float
    has_bonus: bool

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def inputs(self) -> Operands:
        return {
            **dict.fromkeys(["x", "gates", "bonus"] if self.has_bonus else ["x", "gates"], rows_of(self.width)),
            **dict.fromkeys(["weight", "bias"], Operand((self.width,))),
        }

    @property
    def outputs(self) -> Operands:
        return {"result": rows_of(self.width)}

    @property
    def label(self) -> str:
        return f"finish_wkv_{'bonus_' if self.has_bonus else ''}{self.heads}x{self.head_size}"

    def reference(
        self, x: np.ndarray, gates: np.ndarray, weight: np.ndarray, bias: np.ndarray, bonus: np.ndarray | float = 0.0
    ) -> Arrays:
        heads = x.astype(float).reshape(-1, self.heads, self.head_size)
        normed = rms_normed(heads - heads.mean(axis=-1, keepdims=True), self.epsilon).reshape(x.shape)
        return {"result": (normed * weight + bias + bonus) * gates}
