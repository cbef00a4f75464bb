"""Model families: one module per `model_type`, each with a `build(config, store)` that assembles shared layers."""

import importlib
import json
import pkgutil
from typing import TYPE_CHECKING, Any

from gorgon.errors import GorgonError
from gorgon.support.files import one_line

if TYPE_CHECKING:
    from gorgon.compiler.layers.decoder import Decoder
    from gorgon.compiler.layers.weights import Store

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))

_READ_AS = {"mimo": "qwen2"}  # families that transformers knows under another name only


def check_family(config: dict[str, Any], name: str) -> None:
    if config.get("model_type") not in FAMILIES:
        raise GorgonError(
            f"{name} has the unknown architecture {config.get('model_type')!r}; Gorgon supports {', '.join(FAMILIES)}"
        )


def with_defaults(config: dict[str, Any]) -> Any:
    """The config as transformers reads it, which fills in the family's defaults. Runs no code of the checkpoint."""
    from transformers import CONFIG_MAPPING

    try:
        fields = json.loads(json.dumps(config), object_hook=_special_float)
        model_type = _READ_AS.get(config["model_type"], config["model_type"])
        return CONFIG_MAPPING[model_type].from_dict({**fields, "model_type": model_type})
    except Exception as error:  # its validators raise many types
        raise GorgonError(f"config.json is not valid: {one_line(error)}; correct it or download it again") from error


def _special_float(fields: dict[str, Any]) -> Any:
    """transformers saves an infinity as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def build_model(config: dict[str, Any], store: "Store") -> "Decoder":
    check_family(config, "the model")
    family = importlib.import_module(f"{__name__}.{config['model_type']}")
    settings = with_defaults(config)
    if not all(getattr(part, "is_causal", True) for part in (settings, settings.get_text_config())):
        raise GorgonError("config.json turns is_causal off, so tokens see later ones; give a model that generates text")
    return family.build(settings, store)
