"""LFM2 with a mixture of experts in all but its first layers. The router has sigmoid scores and a selection bias."""

from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.moe import ExpertNames, Experts, Routing
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.lfm2 import Lfm2
from gorgon.formats.recipes import EXPERT

_NAMES = ExpertNames(
    router=("gate.weight",),
    packed_gate_up=("experts.gate_up_proj",),
    packed_down=("experts.down_proj",),
    separate=tuple(f"experts.{EXPERT}.{part}.weight" for part in ("w1", "w3", "w2")),
)
_EPSILON = 1e-6  # added to the sum by which the weights are renormalised


class Lfm2Moe(Lfm2):
    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        if index < config.num_dense_layers:
            return super().mlp(index, weights)
        bias = "expert_bias" if config.use_expert_bias else None
        return Experts.declare(
            weights.within("feed_forward."),
            _NAMES,
            count=config.num_experts,
            chosen=config.num_experts_per_tok,
            hidden=self.hidden,
            width=config.moe_intermediate_size,
            activation="silu",
            renormalize=config.norm_topk_prob,
            routing=Routing(scale=config.routed_scaling_factor, sigmoid=True, selection_bias=bias, epsilon=_EPSILON),
        )


build = Lfm2Moe.build
