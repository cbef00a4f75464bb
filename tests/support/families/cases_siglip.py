"""The families whose vision tower is SigLIP."""

from transformers import AutoModelForImageTextToText

from tests.support.families.case import SIZES, Case

# Its 12 by 12 patches are more than a block of keys.
SIGLIP = {
    "hidden_size": 45,
    "intermediate_size": 51,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 36,
    "patch_size": 3,
    "layer_norm_eps": 0.01,
}
_IDEFICS3 = {
    "text_config": {**SIZES, "model_type": "llama"},
    "vision_config": SIGLIP,
    "scale_factor": 3,
    "image_token_id": SIZES["vocab_size"] - 1,
    "pad_token_id": None,
}
IDEFICS3 = Case(
    "idefics3",
    _IDEFICS3,
    auto_class=AutoModelForImageTextToText,
    refused={"qwen2": {"text_config": {**SIZES, "model_type": "qwen2"}}},
)
SMOLVLM = Case(
    "smolvlm",
    {**_IDEFICS3, "vision_config": {**SIGLIP, "hidden_act": "gelu"}, "scale_factor": 2},
    auto_class=AutoModelForImageTextToText,
)

CASES = [IDEFICS3, SMOLVLM]
