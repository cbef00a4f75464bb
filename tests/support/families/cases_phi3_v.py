"""Phi-3 vision, which is transformers' Phi-3 with the reference tower."""

from tests.support import phi3_vision, vision
from tests.support.families.case import SIZES, Case
from tests.support.families.cases_dense import LONGROPE, without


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
        # The factor that follows from so short a context would make rounding to float16 move some rows by 5%.
        "rope_parameters": {**without(LONGROPE, "partial_rotary_factor"), "attention_factor": 1.1},
        **vision.PHI3_V.config,
    },
    "vision",
    adjust=phi3_vision.add_images,
    rewrite=as_published,
)
CASES = [PHI3_V]
