"""The text model inside a multimodal Qwen3.5-MoE checkpoint."""

from typing import Any

from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.qwen3_5_moe_text import Qwen35Moe


def build(config: Any, store: WeightScope) -> Decoder:
    return Qwen35Moe.build(*text_part(config, store))
