"""The options of adapter_config.json that decide the merged weights."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gorgon.errors import GorgonError
from gorgon.support.checks import check_number
from gorgon.support.files import one_line

_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 8
MERGE_WITH_PEFT = "merge it with peft's merge_and_unload, and give the merged model"
# With any of these, a layer computes something other than a sum of matrices, or has tensors of its own.
_REFUSED_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "use_bdlora",
    "use_qalora",
)
# These subtract the adapter's first value from the base, so the saved adapter alone is not the change.
_BASE_CHANGING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_CLASSIFYING_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_FIRST_WITH_EXPERTS_BY_OUTPUT = (0, 19)  # of peft, which before it took a stack's last axis for the outputs


@dataclass(frozen=True)
class Settings:
    rank: int
    alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    use_rslora: bool
    use_dora: bool
    modules_to_save: list[str]
    target_parameters: list[str]
    token_indices: dict[str, list[int]]  # by the end of a module's name, or by "" for the embedding
    keeps_tie: bool
    experts_by_output: bool

    @classmethod
    def read(cls, path: Path, config: dict[str, Any]) -> Self:
        _refuse_unsupported(path, config)
        try:
            indices = config.get("trainable_token_indices") or {}
            version = tuple(map(int, re.findall(r"\d+", config.get("peft_version") or "")[:3]))
            return cls(
                rank=check_number("r", config.get("r", _DEFAULT_RANK), int, 1),
                alpha=check_number("lora_alpha", config.get("lora_alpha", _DEFAULT_ALPHA), float, 0),
                rank_pattern=_pattern(config, "rank_pattern", int, 1),
                alpha_pattern=_pattern(config, "alpha_pattern", float, 0),
                use_rslora=bool(config.get("use_rslora")),
                use_dora=bool(config.get("use_dora")),
                modules_to_save=_names(config, "modules_to_save"),
                target_parameters=_names(config, "target_parameters"),
                token_indices={
                    module: [check_number("a trainable token's index", token, int, 0) for token in tokens]
                    for module, tokens in (indices if isinstance(indices, dict) else {"": indices}).items()
                },
                keeps_tie=bool(config.get("ensure_weight_tying")),
                experts_by_output=version >= _FIRST_WITH_EXPERTS_BY_OUTPUT,
            )
        except GorgonError as error:
            raise GorgonError(f"{path}: {error}") from None
        except (AttributeError, TypeError, re.error) as error:
            raise GorgonError(f"{path} is malformed ({one_line(error)}); correct it or download it again") from error

    def rank_of(self, module: str) -> int:
        return int(_matching(self.rank_pattern, module, self.rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _matching(self.alpha_pattern, module, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def saves_copy_of(self, module: str) -> bool:
        return module.endswith(tuple(self.modules_to_save))

    def tokens_of(self, module: str) -> list[int]:
        return self.token_indices.get(max(filter(module.endswith, self.token_indices), key=len, default=""), [])


def _refuse_unsupported(path: Path, config: dict[str, Any]) -> None:
    kind = config.get("peft_type")
    if kind is None:
        raise GorgonError(f"{path} has no peft_type, so peft did not save it; give a peft LoRA, or the merged model")
    if str(kind).upper() != "LORA":
        raise GorgonError(f"{path} has the peft_type {kind!r}, and Gorgon merges only LORA; {MERGE_WITH_PEFT}")
    if (task := config.get("task_type")) in _CLASSIFYING_TASKS:
        raise GorgonError(f"{path} has the task_type {task!r}, which writes no text; give an adapter for CAUSAL_LM")
    for option in _REFUSED_OPTIONS:
        if config.get(option):
            raise GorgonError(f"{path} sets {option}, which Gorgon cannot merge; give a plain LoRA, or a whole model")
    init = config.get("init_lora_weights")
    if isinstance(init, str) and init.lower().startswith(_BASE_CHANGING_INITS):
        raise GorgonError(f"{path} has init_lora_weights {init!r}, which changed the base's weights; {MERGE_WITH_PEFT}")


def _pattern(config: dict[str, Any], key: str, kind: type, lowest: int) -> dict[str, Any]:
    pattern = config.get(key) or {}
    for expression in pattern:
        _module_regex(expression)
    return {
        expression: check_number(f"{key}[{expression!r}]", pattern[expression], kind, lowest) for expression in pattern
    }


def _names(config: dict[str, Any], key: str) -> list[str]:
    names = config.get(key) or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise GorgonError(f"{key} is {one_line(repr(names))}; give a list of names")
    return names


def _module_regex(expression: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({expression})$")


def _matching(pattern: Mapping[str, float], module: str, default: float) -> float:
    """Returns the value of the first expression that matches the last parts of a module's name, as peft does."""
    return next((value for expression, value in pattern.items() if _module_regex(expression).match(module)), default)
