"""Granite MoE: Granite with a mixture of experts, weighted by the softmax of the chosen logits."""

from typing import Any

from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.moe import ExpertNames, Experts
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.granite import Granite

_NAMES = ExpertNames(
    router=("router.layer.weight", "router.weight"),
    packed_gate_up=("input_linear.weight", "experts.gate_up_proj"),
    packed_down=("output_linear.weight", "experts.down_proj"),
    separate=(),
)


def granite_experts(config: Any, weights: WeightScope, shared: Block | None = None) -> Experts:
    return Experts.declare(
        weights.within("block_sparse_moe."),
        _NAMES,
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
        hidden=config.hidden_size,
        width=config.intermediate_size,
        activation=config.hidden_act,
        shared=shared,
    )


class GraniteMoe(Granite):
    def mlp(self, index: int, weights: WeightScope) -> Block:
        return granite_experts(self.config, weights)


build = GraniteMoe.build
