"""Tells from a checkpoint's small files whether it embeds or reranks, and whether it generates."""

import contextlib
import os
from pathlib import Path
from typing import Any

from gorgon.checkpoints.adapters import AdaptedCheckpoint
from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.checkpoints.embedder_files import MODEL_SETTINGS_FILE, MODULES_FILE, POOLING_KEY, RANK, is_encoder
from gorgon.checkpoints.gguf.checkpoint import GgufCheckpoint
from gorgon.errors import GorgonError
from gorgon.formats.embedder import Task, Tasks
from gorgon.support.files import read_json

_TIED = "tie_word_embeddings"


def tasks_of(checkpoint: Checkpoint) -> Tasks:
    folder = settings_folder(checkpoint)
    task = _task_by_modules(folder) if has_modules(folder) else _task_by_config(checkpoint.config)
    return (task, "generate") if task != "generate" and _has_output_layer(checkpoint) else (task,)


def tasks_of_gguf(config: dict[str, Any]) -> Tasks:
    """Judges a file by its header. A decoder's has an output layer, or else a tied embedding."""
    task = _task_by_config(config)
    return (task,) if task == "generate" or is_encoder(config) else (task, "generate")


def library_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the config to compile. In a model that cannot generate, the embedding stands in for an output layer."""
    config = checkpoint.config
    return config if "generate" in tasks_of(checkpoint) else {**config, _TIED: True}


def settings_folder(checkpoint: Checkpoint) -> Path | None:
    """Returns where sentence-transformers' files would be. Those beside a GGUF may be another model's."""
    if isinstance(checkpoint, AdaptedCheckpoint) and not has_modules(checkpoint.folder):
        return settings_folder(checkpoint.base)
    return None if isinstance(checkpoint, GgufCheckpoint) else checkpoint.folder


def has_modules(folder: Path | None) -> bool:
    return folder is not None and os.path.lexists(folder / MODULES_FILE)


def optional_json(folder: Path | None, *names: str) -> dict[str, Any]:
    """Returns the first of the named files that the folder has, or an empty object."""
    paths = [folder / name for name in names] if folder else []
    return next((read_json(path) for path in paths if os.path.lexists(path)), {})


def _task_by_modules(folder: Path | None) -> Task:
    with contextlib.suppress(GorgonError):  # `describe` reports a damaged file
        if optional_json(folder, MODEL_SETTINGS_FILE).get("model_type") == "CrossEncoder":
            return "rerank"
    return "embed"


def _task_by_config(config: dict[str, Any]) -> Task:
    if config.get(POOLING_KEY) == RANK or _gives_one_score(config):
        return "rerank"
    return "embed" if POOLING_KEY in config or is_encoder(config) else "generate"


def _has_output_layer(checkpoint: Checkpoint) -> bool:
    """Before the weights are at hand, this goes by the class that saved them."""
    config = checkpoint.config
    if is_encoder(config):
        return False
    if config.get(_TIED, text_config(config).get(_TIED, True)):  # transformers has left out only a true one
        return True
    if checkpoint.has_weights:
        return checkpoint.output_name is not None
    match config:
        case {"architectures": [str(name), *_]}:
            return "LMHead" in name or not name.endswith(("Model", "ForSequenceClassification"))
    return True


def _gives_one_score(config: dict[str, Any]) -> bool:
    match config:
        case {"architectures": [str(name), *_], "id2label": dict(labels)}:
            return name.endswith("ForSequenceClassification") and len(labels) == 1
        case {"architectures": [str(name), *_], "num_labels": 1}:
            return name.endswith("ForSequenceClassification")
    return False
