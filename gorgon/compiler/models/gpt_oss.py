"""gpt-oss: attention with sinks, in sliding and full layers, and biased experts with a clamped SwiGLU."""

from dataclasses import replace

from gorgon.compiler.layers.assembly import FULL, SLIDING, Assembly
from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.decoder import Block
from gorgon.compiler.layers.moe import ExpertNames, Experts
from gorgon.compiler.layers.weights import WeightScope
from gorgon.tir_kernels.ops.activations import ClampedSwiglu

_NAMES = ExpertNames(router=("mlp.router.weight",), separate=(), alternating=True)


class GptOss(Assembly):
    layer_kinds = (FULL, SLIDING)

    def attention(self, index: int, weights: WeightScope) -> Attention:
        sinks = weights.vector({"sinks": self.config.num_attention_heads})
        return replace(super().attention(index, weights), sinks=sinks)

    def mlp(self, index: int, weights: WeightScope) -> Block:
        config = self.config
        return Experts.declare(
            weights.transposed(),
            _NAMES,
            count=config.num_local_experts,
            chosen=config.num_experts_per_tok,
            hidden=self.hidden,
            width=config.intermediate_size,
            activation=ClampedSwiglu(float(config.swiglu_alpha), float(config.swiglu_limit)),
            bias=True,
        )


build = GptOss.build
