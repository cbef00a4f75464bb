"""The families whose vision tower is SigLIP."""

from transformers import AutoModelForImageTextToText

from tests.support import vision
from tests.support.families.case import SIZES, Case

_IDEFICS3 = {"text_config": {**SIZES, "model_type": "llama"}, **vision.IDEFICS3.config}
IDEFICS3 = Case(
    "idefics3",
    _IDEFICS3,
    rewrite=vision.IDEFICS3.save,
    auto_class=AutoModelForImageTextToText,
    refused={"qwen2": {"text_config": {**SIZES, "model_type": "qwen2"}}},
)
SMOLVLM = Case(
    "smolvlm",
    {**_IDEFICS3, "vision_config": {**vision.SIGLIP, "hidden_act": "gelu"}},
    rewrite=vision.IDEFICS3.save,
    auto_class=AutoModelForImageTextToText,
)

CASES = [IDEFICS3, SMOLVLM]
