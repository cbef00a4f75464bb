"""Model families: one module per `model_type`, each with a `build(config, store)` that assembles shared layers.

Another package can add a family, or replace one, through the entry points of `gorgon.compiler.plugins`.
"""

import importlib
import json
import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gorgon.checkpoints.config_numbers import check_numbers
from gorgon.checkpoints.mlc.config import ROUNDED_KEY
from gorgon.compiler import plugins
from gorgon.errors import GorgonError
from gorgon.support.files import one_line

if TYPE_CHECKING:
    from gorgon.compiler.layers.decoder import Decoder
    from gorgon.compiler.layers.encoder import Encoder
    from gorgon.compiler.layers.weights import WeightScope

_HYPHENATED = {"xlm_roberta": "xlm-roberta"}  # the families whose names no module can have
FAMILIES = tuple(_HYPHENATED.get(module.name, module.name) for module in pkgutil.iter_modules(__path__))

_READ_AS = {"mimo": "qwen2", "phi3_v": "phi3"}  # families that transformers knows under another name only


def check_family(config: dict[str, Any], name: str) -> None:
    """Checks what needs neither transformers nor TVM: that the family is known, and that the numbers are sound."""
    known = list(dict.fromkeys([*FAMILIES, *plugins.registered(plugins.FAMILIES)]))
    if config.get("model_type") not in known:
        raise GorgonError(
            f"{name} has the unknown architecture {config.get('model_type')!r}; Gorgon supports {', '.join(known)}"
        )
    check_numbers(config, f"the config.json of {name}")


def with_defaults(config: dict[str, Any]) -> Any:
    """Returns the config as transformers reads it, with the family's defaults. This runs no code of the checkpoint."""
    from transformers import CONFIG_MAPPING

    _builder(config)  # another package's family may register its config class when it is imported
    model_type = _READ_AS.get(config["model_type"], config["model_type"])
    own_class = _own_config_class(model_type)
    if not own_class and model_type not in CONFIG_MAPPING:
        raise GorgonError(
            f"transformers has no config class for {model_type!r}; "
            "upgrade it, or call AutoConfig.register in the package that adds the family"
        )
    try:
        fields = json.loads(json.dumps(config), object_hook=_special_float)
        return (own_class or CONFIG_MAPPING[model_type]).from_dict({**fields, "model_type": model_type})
    except Exception as error:  # its validators raise many types
        raise GorgonError(f"config.json is not valid: {one_line(error)}; correct it or download it again") from error


def mixed_layers(config: dict[str, Any]) -> int:
    """Returns the model's `WeightScope.mixed_layers`. More bits cannot improve a checkpoint that had only four."""
    return 0 if config.get(ROUNDED_KEY) else with_defaults(config).get_text_config().num_hidden_layers


def build_model(config: dict[str, Any], store: "WeightScope") -> "Decoder | Encoder":
    settings = with_defaults(config)
    if not all(getattr(part, "is_causal", True) for part in (settings, settings.get_text_config())):
        raise GorgonError("config.json turns is_causal off, so tokens see later ones; give a model that generates text")
    return _builder(config)(settings, store)


def _builder(config: dict[str, Any]) -> Callable[[Any, "WeightScope"], "Decoder | Encoder"]:
    check_family(config, "the model")
    if entry_point := plugins.registered(plugins.FAMILIES).get(config["model_type"]):
        return plugins.load(entry_point)
    return _module(config["model_type"]).build


def _module(model_type: str) -> Any:
    return importlib.import_module(f"{__name__}.{model_type.replace('-', '_')}")


def _own_config_class(model_type: str) -> Any:
    """Returns the `Config` that a family's module has if transformers lacks the family, or else None."""
    module = _module(model_type) if model_type in FAMILIES else None
    return getattr(module, "Config", None)


def _special_float(fields: dict[str, Any]) -> Any:
    """transformers saves an infinity as {"__float__": "Infinity"}."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields
