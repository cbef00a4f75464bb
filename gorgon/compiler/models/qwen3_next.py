"""Qwen3-Next: Qwen3.5's token mixers with packed projections, and Qwen2-MoE's experts."""

from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.qwen2_moe import has_experts, qwen_experts
from gorgon.compiler.models.qwen3_5_text import Qwen35


class Qwen3Next(Qwen35):
    packs_by_key_head = True

    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        if not has_experts(config, index):
            return super().mlp(index, weights)
        return qwen_experts(config, weights, config.norm_topk_prob, config.shared_expert_intermediate_size)


build = Qwen3Next.build
