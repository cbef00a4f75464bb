"""Phi-3 vision, which is transformers' Phi-3 with the reference tower."""

from tests.support import phi3_vision, vision
from tests.support.families.case import SIZES, Case
from tests.support.families.cases_dense import LONGROPE, without


def adjust(model):
    """LongRoPE triples the scores after so short a context, and rounding to float16 would then move some rows by 5%."""
    for layer in model.model.layers:
        layer.self_attn.qkv_proj.weight *= 0.6
    phi3_vision.add_images(model)


def as_published(folder):
    vision.PHI3_V.save(folder)
    phi3_vision.publish_config(folder)


PHI3_V = Case(
    "phi3",
    {
        **without(SIZES, "head_dim"),
        "hidden_size": 54,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "original_max_position_embeddings": 8,  # so that transformers takes the long factors for every prompt
        "rope_parameters": without(LONGROPE, "partial_rotary_factor"),
        **vision.PHI3_V.config,
    },
    "vision",
    adjust=adjust,
    rewrite=as_published,
)
CASES = [PHI3_V]
