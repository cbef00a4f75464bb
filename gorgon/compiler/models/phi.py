"""Phi-1, Phi-1.5 and Phi-2: attention and a plain MLP in parallel, LayerNorm, partial rotation and biases."""

from dataclasses import replace

from gorgon.compiler.layers.assembly import Assembly
from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.basic import Embedding, LayerNorm, Linear, Mlp, activation_of
from gorgon.compiler.layers.decoder import Block, Decoder, ParallelLayer
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError


class Phi(Assembly):
    partial_rotary = True
    final_norm_name = "model.final_layernorm"

    def decoder(self) -> Decoder:
        if self.config.qk_layernorm:
            raise GorgonError("config.json sets qk_layernorm, which Gorgon lacks; give a Phi model without it")
        return super().decoder()

    def vocabulary(self, weights: WeightScope) -> tuple[Embedding, Linear]:
        embedding, output = super().vocabulary(weights)
        return embedding, replace(output, bias=weights.vector({"lm_head.bias": self.config.vocab_size}))

    def layers(self) -> list[Block]:
        return [self._parallel_layer(index) for index in range(len(self.layer_types))]

    def _parallel_layer(self, index: int) -> ParallelLayer:
        weights = self.layer_weights(index)
        return ParallelLayer(
            self.norm(weights, "input_layernorm"), self.mixer(index, weights), self.mlp(index, weights)
        )

    def norm(self, weights: WeightScope, name: str) -> Block:
        return LayerNorm.declare(weights, name, self.hidden, self.config.layer_norm_eps)

    def attention(self, index: int, weights: WeightScope) -> Attention:
        cache, place = self.kv_cache(index)
        queries = cache.shape.query_width
        keys = cache.shape.kv_width
        qkv = Linear.declare(weights, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, self.hidden, bias=True)
        output = Linear.declare(weights, {"dense": self.hidden}, queries, bias=True)
        return Attention(qkv, output, cache, place)

    def mlp(self, index: int, weights: WeightScope) -> Block:
        width = self.config.intermediate_size
        return Mlp(
            Linear.declare(weights, {"mlp.fc1": width}, self.hidden, bias=True),
            Linear.declare(weights, {"mlp.fc2": self.hidden}, width, bias=True),
            activation_of(self.config.hidden_act, gated=False),
        )


build = Phi.build
