"""The text model inside a Gemma 4 checkpoint that embeds image patches and sound without towers."""

from typing import Any

from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models.gemma4_text import Gemma4


def build(config: Any, store: WeightScope) -> Decoder:
    return Gemma4.build(*text_part(config, store))
