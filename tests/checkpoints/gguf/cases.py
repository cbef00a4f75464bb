"""The families' tiny models, less the options that llama.cpp's converter does not record or does not accept."""

import copy
import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from tests.support.drafters.layouts import edit_config
from tests.support.families.case import all_cases
from tests.support.families.cases_dense import ROPE
from tests.support.families.cases_hybrid import respell, with_pattern
from tests.support.families.cases_recurrent import GRANITE as HYBRID
from tests.support.families.cases_rwkv import RWKV6, RWKV7, as_in_llama_cpp

_CASES = {case.name: case for case in all_cases()}
NO_WINDOW = {"sliding_window": None, "use_sliding_window": False}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GEMMA = {"query_pre_attn_scalar": 20, "attention_bias": False, "hidden_activation": "gelu_pytorch_tanh"}
GEMMA3 = {**GEMMA, "vocab_size": 260, "num_hidden_layers": 7, "sliding_window_pattern": 6}
GEMMA4 = {"attention_bias": False, "vocab_size": 260}
GRANITE = {"hidden_size": 48, "head_dim": 8}
GPT_OSS_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
# Multiples of a block, so that the converter and llama-quantize quantise the matrices.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}


def case(name, variant="", rewrite=None, **changes):
    original = _CASES[name]
    config = copy.deepcopy(original.config)
    config.get("text_config", config).update(changes)
    return replace(original, config=config, variant=variant or original.variant, rewrite=rewrite or original.rewrite)


def add_mtp(folder):
    """Gives Qwen3.5 an MTP layer of random values, in the shapes of its one attention layer."""
    tensors = load_file(folder / "model.safetensors")
    shapes = {
        "mtp.layers.0." + name.partition(".layers.1.")[2]: tensor.shape
        for name, tensor in tensors.items()
        if ".layers.1." in name
    }
    [hidden] = shapes["mtp.layers.0.input_layernorm.weight"]
    shapes |= {f"mtp.{name}.weight": (hidden,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    generator = torch.Generator().manual_seed(1)
    tensors |= {name: torch.randn(*shape, generator=generator) * 0.2 for name, shape in shapes.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


def as_published_granite(folder):
    """The converter knows the older names of the layer types only."""
    kinds = json.loads((folder / "config.json").read_text())["layer_types"]
    edit_config(folder, layer_types=["attention" if kind == "full_attention" else "mamba" for kind in kinds])


def hybrid(name, variant, **changes):
    sizes = {**GRANITE, "mamba_expand": 2, "mamba_n_heads": 6, "mamba_d_head": 16, "layer_types": HYBRID["layer_types"]}
    return case(name, variant, as_published_granite, **sizes | changes)


def as_dense_nemotron(folder):
    """The converter takes any config that mentions experts for a mixture, as transformers' defaults do."""
    with_pattern(folder)
    respell(folder, ["model_type", "num_experts_per_tok", "n_routed_experts"])


def with_unused_mtp(folder):
    """One tensor stands for Nemotron's MTP layer, which is one more block in the file."""
    with_pattern(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors["mtp.layers.0.enorm.weight"] = tensors["backbone.norm_f.weight"]
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, num_nextn_predict_layers=1)


def nemotron(variant, pattern, rewrite=with_pattern, **changes):
    sizes = {"hybrid_override_pattern": pattern, "time_step_limit": [0.0, float("inf")], "n_group": 1, "topk_group": 1}
    return case("nemotron_h", variant, rewrite, **sizes | changes)


def gpt2(variant="", **sizes):
    return case("gpt2", variant, n_inner=None, n_ctx=515, scale_attn_by_inverse_layer_idx=False, **sizes)


QWEN35 = case("qwen3_5", rewrite=add_mtp, linear_num_value_heads=6)
QWEN35_MOE = case("qwen3_5_moe", rewrite=add_mtp, linear_num_value_heads=6)
QWEN3_NEXT = case("qwen3_next", rewrite=add_mtp, linear_num_value_heads=6, norm_topk_prob=True, mlp_only_layers=[])
IDEFICS3 = case("idefics3", architectures=["VLlama3ForCausalLM"])
# The converter keeps only the rows that have a token, and these have more tokens, for their images.
GEMMA3_WITH_IMAGES = case("gemma3", **GEMMA3 | {"vocab_size": 263})
GEMMA4_WITH_IMAGES = case("gemma4", **GEMMA4 | {"vocab_size": 266}, vocab_size_per_layer_input=266)
GEMMA4_UNIFIED = case("gemma4_unified", **GEMMA4 | {"vocab_size": 266}, moe_intermediate_size=None)
LLAMA = case("llama", "yarn")
ALL_ATTENTION = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
CASES = [
    LLAMA,
    case("llama", "llama3", rope_parameters=LLAMA3, max_position_embeddings=16384),
    case("llama", "other_factors", rope_parameters={**LLAMA3, "original_max_position_embeddings": 64}),
    case("llama", "linear", rope_parameters={**ROPE, "rope_type": "linear", "factor": 4.0}),
    case("mistral", **NO_WINDOW),
    case("ministral3", **NO_WINDOW),
    case("mistral3", **NO_WINDOW),
    case("smollm3", **NO_WINDOW, num_hidden_layers=5, no_rope_layers=None),
    case("mixtral", **NO_WINDOW, hidden_act="silu"),
    case("qwen2", **NO_WINDOW),
    case("qwen2_moe", **NO_WINDOW, mlp_only_layers=[]),
    case("qwen3", **NO_WINDOW),
    case("qwen3_moe", **NO_WINDOW, decoder_sparse_step=1),
    QWEN35,
    case("qwen3_5_text", rewrite=add_mtp, linear_num_value_heads=2),
    QWEN35_MOE,
    case("qwen3_5_moe_text", rewrite=add_mtp),
    QWEN3_NEXT,
    case("gpt_oss", **GPT_OSS_SWIGLU),
    case("gemma2", **GEMMA),
    case("gemma3_text", **GEMMA3),
    GEMMA3_WITH_IMAGES,
    case("phi", hidden_size=120, num_key_value_heads=6, rope_parameters={"partial_rotary_factor": 0.4}),
    case("gemma4_text", **GEMMA4, vocab_size_per_layer_input=260),
    GEMMA4_WITH_IMAGES,
    GEMMA4_UNIFIED,
    IDEFICS3,
    case("smolvlm", architectures=["VLlama3ForCausalLM"]),
    case("phi3"),
    case("starcoder2", **NO_WINDOW, hidden_act="gelu_pytorch_tanh"),
    gpt2(),
    case("granite", **GRANITE),
    case("granitemoe", **GRANITE),
    hybrid("granitemoehybrid", "experts"),
    hybrid("granitemoehybrid-dense", "dense", position_embedding_type="nope"),
    hybrid("granitemoehybrid", "attention_experts", **ALL_ATTENTION),
    hybrid("granitemoehybrid-dense", "attention_dense", **ALL_ATTENTION, num_experts_per_tok=0),
    case("lfm2", conv_bias=False),
    case("lfm2_moe", routed_scaling_factor=1.0),
    nemotron("dense", "M-*-", as_dense_nemotron),
    nemotron("experts", "ME*E", mlp_bias=False, n_group=5, topk_group=2),
    nemotron("latent", "ME*E", with_unused_mtp, mlp_bias=False, moe_latent_size=27, norm_topk_prob=False),
    as_in_llama_cpp(RWKV6),
    as_in_llama_cpp(RWKV7),
    case("mamba", expand=2),
    case("mamba2", time_step_limit=[0.0, float("inf")]),
]
# These are also converted with their queries, keys and values in one tensor, and their experts' gate and up in another.
FUSED = [LLAMA, QWEN35, QWEN35_MOE]
QWEN3_NEXT_WIDE = {
    **dict.fromkeys(["linear_value_head_dim", "moe_intermediate_size", "shared_expert_intermediate_size"], 32),
    "norm_topk_prob": True,
    "mlp_only_layers": [],
    "rope_parameters": ROPE,
}
# Those whose codes must be permuted, stacked or transposed.
WIDE_CASES = [
    case("mixtral", "wide", **NO_WINDOW, **WIDE, hidden_act="silu"),
    case("qwen3_5_text", "wide", add_mtp, **WIDE, linear_value_head_dim=64, rope_parameters=ROPE),
    case("qwen3_5_text", "narrow_heads", add_mtp, **WIDE, linear_value_head_dim=16, rope_parameters=ROPE),
    hybrid("granitemoehybrid", "wide", **WIDE, shared_intermediate_size=64, mamba_n_heads=8, mamba_d_head=64),
    case("qwen3_next", "wide", add_mtp, **WIDE | QWEN3_NEXT_WIDE),
    gpt2("wide", n_embd=96),
    nemotron("wide", "ME*E", **WIDE, mlp_bias=False, moe_intermediate_size=64, moe_latent_size=96),
]
