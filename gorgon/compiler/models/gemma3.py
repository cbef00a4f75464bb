"""The text model inside a multimodal Gemma 3 checkpoint."""

from typing import Any

from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.gemma3_text import Gemma3
from gorgon.errors import GorgonError


def build(config: Any, store: WeightScope) -> Decoder:
    if config.text_config.final_logit_softcapping:  # transformers applies it only outside this wrapper
        raise GorgonError("config.json sets final_logit_softcapping, which Gemma 3 does not use here; set it to null")
    return Gemma3.build(*text_part(config, store))
