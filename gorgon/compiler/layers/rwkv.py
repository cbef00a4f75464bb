"""The blocks that RWKV-6 and RWKV-7 share. `gorgon.checkpoints.rwkv` gives every layout's tensors these names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gorgon.compiler.graph import Graph, Tensor, dimensions
from gorgon.compiler.layers.basic import Embedding, LayerNorm, Linear, Mlp, add
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.recurrence import STATE_CONTEXT, Columns, Recurrence
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Recipe
from gorgon.tir_kernels.ops.activations import Function
from gorgon.tir_kernels.ops.linear import Activate
from gorgon.tir_kernels.ops.rules import CausalConvolution
from gorgon.tir_kernels.ops.rwkv import FinishWkv, MultiplyAdd

MLP_MULTIPLE = 32  # a width that follows from `hidden_ratio` is rounded to this
# flash-linear-attention's options, at the values that every published model has. They are its defaults too.
_FIXED_OPTIONS = {"attn": None, "hidden_act": "sqrelu", "norm_first": True, "norm_bias": True}


def activate(g: Graph, x: Tensor, function: Function) -> Tensor:
    return g.call(Activate(function, dimensions(x)[1]), x=x)[0]


def multiply_add(g: Graph, x: Tensor, addend: Tensor, factors: Sequence[Tensor]) -> list[Tensor]:
    """Returns x + addend * factor for each factor. They are all vectors, or all rows."""
    operator = MultiplyAdd(dimensions(x)[1], len(factors), per_row=len(dimensions(factors[0])) > 1)
    return g.call(operator, x=x, addend=addend, **dict(zip(operator.factor_names, factors, strict=True)))


@dataclass(frozen=True)
class TokenShift:
    """Mixes each token with the one before it. A convolution finds their difference, and so follows draft trees."""

    difference: Recurrence
    shares: tuple[Recipe, ...]  # of the earlier token, in each mix

    @classmethod
    def declare(cls, store: WeightScope, width: int, *shares: str) -> "TokenShift":
        rule = CausalConvolution(heads=1, width=width, d_state=1, taps=2, biased=False, activated=False)
        whole_model = WeightScope(store.origin, store.quantization)  # all layers have the same taps
        taps = whole_model.constant("token_shift", (1.0,) * width + (-1.0,) * width)
        difference = Recurrence(store.name("shift"), rule, {"weight": taps})
        return cls(difference, tuple(store.vector({name: width}) for name in shares))

    def __call__(self, g: Graph, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Returns the previous token's x less this token's, and the mixes."""
        difference = self.difference(g, x=Columns(x))
        return difference, multiply_add(g, x, difference, [g.weight(share) for share in self.shares])


@dataclass(frozen=True)
class LowRank:
    """y = up(function(down(x))). Both matrices are small and set gates or decays, so they are never quantised."""

    down: Linear
    function: Function | None
    up: Linear

    @classmethod
    def declare(
        cls, store: WeightScope, name: str, sizes: tuple[int, int, int], function: Function | None, bias: bool = True
    ) -> "LowRank":
        inputs, rank, outputs = sizes
        store = store.within(f"{name}_lora.lora.")
        return cls(
            Linear.declare(store, {"0": rank}, inputs), function, Linear.declare(store, {"2": outputs}, rank, bias)
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        x = self.down(g, x, MatrixRole.RECURRENT_GATE)
        return self.up(g, activate(g, x, self.function) if self.function else x, MatrixRole.RECURRENT_GATE)


@dataclass(frozen=True)
class WkvOutput:
    """Norms each head of the recurrence's output, gates it, and projects it into the residual stream."""

    heads: int
    norm: LayerNorm
    projection: Linear

    @classmethod
    def declare(cls, store: WeightScope, hidden: int, heads: int, epsilon: float, scale: float = 1.0) -> "WkvOutput":
        norm = LayerNorm.declare(store, "g_norm", hidden, epsilon)
        return cls(heads, norm, Linear.declare(store.scaled(scale), {"o_proj": hidden}, hidden))

    def __call__(self, g: Graph, x: Tensor, gates: Tensor, bonus: Tensor | None = None) -> Tensor:
        norm = self.norm
        finish = FinishWkv(self.heads, dimensions(x)[1] // self.heads, float(norm.epsilon), bonus is not None)
        [x] = g.call(finish, x=x, gates=gates, bonus=bonus, weight=g.weight(norm.weight), bias=g.weight(norm.bias))
        return self.projection(g, x)


class TimeMix(Protocol):
    @property
    def shift(self) -> TokenShift: ...

    @property
    def scan(self) -> Recurrence: ...

    def __call__(self, g: Graph, x: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class ChannelMix:
    """An MLP with squared ReLU, behind a token shift. RWKV-6 gates it with a receptance."""

    shift: TokenShift
    mlp: Mlp
    receptance: Linear | None

    @classmethod
    def declare(cls, store: WeightScope, hidden: int, width: int, gated: bool, scale: float = 1.0) -> "ChannelMix":
        up = Linear.declare(store, {"key": width}, hidden)
        down = Linear.declare(store.scaled(scale), {"value": hidden}, width)
        shift = TokenShift.declare(store, hidden, *(("x_k", "x_r") if gated else ("x_k",)))
        receptance = Linear.declare(store, {"receptance": hidden}, hidden) if gated else None
        return cls(shift, Mlp(up, down, "relu2"), receptance)

    def __call__(self, g: Graph, x: Tensor, residual: Tensor) -> Tensor:
        """Returns the residual stream with the block's result added."""
        _, mixes = self.shift(g, x)
        y = self.mlp(g, mixes[0])
        if not self.receptance:
            return add(g, residual, y)
        return multiply_add(g, residual, y, [activate(g, self.receptance(g, mixes[1]), "sigmoid")])[0]


@dataclass(frozen=True)
class _Layer:
    embedding_norm: LayerNorm | None  # in the first layer
    time_norm: LayerNorm
    time_mix: TimeMix
    channel_norm: LayerNorm
    channel_mix: ChannelMix

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        if self.embedding_norm:
            x = self.embedding_norm(g, x)
        x = add(g, x, self.time_mix(g, self.time_norm(g, x)))
        return self.channel_mix(g, self.channel_norm(g, x), residual=x)

    def commit(self, g: Graph) -> None:
        for recurrence in (self.time_mix.shift.difference, self.time_mix.scan, self.channel_mix.shift.difference):
            recurrence.commit(g)


def backbone(
    config: Any, store: WeightScope, epsilon: float, blocks: Callable[[int, WeightScope], tuple[TimeMix, ChannelMix]]
) -> Decoder:
    """Returns a model whose layers have the `blocks` of their index and their weights."""
    for key, value in _FIXED_OPTIONS.items():
        if (given := getattr(config, key, value)) != value:
            raise GorgonError(f"config.json sets {key} to {given!r}; Gorgon supports RWKV models with {value!r} only")

    def norm(weights: WeightScope, name: str) -> LayerNorm:
        return LayerNorm.declare(weights, name, config.hidden_size, epsilon)

    layers = []
    for index in range(config.num_hidden_layers):
        weights = store.in_layer(index, f"model.layers.{index}.")
        time_mix, channel_mix = blocks(index, weights)
        first = None if index else norm(weights, "pre_norm")
        layers.append(_Layer(first, norm(weights, "attn_norm"), time_mix, norm(weights, "ffn_norm"), channel_mix))
    embedding, output = Embedding.declare_with_output(config, store, "model.embeddings", "lm_head")
    return Decoder(embedding, layers, norm(store, "model.norm"), output, layers, STATE_CONTEXT)
