"""The text model inside a multimodal checkpoint of Ministral 3, or of Mistral Small 3.1 and later."""

from typing import Any

from gorgon.compiler.layers.assembly import text_part
from gorgon.compiler.layers.decoder import Decoder
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import ministral3, mistral
from gorgon.errors import GorgonError

_TEXT_MODELS = {"ministral3": ministral3.build, "mistral": mistral.build}


def build(config: Any, store: WeightScope) -> Decoder:
    if (kind := config.text_config.model_type) not in _TEXT_MODELS:
        raise GorgonError(f"config.json has a text_config of {kind!r}; Gorgon supports {', '.join(_TEXT_MODELS)} there")
    return _TEXT_MODELS[kind](*text_part(config, store))
