"""Multimodal Qwen3.5-MoE, whose tower is Qwen3.5's."""

from typing import Any

from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.qwen3_5 import with_tower
from gorgon.compiler.models.qwen3_5_moe_text import Qwen35Moe


def build(config: Any, store: WeightScope) -> Decoder:
    return with_tower(config, Qwen35Moe.build(*text_part(config, store)))
