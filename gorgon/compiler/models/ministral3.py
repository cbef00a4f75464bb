"""Ministral 3: Mistral with queries that grow past the original context, as in Llama 4."""

from dataclasses import replace

from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.mistral import Mistral
from gorgon.errors import GorgonError
from gorgon.tir_kernels.ops.attention import QueryGrowth


class Ministral3(Mistral):
    def attention(self, index: int, weights: WeightScope) -> Attention:
        beta = self.config.rope_parameters.get("llama_4_scaling_beta")
        period = self.config.rope_parameters.get("original_max_position_embeddings")
        if beta and not period:
            raise GorgonError("config.json has llama_4_scaling_beta without original_max_position_embeddings; add it")
        return replace(super().attention(index, weights), growth=QueryGrowth(float(beta), period) if beta else None)


build = Ministral3.build
