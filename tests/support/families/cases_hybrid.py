"""The LFM families and Nemotron-H."""

import json

from tests.support.families.case import SIZES, Case

LFM = {
    **{name: size for name, size in SIZES.items() if name != "rms_norm_eps"},
    "norm_eps": 0.01,
    "conv_bias": True,
    "conv_L_cache": 4,
    "layer_types": ["conv", "full_attention", "conv"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


def respell(folder, dropped, **added):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps(kept | added))


def as_first_lfm2(folder):
    """The first LFM2 checkpoints have names of their own for these."""
    dropped = ("layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters")
    respell(folder, dropped, full_attn_idxs=[1], block_ff_dim=53, tie_embedding=False, rope_theta=500.0)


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
]
