"""StarCoder2: LayerNorm, a plain MLP and a sliding window."""

from gorgon.compiler.layers.assembly import FULL, SLIDING, Assembly
from gorgon.compiler.layers.basic import LayerNorm, Linear, Mlp, activation_of
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import WeightScope


class Starcoder2(Assembly):
    layer_kinds = (FULL, SLIDING)

    def norm(self, weights: WeightScope, name: str) -> Block:
        return LayerNorm.declare(weights, name, self.hidden, self.config.norm_epsilon)

    def attention_biases(self) -> tuple[bool, bool]:
        return self.config.use_bias, self.config.use_bias

    def mlp(self, index: int, weights: WeightScope) -> Block:
        width = self.config.intermediate_size
        bias = self.config.use_bias
        return Mlp(
            Linear.declare(weights, {"mlp.c_fc": width}, self.hidden, bias),
            Linear.declare(weights, {"mlp.c_proj": self.hidden}, width, bias),
            activation_of(self.config.hidden_act, gated=False),
        )


build = Starcoder2.build
