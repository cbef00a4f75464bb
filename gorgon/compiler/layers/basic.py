"""Linear layers, norms, embeddings and MLPs."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from tvm import relax

from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.weights import Parts, WeightScope
from gorgon.compiler.precision import MatrixRole, Precision
from gorgon.errors import GorgonError
from gorgon.formats.recipes import SQUARES_SUFFIX, Recipe
from gorgon.formats.weights import PANEL, WEIGHT_FORMATS
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.activations import Activation, activated_width
from gorgon.tir_kernels.ops.linear import Activate, Dequantize, Embed
from gorgon.tir_kernels.ops.rows import AccumulateSquares, Add, GatherOutputs, Rescale

# By a config's name for it: the activation alone, and as a gate.
_ACTIVATIONS: dict[str, tuple[Activation, Activation | None]] = {
    "silu": ("silu", "swiglu"),
    "swish": ("silu", "swiglu"),
    "gelu": ("gelu", "geglu"),
    "gelu_new": ("gelu_tanh", "geglu_tanh"),
    "gelu_fast": ("gelu_tanh", "geglu_tanh"),
    "gelu_pytorch_tanh": ("gelu_tanh", "geglu_tanh"),
    "quick_gelu": ("quick_gelu", None),
    "relu2": ("relu2", None),
}


@dataclass(frozen=True)
class Linear:
    """y = x @ weight.T + bias. A gated one yields its columns interleaved and padded, for `Activate`."""

    weight: Recipe
    bias: Recipe | None = None
    precision: Precision | None = None  # without one, the weight keeps its recipe's format in any role

    @classmethod
    def declare(
        cls, store: WeightScope, parts: Parts, inputs: int, bias: bool = False, gated: bool = False
    ) -> "Linear":
        """Joins the checkpoint's linear layers that `parts` names, each with its number of outputs."""
        weight = store.matrix({f"{name}.weight": size for name, size in parts.items()}, inputs, gated)
        biases = store.vector({f"{name}.bias": size for name, size in parts.items()}, gated) if bias else None
        return cls(weight, biases, store.precision)

    def __call__(self, g: Graph, x: Tensor, role: MatrixRole = MatrixRole.OTHER) -> Tensor:
        """The layer that uses the matrix states its role, so that no family can forget to."""
        parts = self._by_format(role)
        results = [part._multiply(g, x) for part in parts]
        return results[0] if len(results) == 1 else concat(g, *results)

    def _by_format(self, role: MatrixRole) -> "list[Linear]":
        """Cuts a joined matrix where its format changes, as it does between K and V in many GGUF files."""
        precision = self.precision
        if not precision:
            return [self]
        sources = self.weight.sources
        formats = [precision.format(role, [source]) for source in sources]
        # A gate's rows lie among those of its up projection, so the two share a format.
        if self.weight.gated or len(set(formats)) == 1:
            return [Linear(replace(self.weight, format=precision.format(role, sources)), self.bias)]
        parts = []
        for format, run in groupby(range(len(sources)), formats.__getitem__):
            indices = list(run)
            weight = replace(_some_sources(self.weight, indices), format=format)
            parts.append(Linear(weight, self.bias and _some_sources(self.bias, indices)))
        return parts

    def _multiply(self, g: Graph, x: Tensor) -> Tensor:
        recipe = self.weight
        outputs, inputs = recipe.shape
        if g.program.calibrating:
            squares = AccumulateSquares(inputs)
            g.call(squares, x=x, totals=g.memory(recipe.name + SQUARES_SUFFIX, squares.inputs["totals"]))
        columns = round_up(outputs, PANEL) if recipe.gated else outputs
        [weight] = g.call(Dequantize(WEIGHT_FORMATS[recipe.format], columns, inputs), weight=g.weight(recipe))
        y = g.emit(relax.op.matmul(x, weight), _value_name(recipe))
        return g.emit(relax.op.add(y, g.weight(self.bias)), _value_name(recipe)) if self.bias else y


@dataclass(frozen=True)
class RmsNorm:
    weight: Recipe
    epsilon: float

    @classmethod
    def declare(cls, store: WeightScope, name: str, size: int, epsilon: float) -> "RmsNorm":
        return cls(store.vector({f"{name}.weight": size}), epsilon)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        normed = relax.op.nn.rms_norm(x, g.weight(self.weight), axes=[-1], epsilon=self.epsilon)
        return g.emit(normed, _value_name(self.weight))


@dataclass(frozen=True)
class LayerNorm:
    weight: Recipe
    bias: Recipe
    epsilon: float

    @classmethod
    def declare(cls, store: WeightScope, name: str, size: int, epsilon: float) -> "LayerNorm":
        return cls(store.vector({f"{name}.weight": size}), store.vector({f"{name}.bias": size}), epsilon)

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        normed = relax.op.nn.layer_norm(x, g.weight(self.weight), g.weight(self.bias), axes=[-1], epsilon=self.epsilon)
        return g.emit(normed, _value_name(self.weight))


@dataclass(frozen=True)
class Embedding:
    table: Recipe
    image_entry: int = 0  # that the rows of an image read

    @classmethod
    def declare(cls, store: WeightScope, shape: tuple[int, int], *names: str) -> "Embedding":
        source = store.source(shape, *(f"{name}.weight" for name in names))
        return cls(store.join(f"{names[0]}.weight", [source], inputs=shape[1], role=MatrixRole.VOCABULARY))

    @classmethod
    def declare_with_output(cls, config: Any, store: WeightScope, name: str, output: str) -> tuple["Embedding", Linear]:
        """Returns the embedding and the output layer. If they are tied, a checkpoint may hold either."""
        shape = (config.vocab_size, config.hidden_size)
        if config.tie_word_embeddings:
            embedding = cls.declare(store, shape, name, output)
            return embedding, Linear(embedding.table)
        return cls.declare(store, shape, name), Linear(cls.declare(store, shape, output).table)

    def __call__(self, g: Graph, by_position: bool = False) -> Tensor:
        """Looks up the tokens of the step's rows, or their positions."""
        entries, width = self.table.shape
        embed = Embed(WEIGHT_FORMATS[self.table.format], entries, width, by_position, self.image_entry)
        return g.call(embed, table=g.weight(self.table))[0]


def activation_of(name: str, gated: bool) -> Activation:
    """Returns the activation that a config calls `name`."""
    known = {key: form for key, forms in _ACTIVATIONS.items() if (form := forms[gated])}
    if name not in known:
        raise GorgonError(f"config.json asks for the activation {name!r}; Gorgon supports {', '.join(known)}")
    return known[name]


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = self.up(g, x, MatrixRole.MLP_INPUT)
        [x] = g.call(Activate(self.activation, activated_width(self.up.weight.shape[0], self.activation)), x=x)
        return self.down(g, x, MatrixRole.MLP_OUTPUT)


@dataclass(frozen=True)
class GatedMlp(Mlp):
    """SwiGLU or GeGLU. `up` holds the gate too."""

    activation: Activation = "swiglu"

    @classmethod
    def declare(
        cls, store: WeightScope, hidden: int, width: int, activation: str = "silu", bias: bool = False
    ) -> "GatedMlp":
        gate_up = Linear.declare(store, {"gate_proj": width, "up_proj": width}, hidden, bias, gated=True)
        down = Linear.declare(store, {"down_proj": hidden}, width, bias)
        return cls(gate_up, down, activation_of(activation, gated=True))


def add(g: Graph, x: Tensor, addend: Tensor, scale: float = 1.0) -> Tensor:
    """Returns x + scale * addend."""
    if scale == 1:
        return g.emit(relax.op.add(x, addend), "residual")
    return g.call(Add(dimensions(x)[1], float(scale)), x=x, addend=addend)[0]


def rescale(g: Graph, x: Tensor, scale: float, cap: float | None = None) -> Tensor:
    """Returns scale * x, soft-capped if there is a `cap`."""
    if scale == 1 and not cap:
        return x
    return g.call(Rescale(dimensions(x)[1], float(scale), float(cap) if cap else None), x=x)[0]


def concat(g: Graph, *parts: Tensor) -> Tensor:
    return g.emit(relax.op.concat(list(parts), axis=1), "joined")


def output_rows(g: Graph, x: Tensor) -> Tensor:
    """Keeps the rows that need logits."""
    return g.call(GatherOutputs(dimensions(x)[1]), x=x)[0]


def _some_sources(recipe: Recipe, indices: list[int]) -> Recipe:
    sources = tuple(recipe.sources[index] for index in indices)
    shape = (sum(source.rows for source in sources), *recipe.shape[1:])
    return replace(recipe, name=f"{recipe.name}.part{indices[0]}", shape=shape, sources=sources)


def _value_name(recipe: Recipe) -> str:
    """Returns what dumped IR calls a layer's result: "gate_proj_up_proj" for "...gate_proj.weight+up_proj.weight"."""
    modules = [part.partition(".weight")[0].rpartition(".")[2] for part in recipe.name.split("+")]
    return "_".join(modules)
