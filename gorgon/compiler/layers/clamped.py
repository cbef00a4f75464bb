"""Linear layers that clamp their inputs and outputs between learned bounds, as in Gemma 4's smaller towers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.basic import Linear, activation_of
from gorgon.compiler.layers.weights import WeightScope
from gorgon.formats.recipes import Recipe
from gorgon.tir_kernels.ops.activations import Activation
from gorgon.tir_kernels.ops.clamps import Clamp, ClampedGate


@dataclass(frozen=True)
class ClampedLinear:
    """Linear layers of one input, with their results side by side. Each has its own bounds, so its own matmul."""

    linears: Sequence[Linear]
    input_bounds: Sequence[Recipe]
    output_bounds: Recipe

    @classmethod
    def declare(cls, store: WeightScope, parts: Mapping[str, int], inputs: int) -> "ClampedLinear":
        return cls(
            [Linear.declare(store, {f"{name}.linear": outputs}, inputs) for name, outputs in parts.items()],
            [_bounds(store, f"{name}.input") for name in parts],
            _bounds(store, *(f"{name}.output" for name in parts)),
        )

    def products(self, g: Graph, x: Tensor) -> list[Tensor]:
        """Returns each layer's result before it is clamped."""
        return [linear(g, _clamp(g, bounds, x)) for linear, bounds in zip(self.linears, self.input_bounds, strict=True)]

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return _clamp(g, self.output_bounds, *self.products(g, x))


@dataclass(frozen=True)
class ClampedMlp:
    """A gated MLP of such layers. The three clamps between its matmuls share one pass over the rows."""

    gate_up: ClampedLinear
    down: ClampedLinear
    inner_bounds: Recipe
    activation: Activation

    @classmethod
    def declare(cls, store: WeightScope, hidden: int, width: int, activation: str) -> "ClampedMlp":
        return cls(
            ClampedLinear.declare(store, {"gate_proj": width, "up_proj": width}, hidden),
            ClampedLinear.declare(store, {"down_proj": hidden}, width),
            _bounds(store, "gate_proj.output", "up_proj.output", "down_proj.input"),
            activation_of(activation, gated=False),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        gate, up = self.gate_up.products(g, x)
        operator = ClampedGate(self.activation, dimensions(gate)[1])
        [x] = g.call(operator, gate=gate, up=up, bounds=g.weight(self.inner_bounds))
        [down] = self.down.linears
        return _clamp(g, self.down.output_bounds, down(g, x))


def _bounds(store: WeightScope, *clamps: str) -> Recipe:
    """Joins the two scalars of each clamp into one vector."""
    names = [f"{clamp}_{end}" for clamp in clamps for end in ("min", "max")]
    sources = [replace(store.source((), name), columns=1, unbounded=True) for name in names]
    return store.join("+".join(clamps), sources)


def _clamp(g: Graph, bounds: Recipe, *parts: Tensor) -> Tensor:
    operator = Clamp(tuple(dimensions(part)[1] for part in parts))
    return g.call(operator, **dict(zip(operator.parts, parts, strict=True)), bounds=g.weight(bounds))[0]
