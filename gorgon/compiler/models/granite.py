"""Granite: Llama with multipliers on the embedding, the scores, the residual branches and the logits."""

from dataclasses import replace

from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.decoder import Decoder, DecoderLayer
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.llama import Llama


class Granite(Llama):
    def decoder(self) -> Decoder:
        config = self.config
        return replace(
            super().decoder(), embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
        )

    def layer(self, index: int, weights: WeightScope) -> DecoderLayer:
        return replace(super().layer(index, weights), residual_scale=float(self.config.residual_multiplier))

    def attention(self, index: int, weights: WeightScope) -> Attention:
        return replace(super().attention(index, weights), scale=self.config.attention_multiplier)


build = Granite.build
