import torch
from transformers import AutoModelForImageTextToText

from tests.support import vision
from tests.support.families.case import SIZES, Case
from tests.support.families.cases_hybrid import respell

SLIDING = "sliding_attention"
FULL = "full_attention"
ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 500.0},
    FULL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.3},
}
UNIFIED = {
    **SIZES,
    "pad_token_id": 0,
    "layer_types": [SLIDING, FULL, FULL],
    "sliding_window": 70,
    "global_head_dim": 26,
    "num_global_key_value_heads": 3,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 1,
    "use_double_wide_mlp": True,
    "attention_bias": True,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
    "rope_parameters": ROPE,
}
PER_LAYER = {"hidden_size_per_layer_input": 11, "vocab_size_per_layer_input": SIZES["vocab_size"]}
EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 37}
TEXT = {
    **UNIFIED,
    **PER_LAYER,
    **EXPERTS,
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
}


def adjust(model):
    """Layer scalars are buffers, which get no random values. Scores have no scale, so their norms must be small."""
    model.set_experts_implementation("eager")  # torch's grouped matmul refuses odd sizes
    scalars = [buffer for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for index, scalar in enumerate(scalars):
        scalar.fill_(0.6 + 0.17 * index)
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight"):
            parameter *= 0.3


def adjust_with_tower(model):
    """The tower's clamps and its standardisation are buffers too. Some bounds stay infinite."""
    adjust(model)
    generator = torch.Generator().manual_seed(1)
    for name, buffer in model.named_buffers():
        if name.endswith(("_min", "_max")) and "layers.1.self_attn.o_proj" not in name:
            buffer.copy_(buffer.sign() * torch.empty(()).uniform_(0.7, 2, generator=generator))
        elif name.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 3, generator=generator)


def as_published(folder):
    """Google's configs give the full layers' heads under keys of their own."""
    respell(folder, ("per_layer_config",), global_head_dim=26, num_global_key_value_heads=3)


GEMMA4_TEXT = Case(
    "gemma4_text",
    TEXT,
    adjust=adjust,
    rewrite=as_published,
    refused={
        "is_causal": {"use_bidirectional_attention": "all"},
        "num_kv_shared_layers": {"num_kv_shared_layers": 5},
        "vocab_size_per_layer_input": {"vocab_size_per_layer_input": 100},
        "top_k_experts": {"top_k_experts": None},
        "differs between": {"per_layer_config": {"1": {"head_dim": 26}}},
        "intermediate_size in per_layer_config": {"per_layer_config": {"1": {"intermediate_size": 26}}},
    },
)
GEMMA4 = Case(
    "gemma4",
    {"text_config": {**UNIFIED, **PER_LAYER, "attention_k_eq_v": False}, **vision.GEMMA4.config},
    adjust=adjust_with_tower,
    rewrite=vision.GEMMA4.save,
    auto_class=AutoModelForImageTextToText,
)
GEMMA4_UNIFIED = Case(
    "gemma4_unified",
    {"text_config": UNIFIED, **vision.GEMMA4_UNIFIED.config},
    adjust=adjust,
    rewrite=vision.GEMMA4_UNIFIED.save,
    auto_class=AutoModelForImageTextToText,
)
CASES = [
    GEMMA4_TEXT,
    GEMMA4,
    Case("gemma4_unified_text", UNIFIED, adjust=adjust),
    GEMMA4_UNIFIED,
]
