"""Checks the numbers of a model's or a drafter's config, which transformers takes on trust."""

import json
import math
from dataclasses import dataclass, replace
from typing import Any

from gorgon.errors import GorgonError
from gorgon.support.files import one_line

_LARGEST_COUNT = 2**31 - 1  # kernels index with int32
_LARGEST_FLOAT = 3.4e38  # and compute in float32
_SMALLEST_FLOAT = 1.2e-38
_MOST_IMAGE_ROWS = 1120  # that Gemma 4 was trained with
MOST_LAYERS = 4096  # far above any model's, and few enough that declaring them takes seconds


@dataclass(frozen=True)
class _Rule:
    wanted: str
    lowest: float
    highest: float = _LARGEST_FLOAT
    whole: bool = False
    listed: bool = False  # the value is a list of such numbers
    others: tuple[Any, ...] = ()  # values that have a meaning of their own

    def admits(self, value: Any) -> bool:
        if value in self.others:
            return True
        if self.listed:
            return isinstance(value, list | tuple) and all(map(self._is_in_range, value))
        return self._is_in_range(value)

    def _is_in_range(self, value: Any) -> bool:
        if isinstance(value, dict) and value.keys() == {"__float__"}:  # how transformers saves an infinity
            value = math.inf if value["__float__"] == "Infinity" else math.nan
        is_number = isinstance(value, int if self.whole else int | float) and not isinstance(value, bool)
        return is_number and self.lowest <= value <= self.highest


def _optional(rule: _Rule) -> _Rule:
    return replace(rule, others=(None,))


_SIZE = _Rule("a positive whole number", 1, _LARGEST_COUNT, whole=True)
_COUNT = _Rule("a whole number from 0", 0, _LARGEST_COUNT, whole=True)
_POSITIVE = _Rule("a positive number", _SMALLEST_FLOAT)
_NOT_NEGATIVE = _Rule("a number from 0", 0)
# Configs without a window give null, 0 or -1. A family with sliding layers refuses the last two.
_WINDOW = _Rule("a whole number, or null for none", -1, math.inf, whole=True)

# Only the keys that Gorgon reads are listed, MLC's included, so that a stray value elsewhere refuses no model.
_KEYS = {
    _SIZE: (
        *("vocab_size", "hidden_size", "num_attention_heads", "max_position_embeddings", "decoder_sparse_step"),
        *("n_embd", "n_head", "n_positions", "state_size", "conv_kernel", "num_heads", "n_groups"),
        *("mamba_n_heads", "mamba_d_state", "mamba_n_groups", "mamba_d_conv", "mamba_expand"),
        *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
        *("head_size", "head_size_divisor", "proj_low_rank_dim", "gate_low_rank_dim", "decay_low_rank_dim"),
        *("a_low_rank_dim", "v_low_rank_dim"),
        *("linear_num_key_heads", "linear_num_value_heads", "full_attention_interval", "global_head_dim"),
        *("no_rope_layer_interval", "centroid_intermediate_top_k", "mm_tokens_per_image"),
        *("conv_L_cache", "block_multiple_of", "block_ff_dim", "mamba_num_heads", "mamba_head_dim", "ssm_state_size"),
    ),
    _optional(_SIZE): (
        *("num_key_value_heads", "num_global_key_value_heads", "top_k_experts", "moe_latent_size"),
        "attention_hidden_size",
    ),
    _COUNT: (
        "halved_every",
        *("intermediate_size", "rotary_dim", "num_local_experts", "num_experts_per_tok"),
        *("shared_expert_intermediate_size", "shared_intermediate_size"),
        *("num_kv_shared_layers", "hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *("num_dense_layers", "n_routed_experts", "moe_shared_expert_intermediate_size", "n_group", "topk_group"),
    ),
    _optional(_COUNT): (
        *("num_experts", "moe_intermediate_size"),  # a dense Gemma 4 has null
        *("head_dim", "n_inner", "n_head_kv", "max_window_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers"),
    ),
    _Rule(f"a whole number from 1 to {MOST_LAYERS}", 1, MOST_LAYERS, whole=True): ("num_hidden_layers", "n_layer"),
    replace(_SIZE, wanted='a positive whole number, or "auto"', others=("auto",)): ("time_step_rank", "mamba_d_head"),
    _optional(_WINDOW): ("sliding_window", "sliding_window_size", "context_window_size"),
    _optional(replace(_COUNT, wanted="a list of layers' numbers", listed=True)): ("mlp_only_layers", "full_attn_idxs"),
    _optional(_Rule("a list of zeros and ones", 0, 1, whole=True, listed=True)): ("no_rope_layers",),
    replace(_COUNT, wanted="a list of whole numbers from 0", listed=True): ("mrope_section",),
    _Rule(f"a whole number from 1 to {_MOST_IMAGE_ROWS}", 1, _MOST_IMAGE_ROWS, whole=True): (
        "vision_soft_tokens_per_image",
    ),
    _POSITIVE: (
        *("expand_k", "expand_v", "hidden_ratio", "head_norm_eps"),
        *("low_freq_factor", "high_freq_factor", "expand", "query_pre_attn_scalar", "logits_scaling"),
        *("swiglu_alpha", "swiglu_limit", "routed_scaling_factor"),
        *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "block_ffn_dim_multiplier"),
    ),
    # A model without RoPE may leave these null. `Rope` refuses a null that it needs.
    _optional(_POSITIVE): (
        *("rope_theta", "rope_local_base_freq", "partial_rotary_factor", "original_max_position_embeddings"),
        *("factor", "attention_factor"),
    ),
    replace(_POSITIVE, wanted="a list of positive numbers", listed=True): ("short_factor", "long_factor"),
    _NOT_NEGATIVE: ("rms_norm_eps", "norm_eps", "norm_epsilon", "layer_norm_eps", "layer_norm_epsilon"),
    _optional(_NOT_NEGATIVE): (
        *("attn_logit_softcapping", "final_logit_softcapping", "position_embedding_base"),
        *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "llama_4_scaling_beta"),
    ),
    _optional(_Rule("a list of two numbers from 0", 0, math.inf, listed=True)): ("time_step_limit",),
}
_RULES = {key: rule for rule, keys in _KEYS.items() for key in keys}
_PER_LAYER = "per_layer_config"  # it has a section for each layer, under the layer's number
_DERIVED_IN_RWKV = ("intermediate_size", "hidden_ratio", "num_heads")  # from other keys, where they are null
# The objects within a config that describe the text model or a drafter. Those for images and sound are never read.
_SECTIONS = (
    *("text_config", "rope_parameters", "rope_scaling", "full_attention", "sliding_attention"),
    *("transformer_layer_config", "model_config", "kwargs", _PER_LAYER),
)


def check_numbers(config: dict[str, Any], file: object, section: str = "") -> None:
    """Refuses a value of the wrong type or range, by its key. `section` is the path to `config` within the file."""
    nullable = _DERIVED_IN_RWKV if config.get("model_type") in ("rwkv6", "rwkv7") else ()
    for key, value in config.items():
        if value is None and key in nullable:
            continue
        is_section = key in _SECTIONS or section.endswith(f"{_PER_LAYER}.")
        if is_section and isinstance(value, dict):
            check_numbers(value, file, f"{section}{key}.")
        elif is_section and value:
            raise _invalid(file, section + key, value, "an object")
        elif key in _RULES and not _RULES[key].admits(value):
            raise _invalid(file, section + key, value, _RULES[key].wanted)


def _invalid(file: object, key: str, value: Any, wanted: str) -> GorgonError:
    return GorgonError(f"{key} in {file} is {one_line(json.dumps(value, default=repr), 80)}; give {wanted}")
