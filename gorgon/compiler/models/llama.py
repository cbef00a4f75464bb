"""Llama 2 and 3, SmolLM, TinyLlama and their kin."""

from gorgon.compiler.layers.assembly import Assembly
from gorgon.compiler.layers.basic import GatedMlp
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import WeightScope


class Llama(Assembly):
    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        return GatedMlp.declare(
            weights.within("mlp."), self.hidden, config.intermediate_size, config.hidden_act, config.mlp_bias
        )


build = Llama.build
