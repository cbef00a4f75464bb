"""SmolLM3: Llama with some layers that have no RoPE (NoPE)."""

from dataclasses import replace

from gorgon.compiler.layers.assembly import FULL, SLIDING
from gorgon.compiler.layers.attention import Attention
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.llama import Llama
from gorgon.errors import GorgonError


class SmolLm3(Llama):
    layer_kinds = (FULL, SLIDING)

    def attention(self, index: int, weights: WeightScope) -> Attention:
        rotates = self.config.no_rope_layers  # despite its name, 1 means that the layer has RoPE
        if index >= len(rotates):
            raise GorgonError(f"no_rope_layers in config.json has no entry for layer {index}; give one for each layer")
        return replace(super().attention(index, weights), rotates=bool(rotates[index]))


build = SmolLm3.build
