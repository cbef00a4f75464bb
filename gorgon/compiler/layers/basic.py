"""Linear layers, norms, embeddings and MLPs."""

from dataclasses import dataclass
from typing import Any

from tvm import relax

from gorgon.compiler.graph import Graph, Tensor, dimensions, floats, operator
from gorgon.compiler.layers.weights import Parts, Store
from gorgon.errors import GorgonError
from gorgon.formats.recipes import SQUARES_SUFFIX, Recipe
from gorgon.formats.weights.layout import FORMATS
from gorgon.tir_kernels.cpu import rows
from gorgon.tir_kernels.cpu.epilogue import Activation, result_width

# By a config's name for it: the activation alone, and as a gate.
_ACTIVATIONS: dict[str, tuple[Activation, Activation]] = {
    "silu": ("silu", "swiglu"),
    "swish": ("silu", "swiglu"),
    "gelu": ("gelu", "geglu"),
    "gelu_new": ("gelu_tanh", "geglu_tanh"),
    "gelu_fast": ("gelu_tanh", "geglu_tanh"),
    "gelu_pytorch_tanh": ("gelu_tanh", "geglu_tanh"),
}


@dataclass(frozen=True)
class Linear:
    weight: Recipe
    bias: Recipe | None = None

    @classmethod
    def declare(cls, store: Store, parts: Parts, inputs: int, bias: bool = False, gated: bool = False) -> "Linear":
        weight = store.matrix({f"{name}.weight": size for name, size in parts.items()}, inputs, gated)
        return cls(
            weight, store.vector({f"{name}.bias": size for name, size in parts.items()}, gated) if bias else None
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        outputs, inputs = self.weight.shape
        if g.program.calibrating:
            totals = g.totals(self.weight.name + SQUARES_SUFFIX, inputs)
            g.call(rows.add_squares, inputs, rows=dimensions(x)[0], x=x, totals=totals)
        weight = operator("dequantize", [g.weight(self.weight)], floats(inputs, outputs), format=self.weight.format)
        y = g.emit(relax.op.matmul(x, g.emit(weight)))
        return g.emit(relax.op.add(y, g.weight(self.bias))) if self.bias else y


@dataclass(frozen=True)
class RmsNorm:
    weight: Recipe
    epsilon: float

    @classmethod
    def declare(cls, store: Store, name: str, size: int, epsilon: float) -> "RmsNorm":
        return cls(store.vector({f"{name}.weight": size}), epsilon)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return g.emit(relax.op.nn.rms_norm(x, g.weight(self.weight), axes=[-1], epsilon=self.epsilon))


@dataclass(frozen=True)
class LayerNorm:
    weight: Recipe
    bias: Recipe
    epsilon: float

    @classmethod
    def declare(cls, store: Store, name: str, size: int, epsilon: float) -> "LayerNorm":
        return cls(store.vector({f"{name}.weight": size}), store.vector({f"{name}.bias": size}), epsilon)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        weight, bias = g.weight(self.weight), g.weight(self.bias)
        return g.emit(relax.op.nn.layer_norm(x, weight, bias, axes=[-1], epsilon=self.epsilon))


@dataclass(frozen=True)
class Embedding:
    table: Recipe

    @classmethod
    def declare(cls, store: Store, shape: tuple[int, int], *names: str) -> "Embedding":
        source = store.source(shape, *(f"{name}.weight" for name in names))
        return cls(Recipe(store.name(f"{names[0]}.weight"), store.origin, store.vocabulary_format, shape, (source,)))

    @classmethod
    def declare_with_output(cls, config: Any, store: Store, name: str, output: str) -> tuple["Embedding", Linear]:
        shape = (config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings:
            embedding = cls.declare(store, shape, name, output)
            return embedding, Linear(embedding.table)
        return cls.declare(store, shape, name), Linear(cls.declare(store, shape, output).table)

    def __call__(self, g: Graph, by_position: bool = False) -> Tensor:
        """Of the current rows' tokens, or their positions."""
        options = (g.capacity, FORMATS[self.table.format], *self.table.shape, by_position)
        return g.call(rows.embed, *options, table=g.weight(self.table))[0]


def activation_of(name: str, gated: bool) -> Activation:
    if name not in _ACTIVATIONS:
        raise GorgonError(f"config.json asks for the activation {name!r}; Gorgon supports {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name][gated]


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = self.up(g, x)
        count, width = dimensions(x)
        return self.down(g, g.emit(operator(self.activation, [x], floats(count, result_width(width, self.activation)))))


@dataclass(frozen=True)
class GatedMlp(Mlp):
    """`up` interleaves the gate with what it scales."""

    activation: Activation = "swiglu"

    @classmethod
    def declare(cls, store: Store, hidden: int, width: int, activation: str = "silu", bias: bool = False) -> "GatedMlp":
        gate_up = Linear.declare(store, {"gate_proj": width, "up_proj": width}, hidden, bias, gated=True)
        return cls(gate_up, Linear.declare(store, {"down_proj": hidden}, width, bias), activation_of(activation, True))


def add(g: Graph, x: Tensor, addend: Tensor, scale: float = 1.0) -> Tensor:
    """x + scale * addend."""
    return g.emit(relax.op.add(x, addend) if scale == 1 else operator("add_scaled", [x, addend], x.ty, scale=scale))


def rescale(g: Graph, x: Tensor, scale: float, cap: float | None = None) -> Tensor:
    """scale * x, then soft-capped if there is a `cap`."""
    if scale == 1 and not cap:
        return x
    count, size = dimensions(x)
    return g.call(rows.rescale, size, float(scale), cap and float(cap), rows=count, x=x)[0]


def concat(g: Graph, *parts: Tensor) -> Tensor:
    bound = {f"part{index}": part for index, part in enumerate(parts)}
    return g.call(rows.concat, tuple(dimensions(part)[1] for part in parts), **bound)[0]


def output_rows(g: Graph, x: Tensor) -> Tensor:
    return g.call(rows.gather_outputs, g.capacity, dimensions(x)[1], x=x)[0]
