"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with routed experts and a gated shared one in some or all layers."""

from typing import Any

from gorgon.compiler.layers.basic import GatedMlp
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.moe import ExpertNames, Experts
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.qwen2 import Qwen2


def has_experts(config: Any, layer: int) -> bool:
    step = config.decoder_sparse_step
    return config.num_experts > 0 and layer not in config.mlp_only_layers and (layer + 1) % step == 0


def qwen_experts(config: Any, weights: WeightScope, renormalize: bool, shared_width: int = 0) -> Experts:
    """Returns a layer's routed experts, with a gated shared one if that has a width."""
    shared = None
    if shared_width:
        scope = weights.within("mlp.shared_expert.")
        shared = GatedMlp.declare(scope, config.hidden_size, shared_width, config.hidden_act)
    return Experts.declare(
        weights,
        ExpertNames(),
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
        hidden=config.hidden_size,
        width=config.moe_intermediate_size,
        activation=config.hidden_act,
        renormalize=renormalize,
        shared=shared,
        shared_gate="mlp.shared_expert_gate.weight" if shared else None,
    )


class Qwen2Moe(Qwen2):
    def attention_biases(self) -> tuple[bool, bool]:
        return self.config.qkv_bias, False

    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        if not has_experts(config, index):
            return super().mlp(index, weights)
        return qwen_experts(config, weights, config.norm_topk_prob, config.shared_expert_intermediate_size)


build = Qwen2Moe.build
