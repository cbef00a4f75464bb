"""The LFM families and Nemotron-H."""

import json

import torch

from tests.support.families.case import SIZES, Case
from tests.support.families.cases_moe import MoeCase
from tests.support.families.cases_recurrent import remember_long

_SIZES = {name: size for name, size in SIZES.items() if name != "rms_norm_eps"}
ROUTED = {"num_experts_per_tok": 3, "moe_intermediate_size": 37, "routed_scaling_factor": 1.7}
LFM = {
    **_SIZES,
    "norm_eps": 0.01,
    "conv_bias": True,
    "conv_L_cache": 4,
    "layer_types": ["conv", "full_attention", "conv"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
NEMOTRON = {
    **{name: size for name, size in _SIZES.items() if name != "num_hidden_layers"},
    **ROUTED,
    "layer_norm_epsilon": 0.01,
    "mlp_bias": True,
    "n_routed_experts": 20,
    "moe_shared_expert_intermediate_size": 45,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 19,
    "n_groups": 2,
    "conv_kernel": 3,
    "chunk_size": 32,
    "use_bias": True,
    "time_step_limit": [0.3, 1.5],
}


def respell(folder, dropped, **added):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps(kept | added))


def as_first_lfm2(folder):
    """The first LFM2 checkpoints have names of their own for these."""
    dropped = ("layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters")
    respell(folder, dropped, full_attn_idxs=[1], block_ff_dim=53, tie_embedding=False, rope_theta=500.0)


def bias_routers(model):
    """The selection biases are buffers, which start as zeros."""
    remember_long(model)
    generator = torch.Generator().manual_seed(1)
    for name, buffer in model.named_buffers():
        if name.endswith(("expert_bias", "e_score_correction_bias")):
            buffer.copy_(torch.randn(buffer.shape, generator=generator) * 0.1)


def with_pattern(folder):
    """Most published configs of Nemotron spell their layers with a letter each."""
    kinds = json.loads((folder / "config.json").read_text())["layers_block_type"]
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    pattern = "".join(letters[kind] for kind in kinds)
    respell(folder, ["layers_block_type"], hybrid_override_pattern=pattern, num_hidden_layers=len(kinds))


def with_older_kinds(folder):
    """The others list them, under names that transformers has since changed."""
    respell(folder, [], layers_block_type=["attention", "moe", "moe"])


CASES = [
    Case(
        "lfm2",
        {**LFM, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 7, "tie_word_embeddings": False},
        rewrite=as_first_lfm2,
        refused={
            "'sliding_attention'": {"layer_types": ["conv", "sliding_attention", "conv"]},
            "size 0": {"conv_L_cache": 1},
        },
    ),
    MoeCase(
        "lfm2_moe",
        {**LFM, **ROUTED, "num_experts": 19, "num_dense_layers": 1, "conv_bias": False, "conv_L_cache": 3},
        adjust=bias_routers,
        refused={"num_experts_per_tok 20": {"num_experts_per_tok": 20}},
    ),
    Case(
        "lfm3",
        {
            **LFM,
            "layer_types": ["sliding_attention", "conv", "full_attention"],
            "conv_L_cache": 7,
            "sliding_window": 70,
            "attention_bias": True,
            "rope_parameters": {
                "sliding_attention": LFM["rope_parameters"],
                "full_attention": {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.4},
            },
        },
        refused={"sliding_window None": {"sliding_window": None}},
    ),
    MoeCase(
        "nemotron_h",
        {**NEMOTRON, "hybrid_override_pattern": "M-*E", "n_group": 5, "topk_group": 2},
        adjust=bias_routers,
        rewrite=with_pattern,
        refused={
            "attention_bias": {"attention_bias": True},
            "sliding_window": {"sliding_window": 64},
            "n_group 3": {"n_group": 3},
            "hidden_act 'gelu'": {"mamba_hidden_act": "gelu"},
        },
    ),
    MoeCase(
        "nemotron_h",
        {**NEMOTRON, "hybrid_override_pattern": "*EE", "moe_latent_size": 27, "norm_topk_prob": False},
        variant="latent",
        adjust=bias_routers,
        rewrite=with_older_kinds,
    ),
]
