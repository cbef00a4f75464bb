"""gpt-oss, and the hybrids of Gated DeltaNet that have experts."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.families.case import SIZES
from tests.support.families.cases_dense import QWEN35, QWEN35_TEXT, ROPE, decay_slowly
from tests.support.families.cases_moe import MoeCase


def strong_sinks(model):
    """Spreads the sinks, so that some outweigh a few hundred cells."""
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.copy_(torch.linspace(-1, 6, len(parameter)))


def stack_experts(folder):
    """Saves the experts of each layer as two stacks, as Qwen3.5's own checkpoints do."""
    tensors = load_file(folder / "model.safetensors")
    for prefix in [name.removesuffix("0.up_proj.weight") for name in tensors if ".experts.0.up_proj." in name]:
        count = sum(name.startswith(prefix) for name in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{expert}.{part}_proj.weight") for expert in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}gate_up_proj": torch.cat([gate, up], 1), f"{prefix}down_proj": down}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


GPT_OSS = MoeCase(
    "gpt_oss",
    {
        **SIZES,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "sliding_window": 45,
        "swiglu_alpha": 1.3,
        "swiglu_limit": 1.5,
        "rope_parameters": {
            **ROPE,
            "rope_type": "yarn",
            "factor": 4.0,
            "beta_fast": 8.0,
            "beta_slow": 1.5,
            "truncate": False,
            "original_max_position_embeddings": 128,
        },
    },
    adjust=strong_sinks,
    refused={"swiglu_limit": {"swiglu_limit": 0.0}, "sliding_window None": {"sliding_window": None}},
)
EXPERTS = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
QWEN35_MOE_TEXT = {**QWEN35_TEXT, **EXPERTS, "shared_expert_intermediate_size": 45}


def as_published_qwen35(folder):
    stack_experts(folder)
    QWEN35.rewrite(folder)


QWEN35_MOE = MoeCase(
    "qwen3_5_moe",
    {**QWEN35.config, "text_config": QWEN35_MOE_TEXT},
    adjust=decay_slowly,
    rewrite=as_published_qwen35,
    auto_class=QWEN35.auto_class,
)
QWEN3_NEXT = MoeCase(
    "qwen3_next",
    {
        **{key: value for key, value in QWEN35_MOE_TEXT.items() if key != "mtp_num_hidden_layers"},
        "rope_parameters": {**ROPE, "partial_rotary_factor": 0.6},
        "norm_topk_prob": False,
        "mlp_only_layers": [2],
    },
    adjust=decay_slowly,
)
QWEN35_MOE_ALONE = MoeCase(
    "qwen3_5_moe_text",
    QWEN35_MOE_TEXT,
    adjust=decay_slowly,
    refused={"num_experts_per_tok 10": {"num_experts_per_tok": 10}},
)

CASES = [GPT_OSS, QWEN35_MOE, QWEN35_MOE_ALONE, QWEN3_NEXT]
