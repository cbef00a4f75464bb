"""Linear layers, norms, embeddings and MLPs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import relax

from gorgon.compiler.graph import Graph, Tensor, dimensions, floats, operator
from gorgon.compiler.layers.weights import Store
from gorgon.errors import GorgonError
from gorgon.recipes import Recipe
from gorgon.tir_kernels import rows
from gorgon.tir_kernels.layout import FORMATS


@dataclass(frozen=True)
class Linear:
    weight: Recipe
    bias: Recipe | None = None

    @classmethod
    def declare(
        cls, store: Store, parts: Mapping[str, int], inputs: int, bias: bool = False, gated: bool = False
    ) -> "Linear":
        weight = store.matrix({f"{name}.weight": size for name, size in parts.items()}, inputs, gated)
        return cls(
            weight, store.vector({f"{name}.bias": size for name, size in parts.items()}, gated) if bias else None
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        outputs, inputs = self.weight.shape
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

    def __call__(self, g: Graph) -> Tensor:
        """Of the current rows' tokens."""
        return g.call(
            rows.embed, g.capacity, FORMATS[self.table.format], *self.table.shape, table=g.weight(self.table)
        )[0]


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Linear
    down: Linear

    @classmethod
    def declare(cls, store: Store, hidden: int, width: int, activation: str = "silu", bias: bool = False) -> "GatedMlp":
        if activation not in ("silu", "swish"):
            raise GorgonError(f"config.json asks for hidden_act {activation!r}; Gorgon supports only silu here")
        gate_up = Linear.declare(store, {"gate_proj": width, "up_proj": width}, hidden, bias, gated=True)
        return cls(gate_up, Linear.declare(store, {"down_proj": hidden}, width, bias))

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        both = self.gate_up(g, x)
        count, width = dimensions(both)
        return self.down(g, g.emit(operator("swiglu", [both], floats(count, width // 2))))


def add(g: Graph, x: Tensor, addend: Tensor) -> Tensor:
    return g.emit(relax.op.add(x, addend))


def concat(g: Graph, *parts: Tensor) -> Tensor:
    bound = {f"part{index}": part for index, part in enumerate(parts)}
    return g.call(rows.concat, tuple(dimensions(part)[1] for part in parts), **bound)[0]


def output_rows(g: Graph, x: Tensor) -> Tensor:
    return g.call(rows.gather_outputs, g.capacity, dimensions(x)[1], x=x)[0]
