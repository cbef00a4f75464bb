"""Qwen3.5-MoE's text model: Qwen3.5 with routed experts and a gated shared one in every layer."""

from typing import Any

from gorgon.compiler.layers.decoder import Block, Decoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.qwen2_moe import qwen_experts
from gorgon.compiler.models.qwen3_5_text import Qwen35


class Qwen35Moe(Qwen35):
    def mlp(self, index: int, weights: WeightScope) -> Block:
        width = self.config.shared_expert_intermediate_size
        return qwen_experts(self.config, weights, renormalize=True, shared_width=width)


def build(config: Any, store: WeightScope) -> Decoder:
    # A text model that was cut out of the multimodal one often keeps its names.
    return Qwen35Moe.build(config, store.also("model.", "model.language_model."))
