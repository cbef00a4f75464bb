"""What a matmul does with a panel's sums: an activation, and the store."""

from typing import Literal, TypeAlias

from gorgon.formats.weights.layout import PANEL
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr
from gorgon.tir_kernels.dsl.vector import LANES, gelu, gelu_tanh, shuffle, silu

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "swiglu", "geglu", "geglu_tanh"]

# With these, each panel holds 16 gate outputs, then their 16 up outputs.
GATED = {"swiglu": silu, "geglu": gelu, "geglu_tanh": gelu_tanh}
FUNCTIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh, **GATED}


def result_width(outputs: int, activation: Activation | None) -> int:
    return outputs // 2 if activation in GATED else outputs


def store_panel(
    k: Builder, sums: Array, count: Expr, result: Array, panel: Expr, activation: Activation | None
) -> None:
    lanes = LANES if activation in GATED else PANEL
    whole_panels, rest = divmod(result.shape[1], lanes)
    with k.loop(count) as row:
        value = sums.load((row, 0), lanes)
        if activation:
            value = FUNCTIONS[activation](k, value)
        if activation in GATED:
            value = value * sums.load((row, lanes), lanes)
        value = k.let(value)
        with k.when(panel < whole_panels):
            result[row, panel * lanes] = value
        if rest:
            with k.otherwise():
                result[row, panel * lanes] = shuffle(value, range(rest))
