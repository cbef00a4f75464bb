from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests.support import vision
from tests.support.drafters.layouts import edit_config
from tests.support.families.case import SIZES, TOKENS, Case

ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0 + index / 10 for index in range(9)],
    "long_factor": [1.5 + index for index in range(9)],
}
QWEN = {**SIZES, "use_sliding_window": True, "max_window_layers": 1, "rope_parameters": ROPE}
GEMMA = {**SIZES, "query_pre_attn_scalar": 11, "attention_bias": True, "final_logit_softcapping": 3.0}
GEMMA3 = {
    **GEMMA,
    "sliding_window": 70,
    "sliding_window_pattern": 2,
    "hidden_activation": "gelu",
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
        "sliding_attention": ROPE,
    },
}


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


def rename_tensors(folder, rename):
    tensors = load_file(folder / "model.safetensors")
    save_file({rename(name): tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def decay_slowly(model):
    """So that a recurrent state still matters many tokens on."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter -= 4


MIMO = Case(
    "qwen2",
    {**SIZES, "rope_parameters": ROPE, "num_nextn_predict_layers": 1},
    "mimo",
    rewrite=lambda folder: edit_config(folder, model_type="mimo", auto_map={"AutoConfig": "configuration.MiMoConfig"}),
)
PHI3 = Case(
    "phi3",
    {
        **without(SIZES, "head_dim"),
        "hidden_size": 72,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "sliding_window": 129,
        "original_max_position_embeddings": 60,
        "rope_parameters": LONGROPE,
    },
    refused={"long_mscale": {"rope_parameters": {**LONGROPE, "long_mscale": 1.2}}},
)
PHI = Case(
    "phi",
    {
        **without(SIZES, "rms_norm_eps"),
        "layer_norm_eps": 0.02,
        "rope_parameters": {**ROPE, "partial_rotary_factor": 0.4},
    },
    refused={"qk_layernorm": {"qk_layernorm": True}},
)
GRANITE = Case(
    "granite",
    {
        **SIZES,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "embedding_multiplier": 12,
        "attention_multiplier": 0.11,
        "residual_multiplier": 0.4,
        "logits_scaling": 0.7,
    },
    refused={"logits_scaling": {"logits_scaling": 0}},
)
GEMMA2 = Case(
    "gemma2",
    {**GEMMA, "sliding_window": 3, "attn_logit_softcapping": 2.0},  # the window is shorter than the trees are deep
    refused={"use_bidirectional_attention": {"use_bidirectional_attention": True}},
)
MINISTRAL3 = {
    **SIZES,
    "sliding_window": 90,
    "max_position_embeddings": 518,
    "rope_parameters": {
        **YARN,
        "factor": 14.0,
        "original_max_position_embeddings": 37,
        "mscale": 1.0,
        "mscale_all_dim": 0.6,
        "llama_4_scaling_beta": 0.4,
    },
}
QWEN35_TEXT = {
    **SIZES,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "attention_bias": True,
    "linear_conv_kernel_dim": 3,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 11,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {**ROPE, "partial_rotary_factor": 0.6, "mrope_section": [2, 2, 2], "mrope_interleaved": True},
    "mtp_num_hidden_layers": 1,
}
QWEN35 = Case(
    "qwen3_5",
    {"text_config": QWEN35_TEXT, "tie_word_embeddings": True, **vision.QWEN3_5.config},
    adjust=decay_slowly,
    rewrite=vision.QWEN3_5.save,
    auto_class=AutoModelForImageTextToText,
)
GPT2 = Case(
    "gpt2",
    {
        **TOKENS,
        "n_embd": 57,
        "n_head": 3,
        "n_layer": 2,
        "n_inner": 75,
        "n_positions": 515,
        "layer_norm_epsilon": 0.02,
        "scale_attn_by_inverse_layer_idx": True,
    },
    rewrite=lambda folder: rename_tensors(folder, lambda name: name.removeprefix("transformer.")),
    refused={"add_cross_attention": {"add_cross_attention": True}},
)
GEMMA3_WITH_IMAGES = Case(
    "gemma3",
    {"text_config": without(GEMMA3, "final_logit_softcapping"), **vision.GEMMA3.config},
    rewrite=vision.GEMMA3.save,
    refused={"final_logit_softcapping": {"text_config": GEMMA3}},
)

CASES = [
    QWEN35,
    Case(
        "qwen3_5_text",
        QWEN35_TEXT,
        adjust=decay_slowly,
        refused={"attn_output_gate": {"attn_output_gate": False}, "output_gate_type": {"output_gate_type": "sigmoid"}},
    ),
    Case(
        "llama",
        {**SIZES, "attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
        refused={
            "partial_rotary_factor": {"rope_parameters": {**ROPE, "partial_rotary_factor": 0.5}},
            "'relu'": {"hidden_act": "relu"},
        },
    ),
    Case("mistral", {**SIZES, "sliding_window": 64}, refused={"sliding_window 0": {"sliding_window": 0}}),
    Case(
        "qwen2",
        {**QWEN, "sliding_window": 41, "tie_word_embeddings": True},
        refused={"chunked_attention": {"layer_types": ["chunked_attention"] * 3}},
    ),
    MIMO,
    Case(
        "smollm3",
        {
            **SIZES,
            "no_rope_layers": [1, 0, 1],
            "use_sliding_window": True,
            "sliding_window": 50,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": YARN,
        },
        refused={"no_rope_layers": {"no_rope_layers": [1, 0]}},
    ),
    Case(
        "ministral3",
        MINISTRAL3,
        refused={"original_max_position_embeddings": {"rope_parameters": {**ROPE, "llama_4_scaling_beta": 0.1}}},
    ),
    Case(
        "mistral3",
        {
            "text_config": {**MINISTRAL3, "model_type": "ministral3"},
            "vision_config": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
            "tie_word_embeddings": False,
        },
        auto_class=AutoModelForImageTextToText,
        refused={"'llama'": {"text_config": {**SIZES, "model_type": "llama"}}},
    ),
    Case("qwen3", {**QWEN, "sliding_window": 100, "attention_bias": True, "rope_parameters": YARN}),
    GEMMA2,
    Case("gemma3_text", GEMMA3, refused={"attn_logit_softcapping": {"attn_logit_softcapping": 50.0}}),
    GEMMA3_WITH_IMAGES,
    PHI,
    PHI3,
    Case("starcoder2", {**SIZES, "norm_epsilon": 0.02, "sliding_window": 65, "hidden_act": "gelu"}),
    GRANITE,
    GPT2,
]
