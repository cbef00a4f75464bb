"""The activations that a matmul can apply to its sums."""

from typing import Literal, TypeAlias

Function: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]
Activation: TypeAlias = Function | Literal["swiglu", "geglu", "geglu_tanh"]

# A gated activation is function(gate) * up. Each panel of its matrix holds 16 gate outputs, then their up outputs.
GATE_FUNCTIONS: dict[Activation, Function] = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def is_gated(activation: Activation | None) -> bool:
    return activation in GATE_FUNCTIONS


def activated_width(outputs: int, activation: Activation | None) -> int:
    """Returns how many columns are left of a matrix's outputs after the activation."""
    return outputs // 2 if is_gated(activation) else outputs
