"""RWKV-6 "Finch", with the config of flash-linear-attention or that of RWKV's own repositories."""

from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from gorgon.compiler.graph import Graph, Tensor
from gorgon.compiler.layers import rwkv
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.recurrence import Columns, Recurrence
from gorgon.compiler.layers.rwkv import MLP_MULTIPLE, ChannelMix, LowRank, TokenShift, WkvOutput
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.precision import MatrixRole
from gorgon.errors import GorgonError
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.ops.rwkv_rules import Wkv6

_MLP_RATIO = 3.5
_HEAD_NORM_EPSILON = 1e-5  # before RWKV's code multiplies it by the square of `head_size_divisor`
_WIDE_MODEL = 4096  # the hidden size at which RWKV's code doubles both ranks


class Config(PreTrainedConfig):
    model_type = "rwkv6"
    vocab_size: int = 32000
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    tie_word_embeddings: bool = False
    intermediate_size: int | None = None
    hidden_ratio: float | None = None
    num_heads: int = 4
    expand_k: float = 0.5
    expand_v: float = 1
    proj_low_rank_dim: int = 32
    gate_low_rank_dim: int = 64  # of the decay
    norm_eps: float = 1e-5
    # These two are Gorgon's own. A GGUF halves the matrices that write the residual stream, once in so many layers.
    head_norm_eps: float | None = None
    halved_every: int = 0

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        is_rwkvs_own = "head_size" in config_dict
        return super().from_dict(config_dict | (_from_own(config_dict) if is_rwkvs_own else {}), **options)


def _from_own(fields: dict[str, Any]) -> dict[str, Any]:
    """Spells out what RWKV's code derives. Its `rescale_every` only keeps float16 from overflowing."""
    hidden = fields["hidden_size"]
    if fields.get("attention_hidden_size") not in (None, hidden):
        raise ValueError("attention_hidden_size is not hidden_size")
    if hidden % fields["head_size"]:
        raise ValueError("head_size does not divide hidden_size")
    widening = 2 if hidden == _WIDE_MODEL else 1
    return {
        "intermediate_size": fields.get("intermediate_size") or int(hidden * _MLP_RATIO) // MLP_MULTIPLE * MLP_MULTIPLE,
        "num_heads": hidden // fields["head_size"],
        "expand_k": 1,
        "proj_low_rank_dim": Config.proj_low_rank_dim * widening,
        "gate_low_rank_dim": Config.gate_low_rank_dim * widening,
        "norm_eps": fields.get("layer_norm_epsilon", Config.norm_eps),
        "head_norm_eps": _HEAD_NORM_EPSILON * fields.get("head_size_divisor", 8) ** 2,
    }


@dataclass(frozen=True)
class TimeMix:
    """Its token shift depends on the data: a first mix sets the earlier token's share in five others."""

    shift: TokenShift
    shares: tuple[LowRank, ...]
    projections: tuple[Linear, ...]  # of the receptance, the key and the value
    decay: LowRank
    gate: Linear
    scan: Recurrence
    output: WkvOutput

    @classmethod
    def declare(cls, config: Config, store: WeightScope, scale: float) -> "TimeMix":
        hidden = config.hidden_size
        heads = config.num_heads
        keys = int(hidden * config.expand_k)
        if config.expand_v != 1:
            raise GorgonError(f"config.json has expand_v {config.expand_v}; Gorgon supports RWKV-6 with 1 only")
        if not heads or hidden % heads or keys % heads:
            raise GorgonError(f"config.json has {heads} heads of {keys} keys and {hidden} values; correct num_heads")
        sizes = {"r_proj": keys, "k_proj": keys, "v_proj": hidden}
        rule = Wkv6(heads, hidden // heads, keys // heads)
        return cls(
            TokenShift.declare(store, hidden, "x_first"),
            tuple(
                LowRank.declare(store, f"x_{name}", (hidden, config.proj_low_rank_dim, hidden), "tanh")
                for name in "rkvwg"
            ),
            tuple(Linear.declare(store, {name: size}, hidden) for name, size in sizes.items()),
            LowRank.declare(store, "w", (hidden, config.gate_low_rank_dim, keys), "tanh"),
            Linear.declare(store, {"g_proj": hidden}, hidden),
            Recurrence(store.name("wkv"), rule, {"bonus": store.vector({"bonus": keys})}),
            WkvOutput.declare(store, hidden, heads, config.head_norm_eps or config.norm_eps, scale),
        )

    def __call__(self, g: Graph, x: Tensor) -> Tensor:
        difference, [first] = self.shift(g, x)
        *mixes, x_w, x_g = rwkv.multiply_add(g, x, difference, [share(g, first) for share in self.shares])
        pairs = zip(self.projections, mixes, strict=True)
        receptance, key, value = (Columns(linear(g, mix, MatrixRole.ATTENTION_INPUT)) for linear, mix in pairs)
        y = self.scan(g, receptance=receptance, decay=Columns(self.decay(g, x_w)), key=key, value=value)
        return self.output(g, y, rwkv.activate(g, self.gate(g, x_g), "silu"))


def build(config: Config, store: WeightScope) -> Decoder:
    hidden = config.hidden_size
    width = config.intermediate_size or round_up(int(hidden * (config.hidden_ratio or _MLP_RATIO)), MLP_MULTIPLE)

    def blocks(index: int, weights: WeightScope) -> tuple[TimeMix, ChannelMix]:
        scale = 2.0 ** (index // config.halved_every) if config.halved_every else 1.0
        time_mix = TimeMix.declare(config, weights.within("attn."), scale)
        return time_mix, ChannelMix.declare(weights.within("ffn."), hidden, width, gated=True, scale=scale)

    return rwkv.backbone(config, store, config.norm_eps, blocks)
