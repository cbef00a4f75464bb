"""Follows sentence-transformers' modules.json: the transformer, then pooling, dense layers and normalising."""

import json
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, get_args

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.embedder_files import MODULES_FILE
from gorgon.checkpoints.embedders.heads import read_dense, with_logit_score
from gorgon.checkpoints.embedders.settings import Settings
from gorgon.errors import GorgonError
from gorgon.formats.embedder import EmbedderSpec, HeadActivation, PoolingMode
from gorgon.support.files import one_line, read_json, read_text

_KINDS = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout", "LogitScore")
# Older files have a flag for each mode. The results are joined in this order.
_POOLING_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, HeadActivation] = {
    "torch.nn.modules.linear.Identity": "identity",
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
}
_POOLED_FEATURES = (None, "sentence_embedding", "scores")  # any other is one for each token


@dataclass(frozen=True)
class Module:
    kind: str
    folder: Path

    def settings(self) -> Settings:
        path = self.folder / "config.json"
        return Settings(read_json(path), str(path))


def read_modules(folder: Path) -> list[Module]:
    """Returns the modules after the transformer."""
    path = folder / MODULES_FILE
    try:
        listed = [(str(entry["type"]), PurePosixPath(entry["path"])) for entry in json.loads(read_text(path))]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise GorgonError(f"{path} is not a list of modules with a type and a path; download it again") from error
    modules = []
    for name, place in listed:
        kind = name.rpartition(".")[2]
        if not name.startswith("sentence_transformers.") or kind not in _KINDS:
            raise GorgonError(
                f"{path} lists the module {one_line(name, 100)}, and Gorgon has only {', '.join(_KINDS)}; "
                "choose another model"
            )
        if place.is_absolute() or ".." in place.parts or "\0" in str(place):
            raise GorgonError(f"{path} points outside its folder, at {str(place)!r}; get the model from a sound source")
        modules.append(Module(kind, folder / place))
    if modules[:1] != [Module("Transformer", folder)]:
        raise GorgonError(f"{path} does not start with the Transformer in its own folder; save the model again")
    return modules[1:]


def with_module(spec: EmbedderSpec, module: Module, checkpoint: Checkpoint) -> EmbedderSpec:
    """Returns the spec with one more step."""
    is_pooled = bool(spec.pooling)
    match module.kind:
        case "Dropout":
            return spec
        case "Pooling" if not is_pooled:
            return _with_pooling(spec, module.settings())
        case "LogitScore" if not is_pooled:
            return with_logit_score(spec, checkpoint, module.settings())
        case "Dense" if is_pooled and not spec.normalize:
            return _with_dense(spec, module)
        case "Normalize" if is_pooled:
            _check_features(Settings.optional(module.folder, "config.json"))
            return replace(spec, normalize=True)
    raise GorgonError(
        f"{MODULES_FILE} of {checkpoint.name} has a {module.kind} out of the order Transformer, Pooling, Dense, "
        "Normalize; choose a model that gives one vector for a text"
    )


def _with_pooling(spec: EmbedderSpec, settings: Settings) -> EmbedderSpec:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag, bool)]
    named = settings.fields.get("pooling_mode") or flagged or "mean"
    modes: list[Any] = named if isinstance(named, list) else [named]
    if not all(mode in get_args(PoolingMode) for mode in modes):
        raise settings.refusal("pooling_mode")
    return replace(spec, pooling=tuple(modes), include_prompt=settings.get("include_prompt", bool, True))


def _with_dense(spec: EmbedderSpec, module: Module) -> EmbedderSpec:
    settings = module.settings()
    _check_features(settings)
    if settings.get("use_residual", bool):
        raise settings.refusal("use_residual")
    activation = _ACTIVATIONS.get(settings.get("activation_function", str, "torch.nn.modules.activation.Tanh"))
    if activation is None:
        raise settings.refusal("activation_function")
    weights = Checkpoint(str(module.folder), module.folder)
    layer = read_dense(weights, "linear", settings.count("out_features") or spec.width, spec.width, activation)
    return replace(spec, head=(*spec.head, layer))


def _check_features(settings: Settings) -> None:
    for key in ("module_input_name", "module_output_name"):
        if settings.fields.get(key) not in _POOLED_FEATURES:
            raise settings.refusal(key)
