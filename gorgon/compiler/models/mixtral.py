"""Mixtral: Mistral with a mixture of experts, whose weights are renormalised."""

from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.moe import ExpertNames, Experts
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.mistral import Mistral
from gorgon.formats.recipes import EXPERT

_NAMES = ExpertNames(
    router=("block_sparse_moe.gate.weight", "mlp.gate.weight"),
    separate=tuple(f"block_sparse_moe.experts.{EXPERT}.{part}.weight" for part in ("w1", "w3", "w2")),
)


class Mixtral(Mistral):
    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        return Experts.declare(
            weights,
            _NAMES,
            count=config.num_local_experts,
            chosen=config.num_experts_per_tok,
            hidden=self.hidden,
            width=config.intermediate_size,
            activation=config.hidden_act,
        )


build = Mixtral.build
