"""RWKV-7 "Goose", with the config of flash-linear-attention."""

from dataclasses import dataclass
from typing import ClassVar

from transformers import PreTrainedConfig

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.recurrence import Columns, Recurrence
from gorgon.compiler.layers.rwkv import MLP_MULTIPLE, ChannelMix, LowRank, TokenShift, WkvOutput, backbone
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.errors import GorgonError
from gorgon.formats.recipes import Recipe
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.rwkv import PrepareWkv7
from gorgon.tir_kernels.ops.rwkv_rules import Wkv7

_FIRST_VALUE = "first_value"  # the first layer's values, which all later ones mix into theirs


class Config(PreTrainedConfig):
    model_type = "rwkv7"
    attribute_map: ClassVar = {"head_size": "head_dim", "layer_norm_epsilon": "norm_eps"}  # as RWKV's own name them
    vocab_size: int = 32000
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    tie_word_embeddings: bool = False
    intermediate_size: int | None = None
    hidden_ratio: float | None = None
    head_dim: int | None = 64
    num_heads: int | None = None  # counts only without a head_dim
    value_dim: int | list[int] | None = None
    decay_low_rank_dim: int = 64
    a_low_rank_dim: int = 64
    v_low_rank_dim: int = 16
    gate_low_rank_dim: int = 128
    norm_eps: float = 1e-5
    head_norm_eps: float | None = None  # Gorgon's own, for files in which it does not follow from norm_eps


@dataclass(frozen=True)
class TimeMix:
    shift: TokenShift
    projections: tuple[Linear, ...]  # of the receptance, the key and the value
    decay: LowRank
    rate: LowRank  # of in-context learning
    gate: LowRank
    first_share: LowRank | None
    vectors: dict[str, Recipe]
    scan: Recurrence
    output: WkvOutput

    @classmethod
    def declare(cls, config: Config, store: WeightScope, is_first: bool) -> "TimeMix":
        hidden = config.hidden_size
        size = config.head_dim or (hidden // config.num_heads if config.num_heads else 0)
        if not size or hidden % size:
            raise GorgonError(f"config.json cuts {hidden} channels into heads of {size}; correct head_dim or num_heads")
        heads = hidden // size
        return cls(
            TokenShift.declare(store, hidden, *(f"x_{name}" for name in "rkvwag")),
            tuple(Linear.declare(store, {f"{name}_proj": hidden}, hidden) for name in "rkv"),
            LowRank.declare(store, "w", (hidden, config.decay_low_rank_dim, hidden), "tanh"),
            LowRank.declare(store, "a", (hidden, config.a_low_rank_dim, hidden), None),
            LowRank.declare(store, "g", (hidden, config.gate_low_rank_dim, hidden), "sigmoid", bias=False),
            None if is_first else LowRank.declare(store, "v", (hidden, config.v_low_rank_dim, hidden), None),
            {name: store.vector({name: hidden}) for name in ("k_k", "k_a", "r_k")},
            Recurrence(store.name("wkv"), Wkv7(heads, size, size), {}),
            WkvOutput.declare(store, hidden, heads, config.head_norm_eps or size * config.norm_eps),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        _, (x_r, x_k, x_v, x_w, x_a, x_g) = self.shift(g, x)
        pairs = zip(self.projections, (x_r, x_k, x_v), strict=True)
        receptance, key, value = (linear(g, mix, MatrixRole.ATTENTION_INPUT) for linear, mix in pairs)
        prepare = PrepareWkv7(self.scan.rule.heads, self.scan.rule.width, value_residual=bool(self.first_share))
        results = g.call(
            prepare,
            receptance=receptance,
            raw_key=key,
            raw_value=value,
            raw_decay=self.decay(g, x_w),
            rate=self.rate(g, x_a),
            first_value=g.shared.setdefault(_FIRST_VALUE, value),
            first_share=self.first_share and self.first_share(g, x_v),
            **{name: g.weight(recipe) for name, recipe in self.vectors.items()},
        )
        inputs = dict(zip(prepare.outputs, results, strict=True), receptance=receptance)
        y = self.scan(g, **{name: Columns(inputs[name]) for name in self.scan.rule.inputs})
        return self.output(g, y, self.gate(g, x_g), inputs["bonus"])


def build(config: Config, store: WeightScope) -> Decoder:
    hidden = config.hidden_size
    if config.value_dim not in (None, hidden, [hidden] * config.num_hidden_layers):
        raise GorgonError("config.json has a value_dim other than hidden_size; Gorgon supports only RWKV-7's usual")
    width = config.intermediate_size or round_up(int(hidden * (config.hidden_ratio or 4)), MLP_MULTIPLE)

    def blocks(index: int, weights: WeightScope) -> tuple[TimeMix, ChannelMix]:
        time_mix = TimeMix.declare(config, weights.within("attn."), is_first=index == 0)
        return time_mix, ChannelMix.declare(weights.within("ffn."), hidden, width, gated=False)

    return backbone(config, store, config.norm_eps, blocks)
