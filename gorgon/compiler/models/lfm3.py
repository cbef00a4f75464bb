"""LFM3: longer convolutions, sliding windows, a gate for each attention head, and norms on both sides of each block."""

from dataclasses import replace

from gorgon.compiler.layers.assembly import FULL, SLIDING
from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.basic import Linear
from gorgon.compiler.layers.decoder import Chain, DecoderLayer
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.lfm2 import CONVOLUTION, Lfm

_GATE_NAMES = ("gate_proj.weight", "g_proj.weight")  # as published, and as transformers' module has it


class Lfm3(Lfm):
    layer_kinds = (FULL, SLIDING, CONVOLUTION)
    head_norms = True

    def layer(self, index: int, weights: WeightScope) -> DecoderLayer:
        layer = super().layer(index, weights)
        if not self.config.use_sandwich_norm:
            return layer
        return replace(
            layer,
            mixer=Chain([layer.mixer, self.norm(weights, "post_operator_norm")]),
            mlp=Chain([layer.mlp, self.norm(weights, "post_ffn_norm")]),
        )

    def attention(self, index: int, weights: WeightScope) -> Attention:
        block = super().attention(index, weights)
        if not self.config.use_attention_gate:
            return block
        source = weights.source((block.cache.shape.heads, self.hidden), *_GATE_NAMES)
        return replace(block, head_gates=Linear(weights.join(_GATE_NAMES[0], [source], self.hidden)))


build = Lfm3.build
