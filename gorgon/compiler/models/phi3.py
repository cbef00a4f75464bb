"""Phi-3, Phi-3.5-mini and Phi-4: fused projections, partial rotation and longrope."""

from gorgon.compiler.layers.assembly import FULL, SLIDING, Assembly
from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.basic import GatedMlp, Linear, activation_of
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.weights import WeightScope


class Phi3(Assembly):
    layer_kinds = (FULL, SLIDING)
    partial_rotary = True

    def attention(self, index: int, weights: WeightScope) -> Attention:
        cache, place = self.kv_cache(index)
        queries = cache.shape.query_width
        qkv = Linear.declare(weights, {"qkv_proj": queries + 2 * cache.shape.kv_width}, self.hidden)
        return Attention(qkv, Linear.declare(weights, {"o_proj": self.hidden}, queries), cache, place)

    def mlp(self, index: int, weights: WeightScope) -> Block:
        width = self.config.intermediate_size
        return GatedMlp(
            Linear.declare(weights, {"mlp.gate_up_proj": 2 * width}, self.hidden, gated=True),
            Linear.declare(weights, {"mlp.down_proj": self.hidden}, width),
            activation_of(self.config.hidden_act, gated=True),
        )


build = Phi3.build
