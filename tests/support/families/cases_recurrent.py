import json

import torch

from tests.support.families.case import SIZES, TOKENS, Case

BACKBONE = {**TOKENS, "hidden_size": 42, "num_hidden_layers": 3, "layer_norm_epsilon": 0.01, "use_bias": True}
GRANITE = {
    **SIZES,
    "shared_intermediate_size": 37,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 0.6,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_chunk_size": 32,
}


def remember_long(model):
    """Spreads the decays, so that some state outlasts a prefill chunk."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-6, 0.5, parameter.numel()).view(parameter.shape))


def with_experts(model):
    remember_long(model)
    model.set_experts_implementation("eager")  # torch's grouped matmul refuses odd sizes


def as_published(folder):
    """Granite 4's own configs have the older layer names, and an infinity that is not strictly JSON."""
    config = json.loads((folder / "config.json").read_text())
    changes = {"layer_types": GRANITE["layer_types"], "time_step_limit": [0.0, float("inf")]}
    (folder / "config.json").write_text(json.dumps({**config, **changes}))


CASES = [
    Case(
        "mamba",
        {**BACKBONE, "expand": 3, "state_size": 7, "conv_kernel": 3, "time_step_rank": 5, "use_conv_bias": False},
        adjust=remember_long,
        refused={
            "rms_norm": {"rms_norm": False},
            "hidden_act": {"hidden_act": "gelu"},
            "size 600": {"state_size": 600},
        },
    ),
    Case(
        "mamba2",
        {
            **BACKBONE,
            "num_heads": 4,
            "head_dim": 21,
            "state_size": 19,
            "n_groups": 2,
            "conv_kernel": 5,
            "chunk_size": 32,
            "time_step_limit": [0.3, 1.5],
        },
        adjust=remember_long,
        refused={"3 groups": {"n_groups": 3}, "time_step_limit": {"time_step_limit": [1.0, 0.5]}},
    ),
    Case(
        "granitemoehybrid",
        {
            **GRANITE,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "position_embedding_type": "nope",
            "mamba_expand": 8,
            "mamba_n_heads": 7,  # of 48 columns, which fill whole vectors as in real models
            "mamba_d_state": 24,
        },
        adjust=with_experts,
        rewrite=as_published,
        refused={"position_embedding_type": {"position_embedding_type": "alibi"}},
    ),
    Case(
        "granitemoehybrid",
        {
            **GRANITE,
            "num_local_experts": 0,
            "position_embedding_type": "rope",
            "attention_bias": True,
            "tie_word_embeddings": True,
            "mamba_n_heads": 6,
            "mamba_n_groups": 3,
            "mamba_d_state": 9,
            "mamba_d_conv": 2,
            "mamba_conv_bias": False,
            "mamba_proj_bias": True,
        },
        variant="dense",
        adjust=remember_long,
    ),
]
