"""GPT-2: learned positions, LayerNorm, a plain MLP, and matrices stored as [inputs, outputs]."""

from dataclasses import replace
from typing import Any

from gorgon.compiler.layers.assembly import Assembly
from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.basic import Embedding, LayerNorm, Linear, Mlp, activation_of
from gorgon.compiler.layers.decoder import Block, Decoder, DecoderLayer
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError


class Gpt2(Assembly):
    layer_prefix = "transformer.h.{}."
    embedding_name = "transformer.wte"
    final_norm_name = "transformer.ln_f"

    def decoder(self) -> Decoder:
        if self.config.add_cross_attention:
            raise GorgonError("config.json sets add_cross_attention, which needs an encoder; give a plain GPT-2")
        positions = Embedding.declare(
            self.store.unquantized(), (self.config.n_positions, self.hidden), "transformer.wpe"
        )
        return replace(super().decoder(), positions=positions)

    def vocabulary(self, weights: WeightScope) -> tuple[Embedding, Linear]:
        # A few elements of the last hidden state are hundreds of times the rest, which int8 inputs would lose.
        return super().vocabulary(weights.unquantized() if weights.quantization == "q8" else weights)

    def layer(self, index: int, weights: WeightScope) -> DecoderLayer:
        matrices = weights.transposed()
        return DecoderLayer(
            self.norm(weights, "ln_1"),
            self.attention(index, matrices.within("attn.")),
            self.norm(weights, "ln_2"),
            self.mlp(index, matrices),
        )

    def norm(self, weights: WeightScope, name: str) -> Block:
        return LayerNorm.declare(weights, name, self.hidden, self.config.layer_norm_epsilon)

    def rope(self, layer_type: str) -> None:
        return None

    def attention(self, index: int, weights: WeightScope) -> Attention:
        cache, place = self.kv_cache(index)
        size = cache.shape.query_width
        scale = cache.shape.head_size**-0.5 if self.config.scale_attn_weights else 1.0
        if self.config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        qkv = Linear.declare(weights, {"c_attn": 3 * size}, self.hidden, bias=True)
        output = Linear.declare(weights, {"c_proj": self.hidden}, size, bias=True)
        return Attention(qkv, output, cache, place, scale=scale)

    def mlp(self, index: int, weights: WeightScope) -> Block:
        width = self.config.n_inner or 4 * self.hidden
        return Mlp(
            Linear.declare(weights, {"mlp.c_fc": width}, self.hidden, bias=True),
            Linear.declare(weights, {"mlp.c_proj": self.hidden}, width, bias=True),
            activation_of(self.config.activation_function, gated=False),
        )


def build(config: Any, store: WeightScope) -> Decoder:
    return Gpt2.build(config, store.also("transformer.", ""))
