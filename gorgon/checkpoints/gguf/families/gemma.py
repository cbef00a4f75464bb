"""Gemma 2 and the text model of Gemma 3."""

from typing import Any

from gguf import MODEL_TENSOR as Role
from gguf import Keys

from gorgon.checkpoints.gguf.families.transformer import FULL, SLIDING, Transformer
from gorgon.checkpoints.gguf.rope import DEFAULT_THETA

# Gemma 2's values, which its first GGUFs lack.
_WINDOW = 4096
_ATTENTION_CAP = 50.0
_LOGIT_CAP = 30.0


class _Gemma(Transformer):
    norms_plus_one = True
    mlp_norm = Role.ATTN_POST_NORM  # what transformers' post_attention_layernorm is here
    window_period: int  # the last of every so many layers has no window
    layers_of_27b: int

    def layer(self, layer: int, prefix: str) -> None:
        super().layer(layer, prefix)
        self.norm(f"{prefix}pre_feedforward_layernorm", Role.FFN_PRE_NORM, layer)
        self.norm(f"{prefix}post_feedforward_layernorm", Role.FFN_POST_NORM, layer)

    def own_config(self) -> dict[str, Any]:
        # The file does not hold the scale of the scores. Like llama.cpp, this knows the one exception by its depth.
        scalar = max(self.hidden // self.heads, 1) if self.layers == self.layers_of_27b else self.head_size
        return super().own_config() | {
            "attention_bias": self.attention_bias,
            "query_pre_attn_scalar": scalar,
            "layer_types": self.window_layer_types(self.window_period),
            "sliding_window": self.window or self.context,
        }


class Gemma2(_Gemma):
    model_type = "gemma2"
    window_period = 2
    layers_of_27b = 46

    @property
    def window(self) -> int:
        return self.settings.count(Keys.Attention.SLIDING_WINDOW, _WINDOW)

    def own_config(self) -> dict[str, Any]:
        theta = self.rope["rope_theta"]
        if self.settings.number(Keys.Rope.FREQ_BASE_SWA, theta) != theta:
            raise self.settings.refusal(Keys.Rope.FREQ_BASE_SWA)
        return super().own_config() | {
            "attn_logit_softcapping": self.settings.number(Keys.LLM.ATTN_LOGIT_SOFTCAPPING, _ATTENTION_CAP),
            "final_logit_softcapping": self.settings.number(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, _LOGIT_CAP),
        }


class Gemma3(_Gemma):
    model_type = "gemma3_text"
    head_norms = True
    window_period = 6
    layers_of_27b = 62

    def own_config(self) -> dict[str, Any]:
        sliding_theta = self.settings.number(Keys.Rope.FREQ_BASE_SWA, DEFAULT_THETA, above=1)
        return super().own_config() | {
            "rope_parameters": {FULL: self.rope, SLIDING: {"rope_type": "default", "rope_theta": sliding_theta}},
            "final_logit_softcapping": self.settings.factor(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, 0) or None,
        }
