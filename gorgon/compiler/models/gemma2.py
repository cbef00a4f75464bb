"""Gemma 2: norms on both sides of each block, soft-capped scores and logits, and alternating sliding windows."""

from dataclasses import replace

from gorgon.compiler.layers.assembly import FULL, SLIDING, Assembly
from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.basic import GatedMlp
from gorgon.compiler.layers.decoder import Block, Chain, Decoder, DecoderLayer
from gorgon.compiler.layers.weights import WeightScope
from gorgon.errors import GorgonError


class Gemma2(Assembly):
    layer_kinds = (FULL, SLIDING)
    norm_offset = 1.0

    def decoder(self) -> Decoder:
        if self.config.use_bidirectional_attention:
            raise GorgonError("config.json sets use_bidirectional_attention; give a model that generates text")
        return replace(
            super().decoder(), embedding_scale=self.hidden**0.5, logit_cap=self.config.final_logit_softcapping
        )

    def layer(self, index: int, weights: WeightScope) -> DecoderLayer:
        return DecoderLayer(
            self.norm(weights, "input_layernorm"),
            Chain([self.mixer(index, weights), self.norm(weights, "post_attention_layernorm")]),
            self.norm(weights, "pre_feedforward_layernorm"),
            Chain([self.mlp(index, weights), self.norm(weights, "post_feedforward_layernorm")]),
        )

    def attention(self, index: int, weights: WeightScope) -> Attention:
        scale = self.config.query_pre_attn_scalar**-0.5
        return replace(super().attention(index, weights), scale=scale, cap=self.config.attn_logit_softcapping)

    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        return GatedMlp.declare(weights.within("mlp."), self.hidden, config.intermediate_size, config.hidden_activation)


build = Gemma2.build
