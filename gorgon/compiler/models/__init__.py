"""Model families: one module per `model_type`, each with a `build(config, store)` that assembles shared layers."""

import copy
import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from gorgon.errors import GorgonError
from gorgon.files import one_line

if TYPE_CHECKING:
    from gorgon.compiler.layers.decoder import Decoder
    from gorgon.compiler.layers.weights import Store

FAMILIES = tuple(module.name for module in pkgutil.iter_modules(__path__))


def check_family(config: dict[str, Any], name: str) -> None:
    if config.get("model_type") not in FAMILIES:
        raise GorgonError(
            f"{name} has the unknown architecture {config.get('model_type')!r}; Gorgon supports {', '.join(FAMILIES)}"
        )


def with_defaults(config: dict[str, Any]) -> Any:
    """The config as transformers reads it, which fills in the family's defaults. Runs no code of the checkpoint."""
    from transformers import CONFIG_MAPPING

    try:
        return CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))
    except Exception as error:  # its validators raise many types
        raise GorgonError(f"config.json is not valid: {one_line(error)}; correct it or download it again") from error


def build_model(config: dict[str, Any], store: "Store") -> "Decoder":
    check_family(config, "the model")
    family = importlib.import_module(f"{__name__}.{config['model_type']}")
    return family.build(with_defaults(config), store)
