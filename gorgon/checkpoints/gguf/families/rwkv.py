"""RWKV-6 and RWKV-7, in the layout of `gorgon.checkpoints.rwkv`."""

from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.base import Translation
from gorgon.checkpoints.gguf.tensors import tensor_name
from gorgon.checkpoints.gguf.views import View
from gorgon.checkpoints.rwkv.pth import HEAD_NORM_EPSILON

_SHIFTS = 2  # in a layer
_PROJECTIONS = {
    "r": Role.TIME_MIX_RECEPTANCE,
    "k": Role.TIME_MIX_KEY,
    "v": Role.TIME_MIX_VALUE,
    "o": Role.TIME_MIX_OUTPUT,
}


class _Rwkv(Translation):
    embedding_name = "model.embeddings"
    has_layer_norms = True

    def translate(self) -> None:
        settings = self.settings
        self.head_size = settings.count(Keys.WKV.HEAD_SIZE)
        self.heads = settings.multiple(Keys.LLM.EMBEDDING_LENGTH, of=self.head_size) // self.head_size
        self.width = self.tensors.rows(tensor_name(Role.CHANNEL_MIX_KEY, 0))
        settings.count(Keys.LLM.TOKEN_SHIFT_COUNT, _SHIFTS, least=_SHIFTS, most=_SHIFTS)
        self.norm("model.layers.0.pre_norm", Role.TOKEN_EMBD_NORM, None)
        super().translate()

    def layer(self, layer: int, prefix: str) -> None:
        hidden = self.hidden
        self.norm(f"{prefix}attn_norm", Role.ATTN_NORM, layer)
        self.norm(f"{prefix}attn.g_norm", Role.TIME_MIX_LN, layer)
        for name, role in _PROJECTIONS.items():
            self.linear(f"{prefix}attn.{name}_proj", role, layer, (hidden, hidden))
        self.norm(f"{prefix}ffn_norm", Role.ATTN_NORM_2, layer)
        self.tensor(f"{prefix}ffn.x_k", Role.CHANNEL_MIX_LERP_K, layer, (hidden,))
        self.linear(f"{prefix}ffn.key", Role.CHANNEL_MIX_KEY, layer, (self.width, hidden))
        self.linear(f"{prefix}ffn.value", Role.CHANNEL_MIX_VALUE, layer, (hidden, self.width))

    def own_config(self) -> dict[str, Any]:
        return {
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "intermediate_size": self.width,
            "norm_eps": self.epsilon,
            "head_norm_eps": HEAD_NORM_EPSILON,
        }

    def _low_rank(self, name: str, layer: int, rank: int, down: Role, up: Role, bias: Role | None = None) -> None:
        self.linear(f"{name}_lora.lora.0", down, layer, (rank, self.hidden))
        self.linear(f"{name}_lora.lora.2", up, layer, (self.hidden, rank))
        if bias:
            self.tensor(f"{name}_lora.lora.2.bias", bias, layer, (self.hidden,))

    def _parts(self, names: list[str], role: Role, layer: int, shape: tuple[int, ...], stacked: bool = True) -> None:
        """Presents tensors of one shape that the file has stacked, or joined along their rows."""
        joined = (len(names) * shape[0], *shape[1:])
        whole = self.tensors.take(tensor_name(role, layer), joined, (len(names), *shape) if stacked else None)
        for name, piece in zip(names, whole.split([shape[0]] * len(names)), strict=True):
            self.views[name] = View(shape, [piece], is_matrix=len(shape) > 1)


class Rwkv6(_Rwkv):
    model_type = "rwkv6"

    def translate(self) -> None:
        self.mix_rank = self.settings.count(Keys.LLM.TIME_MIX_EXTRA_DIM)
        self.decay_rank = self.settings.count(Keys.LLM.TIME_DECAY_EXTRA_DIM)
        super().translate()

    def layer(self, layer: int, prefix: str) -> None:
        super().layer(layer, prefix)
        hidden = self.hidden
        attn = f"{prefix}attn."
        mixes = {f"{attn}x_{name}_lora.lora.": Role[f"TIME_MIX_LERP_{name.upper()}"] for name in "wkvrg"}
        self.tensor(f"{attn}x_first", Role.TIME_MIX_LERP_X, layer, (hidden,))
        self._parts(
            [f"{mix}0.weight" for mix in mixes], Role.TIME_MIX_W1, layer, (self.mix_rank, hidden), stacked=False
        )
        self._parts([f"{mix}2.weight" for mix in mixes], Role.TIME_MIX_W2, layer, (hidden, self.mix_rank))
        if self.has(Role.TIME_MIX_LERP_FUSED, layer):
            self._parts([f"{mix}2.bias" for mix in mixes], Role.TIME_MIX_LERP_FUSED, layer, (hidden,))
        else:  # as older converters wrote them
            for mix, role in mixes.items():
                self.tensor(f"{mix}2.bias", role, layer, (hidden,))
        decay = (Role.TIME_MIX_DECAY_W1, Role.TIME_MIX_DECAY_W2, Role.TIME_MIX_DECAY)
        self._low_rank(f"{attn}w", layer, self.decay_rank, *decay)
        bonus = self.tensors.take(tensor_name(Role.TIME_MIX_FIRST, layer), (hidden,), (self.heads, self.head_size))
        self.views[f"{attn}bonus"] = View((hidden,), [bonus])
        self.linear(f"{attn}g_proj", Role.TIME_MIX_GATE, layer, (hidden, hidden))
        self.tensor(f"{prefix}ffn.x_r", Role.CHANNEL_MIX_LERP_R, layer, (hidden,))
        self.linear(f"{prefix}ffn.receptance", Role.CHANNEL_MIX_RECEPTANCE, layer, (hidden, hidden))

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {
            "num_heads": self.heads,
            "expand_k": 1,
            "proj_low_rank_dim": self.mix_rank,
            "gate_low_rank_dim": self.decay_rank,
            "halved_every": self.settings.count(Keys.LLM.RESCALE_EVERY_N_LAYERS, 0, least=0),
        }


class Rwkv7(_Rwkv):
    model_type = "rwkv7"

    def translate(self) -> None:
        keys = {
            "decay": Keys.Attention.DECAY_LORA_RANK,
            "a": Keys.Attention.ICLR_LORA_RANK,
            "v": Keys.Attention.VALUE_RESIDUAL_MIX_LORA_RANK,
            "gate": Keys.Attention.GATE_LORA_RANK,
        }
        self.ranks = {name: self.settings.count(key) for name, key in keys.items()}
        super().translate()

    def layer(self, layer: int, prefix: str) -> None:
        super().layer(layer, prefix)
        attn = f"{prefix}attn."
        ranks = self.ranks
        self._parts([f"{attn}x_{name}" for name in "rwkvag"], Role.TIME_MIX_LERP_FUSED, layer, (self.hidden,))
        self._low_rank(f"{attn}w", layer, ranks["decay"], Role.TIME_MIX_W1, Role.TIME_MIX_W2, Role.TIME_MIX_W0)
        self._low_rank(f"{attn}a", layer, ranks["a"], Role.TIME_MIX_A1, Role.TIME_MIX_A2, Role.TIME_MIX_A0)
        self._low_rank(f"{attn}g", layer, ranks["gate"], Role.TIME_MIX_G1, Role.TIME_MIX_G2)
        value_residual = (Role.TIME_MIX_V1, Role.TIME_MIX_V2, Role.TIME_MIX_V0)
        if layer:
            self._low_rank(f"{attn}v", layer, ranks["v"], *value_residual)
        else:  # the first layer has none, and the converter writes placeholders
            for role in value_residual:
                self.tensors.ignore(tensor_name(role, layer))
        for name, role in (("k_k", Role.TIME_MIX_K_K), ("k_a", Role.TIME_MIX_K_A), ("r_k", Role.TIME_MIX_R_K)):
            self.tensor(attn + name, role, layer, (self.hidden,))

    def own_config(self) -> dict[str, Any]:
        ranks = {f"{name}_low_rank_dim": rank for name, rank in self.ranks.items()}
        return super().own_config() | ranks | {"head_dim": self.head_size}
