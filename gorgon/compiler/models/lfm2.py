"""LFM2 and LFM2.5: gated short convolutions, with attention in a few layers."""

from functools import cached_property

from gorgon.compiler.layers.assembly import FULL, Assembly
from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.basic import GatedMlp, Linear, RmsNorm
from gorgon.compiler.layers.decoder import Block, Cache, DecoderLayer
from gorgon.compiler.layers.short_convolution import ShortConvolution
from gorgon.compiler.layers.weights import WeightScope
from gorgon.support.arithmetic import round_up

CONVOLUTION = "conv"


class Lfm(Assembly):
    """What all generations of LFM share."""

    final_norm_name = "model.embedding_norm"

    def layer(self, index: int, weights: WeightScope) -> DecoderLayer:
        return DecoderLayer(
            self.norm(weights, "operator_norm"),
            self.mixer(index, weights),
            self.norm(weights, "ffn_norm"),
            self.mlp(index, weights),
        )

    def rms_norm(self, weights: WeightScope, name: str, size: int) -> RmsNorm:
        return RmsNorm.declare(weights, name, size, self.config.norm_eps)

    def mixer(self, index: int, weights: WeightScope) -> Block:
        return self._convolutions.get(index) or super().mixer(index, weights)

    def mlp(self, index: int, weights: WeightScope) -> Block:
        own = weights.within("feed_forward.")
        width = self.mlp_width()
        gate_up = Linear.declare(own, {"w1": width, "w3": width}, self.hidden, gated=True)
        return GatedMlp(gate_up, Linear.declare(own, {"w2": self.hidden}, width))

    def mlp_width(self) -> int:
        return self.config.intermediate_size

    def caches(self) -> list[Cache]:
        return [*super().caches(), *self._convolutions.values()]

    @cached_property
    def _convolutions(self) -> dict[int, ShortConvolution]:
        taps = self.config.conv_L_cache
        bias = self.config.conv_bias
        return {
            index: ShortConvolution.declare(self.layer_weights(index).within("conv."), self.hidden, taps, bias)
            for index, kind in enumerate(self.layer_types)
            if kind == CONVOLUTION
        }


class Lfm2(Lfm):
    layer_kinds = (FULL, CONVOLUTION)

    def attention(self, index: int, weights: WeightScope) -> Attention:
        cache, place = self.kv_cache(index)
        queries = cache.shape.query_width
        keys = cache.shape.kv_width
        qkv = Linear.declare(weights, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, self.hidden)
        output = Linear.declare(weights, {"out_proj": self.hidden}, queries)
        query_norm = self.rms_norm(weights, "q_layernorm", cache.shape.head_size)
        key_norm = self.rms_norm(weights, "k_layernorm", cache.shape.head_size)
        return Attention(qkv, output, cache, place, (query_norm, key_norm))


class DenseLfm2(Lfm2):
    def mlp_width(self) -> int:
        """The config may give the width of a plain MLP, which a gated one of as many weights has two thirds of."""
        config = self.config
        if not config.block_auto_adjust_ff_dim:
            return config.intermediate_size
        width = 2 * config.intermediate_size // 3
        return round_up(int(config.block_ffn_dim_multiplier * width), config.block_multiple_of)


build = DenseLfm2.build
