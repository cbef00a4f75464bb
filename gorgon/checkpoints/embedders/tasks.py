"""Tells from a checkpoint's small files whether it generates, embeds or reranks."""

import os
from pathlib import Path
from typing import Any

from gorgon.checkpoints.adapters import AdaptedCheckpoint
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.embedder_files import MODEL_SETTINGS_FILE, MODULES_FILE, POOLING_KEY, RANK
from gorgon.checkpoints.gguf.checkpoint import GgufCheckpoint
from gorgon.formats.embedder import Task
from gorgon.support.files import read_json

# The families that have no decoder, each with the two layers of its sequence-classification head.
ENCODER_HEADS = {
    "bert": ("pooler.dense", "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
}


def task_of(checkpoint: Checkpoint) -> Task:
    folder = settings_folder(checkpoint)
    if has_modules(folder):
        return "rerank" if optional_json(folder, MODEL_SETTINGS_FILE).get("model_type") == "CrossEncoder" else "embed"
    return task_by_config(checkpoint.config)


def task_by_config(config: dict[str, Any]) -> Task:
    """Judges a checkpoint that has no modules.json."""
    if config.get(POOLING_KEY) == RANK or _gives_one_score(config):
        return "rerank"
    return "embed" if POOLING_KEY in config or is_encoder(config) else "generate"


def is_encoder(config: dict[str, Any]) -> bool:
    return config.get("model_type") in tuple(ENCODER_HEADS)


def library_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the config to compile. An embedder computes no logits, so its embedding stands in for an output layer."""
    config = checkpoint.config
    return config if task_of(checkpoint) == "generate" else {**config, "tie_word_embeddings": True}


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


def _gives_one_score(config: dict[str, Any]) -> bool:
    match config:
        case {"architectures": [str(name), *_], "id2label": dict(labels)}:
            return name.endswith("ForSequenceClassification") and len(labels) == 1
        case {"architectures": [str(name), *_], "num_labels": 1}:
            return name.endswith("ForSequenceClassification")
    return False
