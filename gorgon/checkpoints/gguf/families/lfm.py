"""LFM2, with or without experts. A layer with no key-value heads has a gated short convolution."""

from functools import cached_property
from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import ExpertGatingFuncType, Keys

from gorgon.checkpoints.gguf.families.base import BIAS
from gorgon.checkpoints.gguf.families.transformer import FULL, Transformer
from gorgon.checkpoints.gguf.tensors import tensor_name

_CONVOLUTION = "conv"


class Lfm2(Transformer):
    model_type = "lfm2"
    final_norm_name = "model.embedding_norm"
    final_norm_role = Role.TOKEN_EMBD_NORM
    epsilon_name = "norm_eps"

    def layer(self, layer: int, prefix: str) -> None:
        self.norm(f"{prefix}operator_norm", Role.ATTN_NORM, layer)
        if self._layer_types[layer] == FULL:
            self.attention(layer, f"{prefix}self_attn.")
        else:
            self._convolution(layer, f"{prefix}conv.")
        self.norm(f"{prefix}ffn_norm", Role.FFN_NORM, layer)
        self.mlp(layer, prefix)

    def attention(self, layer: int, prefix: str) -> None:
        self.projections(layer, prefix, bias=False)
        self.linear(f"{prefix}out_proj", Role.ATTN_OUT, layer, (self.hidden, self.heads * self.head_size))
        self.norm(f"{prefix}q_layernorm", Role.ATTN_Q_NORM, layer, self.head_size)
        self.norm(f"{prefix}k_layernorm", Role.ATTN_K_NORM, layer, self.head_size)

    def mlp(self, layer: int, prefix: str) -> None:
        width = self.dense_width
        self.linear(f"{prefix}feed_forward.w1", Role.FFN_GATE, layer, (width, self.hidden))
        self.linear(f"{prefix}feed_forward.w3", Role.FFN_UP, layer, (width, self.hidden))
        self.linear(f"{prefix}feed_forward.w2", Role.FFN_DOWN, layer, (self.hidden, width))

    def own_config(self) -> dict[str, Any]:
        return super().own_config() | {
            "intermediate_size": self.dense_width,
            "block_auto_adjust_ff_dim": False,  # the file has the adjusted width
            "layer_types": self._layer_types,
            "conv_L_cache": self._taps,
        }

    @cached_property
    def dense_width(self) -> int:
        return self.settings.count(Keys.LLM.FEED_FORWARD_LENGTH)

    def _convolution(self, layer: int, prefix: str) -> None:
        hidden = self.hidden
        self.linear(f"{prefix}in_proj", Role.SHORTCONV_INPROJ, layer, (3 * hidden, hidden))
        self.linear(f"{prefix}out_proj", Role.SHORTCONV_OUTPROJ, layer, (hidden, hidden))
        self.tensor(f"{prefix}conv.weight", Role.SHORTCONV_CONV, layer, (hidden, 1, self._taps))

    @cached_property
    def _layer_types(self) -> list[str]:
        kv_heads = self.settings.per_layer(Keys.Attention.HEAD_COUNT_KV, self.layers, self.heads)
        return [FULL if count else _CONVOLUTION for count in kv_heads]

    @cached_property
    def _taps(self) -> int:
        return self.settings.count(Keys.ShortConv.L_CACHE, least=2)


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"
    router_name = "feed_forward.gate"
    expert_names = ("feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj")

    def mlp(self, layer: int, prefix: str) -> None:
        if layer < self._dense_layers:
            super().mlp(layer, prefix)
            return
        self.mixture(layer, prefix)
        if self._has_selection_bias:
            self.tensor(f"{prefix}feed_forward.expert_bias", Role.FFN_EXP_PROBS_B, layer, (self.experts,), BIAS)

    def own_config(self) -> dict[str, Any]:
        if self.settings.count(Keys.LLM.EXPERT_GATING_FUNC) != ExpertGatingFuncType.SIGMOID:
            raise self.settings.refusal(Keys.LLM.EXPERT_GATING_FUNC)
        return super().own_config() | {
            "num_dense_layers": self._dense_layers,
            "num_experts": self.experts,
            "num_experts_per_tok": self.chosen_experts,
            "moe_intermediate_size": self.mlp_width,
            "use_expert_bias": self._has_selection_bias,
            "routed_scaling_factor": self.settings.factor(Keys.LLM.EXPERT_WEIGHTS_SCALE),
        }

    @cached_property
    def experts(self) -> int:
        return self.settings.count(Keys.LLM.EXPERT_COUNT)

    @cached_property
    def mlp_width(self) -> int:
        return self.tensors.rows(tensor_name(Role.FFN_UP_EXP, self._dense_layers))

    @cached_property
    def _dense_layers(self) -> int:
        return self.settings.count(Keys.LLM.LEADING_DENSE_BLOCK_COUNT, 0, least=0, most=self.layers - 1)

    @cached_property
    def _has_selection_bias(self) -> bool:
        return self.has_bias(Role.FFN_EXP_PROBS_B)
