"""Tells from a model's name and files which kind of checkpoint it is, and opens it."""

import os
from pathlib import Path

from gorgon.checkpoints.checkpoint import Checkpoint, MlcCheckpoint
from gorgon.checkpoints.gguf_files import gguf_models, is_gguf, model_stem
from gorgon.checkpoints.hub import hub_id, is_mlc, locate
from gorgon.errors import GorgonError
from gorgon.formats.manifest import MANIFEST_FILE, WEIGHT_FILES
from gorgon.support.files import expand_home

# Where AutoGPTQ and AutoAWQ kept their settings before config.json had a place for them.
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json")


def open_checkpoint(
    model: str | os.PathLike[str], weights: bool = True, adapter: str | os.PathLike[str] | None = None
) -> Checkpoint:
    """Opens a path or a hub id. With `weights` off, only the config and the tokenizer are downloaded."""
    if adapter is not None:
        folder = locate(adapter)
        return _adapted(open_checkpoint(model, weights), folder, hub_id(adapter) or folder.name)
    if os.path.isfile(path := expand_home(model)) and is_gguf(path):
        return _gguf(path.absolute())
    repo = hub_id(model)
    folder = locate(model, weights=False)
    if all(os.path.lexists(folder / name) for name in (MANIFEST_FILE, WEIGHT_FILES["target"])):
        raise GorgonError(f"{folder} is a bundle, whose weights are converted already; give its checkpoint")
    if os.path.lexists(folder / "adapter_config.json"):
        from gorgon.checkpoints.adapters import base_of, is_adapter

        if is_adapter(folder):
            return _adapted(open_checkpoint(base_of(folder), weights), folder, repo or folder.name)
    if not os.path.lexists(folder / "config.json") and len(models := gguf_models(os.listdir(folder))) == 1:
        return _gguf(folder / next(iter(models.values()))[0])
    # Built before the weights are fetched, so that a refused config costs no large download.
    checkpoint = _of_folder(repo or folder.name, folder, weights)
    return _of_folder(repo, locate(model), True) if repo and weights else checkpoint


def _of_folder(name: str, folder: Path, weights: bool) -> Checkpoint:
    if is_mlc(folder):
        return MlcCheckpoint(name, folder, weights)
    checkpoint = Checkpoint(name, folder, weights)
    if checkpoint.config.get("quantization_config") or any((folder / file).is_file() for file in _QUANTIZATION_FILES):
        from gorgon.checkpoints.quantized import QuantizedCheckpoint

        return QuantizedCheckpoint(name, folder, weights)
    return checkpoint


def _gguf(path: Path) -> Checkpoint:
    from gorgon.checkpoints.gguf.checkpoint import GgufCheckpoint

    return GgufCheckpoint(model_stem(path.name), path)


def _adapted(base: Checkpoint, folder: Path, adapter_name: str) -> Checkpoint:
    from gorgon.checkpoints.adapters import AdaptedCheckpoint

    return AdaptedCheckpoint(base, folder, f"{base.name}+{adapter_name}")
