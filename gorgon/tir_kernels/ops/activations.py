"""The activations that a matmul can apply to its sums."""

import math
from typing import Literal, TypeAlias

import numpy as np

from gorgon.formats.weights import PANEL
from gorgon.tir_kernels.ops.maths import sigmoid

Function: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]
Activation: TypeAlias = Function | Literal["swiglu", "geglu", "geglu_tanh"]

# A gated activation is function(gate) * up. Each panel of its matrix holds 16 gate outputs, then their up outputs.
GATE_FUNCTIONS: dict[Activation, Function] = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def is_gated(activation: Activation | None) -> bool:
    return activation in GATE_FUNCTIONS


def activated_width(outputs: int, activation: Activation | None) -> int:
    """Returns how many columns are left of a matrix's outputs after the activation."""
    return outputs // 2 if is_gated(activation) else outputs


def activate(activation: Activation | None, x: np.ndarray) -> np.ndarray:
    """Applies an activation to rows. A gated one takes whole panels, and returns half as many columns."""
    if activation is None:
        return x
    if activation in GATE_FUNCTIONS:
        panels = x.reshape(len(x), -1, 2, PANEL // 2)
        gate = panels[:, :, 0].reshape(len(x), -1)
        up = panels[:, :, 1].reshape(len(x), -1)
        return activate(GATE_FUNCTIONS[activation], gate) * up
    return {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh}[activation](x)


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def gelu(x: np.ndarray) -> np.ndarray:
    return x * np.vectorize(math.erfc)(-x.astype(float) / math.sqrt(2)) / 2


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    x = x.astype(float)
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
