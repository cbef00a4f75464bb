"""The Mamba and Mamba-2 blocks, each of which is its own cache, and the models that stack nothing else."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Embedding, Linear, RmsNorm, add
from gorgon.compiler.layers.decoder import Block, Decoder
from gorgon.compiler.layers.recurrence import STATE_CONTEXT, Columns, GroupNorm, Recurrence, check_heads, split
from gorgon.compiler.layers.weights import Rows, WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.errors import GorgonError
from gorgon.tir_kernels.ops.rules import SelectiveUpdate


@dataclass(frozen=True)
class Mamba:
    input: Linear
    convolution: Recurrence
    step_down: Linear
    step_up: Linear
    selection: Linear
    scan: Recurrence
    output: Linear

    @classmethod
    def declare(cls, config: Any, store: WeightScope) -> "Mamba":
        hidden = config.hidden_size
        inner = config.intermediate_size
        depth = config.state_size
        rank = config.time_step_rank
        selected = rank + 2 * depth  # x_proj's outputs: the low-rank time step, B and C
        weights = {
            "A": store.flat("A_log", (inner, depth), last_first=True, negative_exp=True),
            "dt_bias": store.vector({"dt_proj.bias": inner}),
            "D": store.vector({"D": inner}),
        }
        return cls(
            Linear.declare(store, {"in_proj": 2 * inner}, hidden, config.use_bias),
            Recurrence.convolution(store, inner, config.conv_kernel, config.use_conv_bias, config.hidden_act),
            Linear.declare(store, {"x_proj": Rows(selected, ((0, rank),))}, inner),
            Linear.declare(store, {"dt_proj": inner}, rank),
            Linear.declare(store, {"x_proj": Rows(selected, ((rank, selected),))}, inner),
            Recurrence(store.name("scan"), SelectiveUpdate(1, inner, depth, per_head=False), weights),
            Linear.declare(store, {"out_proj": hidden}, inner, config.use_bias),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        mixed, z = split(self.input(g, x), self.scan.rule.columns)
        x = self.convolution(g, x=mixed)
        low_rank = self.step_down(g, x, MatrixRole.RECURRENT_GATE)
        dt = self.step_up(g, low_rank, MatrixRole.RECURRENT_GATE)
        b, c = split(self.selection(g, x, MatrixRole.RECURRENT_GATE), self.scan.rule.d_state)
        return self.output(g, self.scan(g, x=Columns(x), dt=Columns(dt), B=b, C=c, z=z))

    def commit(self, g: Graph) -> None:
        self.convolution.commit(g)
        self.scan.commit(g)


@dataclass(frozen=True)
class Mamba2:
    input: Linear
    convolution: Recurrence
    scan: Recurrence
    norm: GroupNorm
    output: Linear

    @classmethod
    def declare(
        cls,
        store: WeightScope,
        *,
        hidden: int,
        heads: int,
        head_size: int,
        state_size: int,
        groups: int,
        taps: int,
        bias: bool,
        convolution_bias: bool,
        activation: str,
        step_limits: Sequence[float] | None,
        epsilon: float,
    ) -> "Mamba2":
        check_heads(heads, groups)
        inner = heads * head_size
        channels = inner + 2 * groups * state_size
        rule = SelectiveUpdate(heads, head_size, state_size, groups, step_limits=_limits(step_limits))
        weights = {name: store.vector({name: heads}) for name in ("dt_bias", "D")}
        weights["A"] = store.flat("A_log", (heads,), negative_exp=True)
        return cls(
            Linear.declare(store, {"in_proj": inner + channels + heads}, hidden, bias),
            Recurrence.convolution(store, channels, taps, convolution_bias, activation),
            Recurrence(store.name("scan"), rule, weights),
            GroupNorm(store.vector({"norm.weight": inner}), groups, epsilon),
            Linear.declare(store, {"out_proj": hidden}, inner, bias),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        sizes = self.scan.rule.inputs
        z, mixed, dt = split(self.input(g, x), sizes["z"], self.convolution.rule.columns)
        x, b, c = split(self.convolution(g, x=mixed), sizes["x"], sizes["B"])
        return self.output(g, self.norm(g, self.scan(g, x=x, dt=dt, B=b, C=c, z=z)))

    def commit(self, g: Graph) -> None:
        self.convolution.commit(g)
        self.scan.commit(g)


def _limits(given: Sequence[float] | None) -> tuple[float, float]:
    if given is None:
        return SelectiveUpdate.step_limits
    if len(given) != 2 or given[0] > given[1] or math.isinf(given[0]):
        raise GorgonError(f"config.json has time_step_limit {list(given)}; give the least time step, then the greatest")
    return float(given[0]), float(given[1])


@dataclass(frozen=True)
class MixerLayer:
    """A residual layer of one block."""

    norm: Block
    mixer: Block

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        return add(g, x, self.mixer(g, self.norm(g, x)))


def backbone(config: Any, store: WeightScope, mixer: Callable[[WeightScope], Mamba | Mamba2]) -> Decoder:
    """Returns a model whose layers are each one norm and one such block."""
    if not getattr(config, "rms_norm", True):  # the original code's option for LayerNorm, which transformers ignores
        raise GorgonError("config.json sets rms_norm to false; Gorgon supports Mamba models with RMSNorm only")
    hidden = config.hidden_size
    epsilon = config.layer_norm_epsilon
    store = store.also("backbone.", "").also("backbone.embeddings.", "backbone.embedding.")
    layers = []
    mixers = []
    for index in range(config.num_hidden_layers):
        weights = store.in_layer(index, f"backbone.layers.{index}.")
        mixers.append(mixer(weights.within("mixer.")))
        layers.append(MixerLayer(RmsNorm.declare(weights, "norm", hidden, epsilon), mixers[-1]))
    embedding, output = Embedding.declare_with_output(config, store, "backbone.embeddings", "lm_head")
    norm = RmsNorm.declare(store, "backbone.norm_f", hidden, epsilon)
    return Decoder(embedding, layers, norm, output, mixers, STATE_CONTEXT)
