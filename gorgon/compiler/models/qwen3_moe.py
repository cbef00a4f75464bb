"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.qwen2_moe import has_experts, qwen_experts
from gorgon.compiler.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    def mlp(self, index: int, weights: WeightScope) -> Block:
        if not has_experts(self.config, index):
            return super().mlp(index, weights)
        return qwen_experts(self.config, weights, self.config.norm_topk_prob)


build = Qwen3Moe.build
