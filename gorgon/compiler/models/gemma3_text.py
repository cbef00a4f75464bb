"""Gemma 3: Gemma 2 with norms over the heads, and a RoPE for each type of layer."""

from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.models.gemma2 import Gemma2
from gorgon.errors import GorgonError


class Gemma3(Gemma2):
    head_norms = True

    def decoder(self) -> Decoder:
        if self.config.attn_logit_softcapping:  # transformers reads it and does not apply it
            raise GorgonError("config.json sets attn_logit_softcapping, which Gemma 3 does not use; set it to null")
        return super().decoder()


build = Gemma3.build
