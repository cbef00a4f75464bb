"""The activations that a matmul can apply to its sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gorgon.formats.weights import PANEL
from gorgon.tir_kernels.ops.maths import sigmoid

QUICK_GELU_SLOPE = 1.702


@dataclass(frozen=True)
class ClampedSwiglu:
    """g * sigmoid(alpha * g) * (u + 1), where g is the gate clamped from above and u the up output from both sides."""

    alpha: float
    limit: float

    def __str__(self) -> str:
        return "clamped_swiglu"


Function: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu2", "sigmoid", "tanh"]
Activation: TypeAlias = ClampedSwiglu | Function | Literal["swiglu", "geglu", "geglu_tanh"]

# A gated activation is function(gate) * up. Each panel of its matrix holds 16 gate outputs, then their up outputs.
GATE_FUNCTIONS: dict[Activation, Function] = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def is_gated(activation: Activation | None) -> bool:
    return activation in GATE_FUNCTIONS or isinstance(activation, ClampedSwiglu)


def projected_width(width: int, activation: Activation | None) -> int:
    """Returns how many outputs a matrix needs for `width` columns to be left after the activation."""
    return 2 * width if is_gated(activation) else width


def activated_width(outputs: int, activation: Activation | None) -> int:
    """Returns how many columns are left of a matrix's outputs after the activation."""
    return outputs // 2 if is_gated(activation) else outputs


def activate(activation: Activation | None, x: np.ndarray) -> np.ndarray:
    """Applies an activation to rows. A gated one takes whole panels, and returns half as many columns."""
    if activation is None:
        return x
    if not is_gated(activation):
        return _FUNCTIONS[activation](x)
    panels = x.reshape(len(x), -1, 2, PANEL // 2)
    gate = panels[:, :, 0].reshape(len(x), -1)
    up = panels[:, :, 1].reshape(len(x), -1)
    if isinstance(activation, ClampedSwiglu):
        gate = np.minimum(gate, activation.limit)
        return gate * sigmoid(activation.alpha * gate) * (np.clip(up, -activation.limit, activation.limit) + 1)
    return activate(GATE_FUNCTIONS[activation], gate) * up


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def gelu(x: np.ndarray) -> np.ndarray:
    return x * np.vectorize(math.erfc)(-x.astype(float) / math.sqrt(2)) / 2


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    x = x.astype(float)
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


_FUNCTIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "silu": silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "quick_gelu": lambda x: x * sigmoid(QUICK_GELU_SLOPE * x),
    "relu2": lambda x: np.maximum(x.astype(float), 0) ** 2,
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}
