"""Tells from a model's name and files which kind of checkpoint it is, and opens it."""

import os
from pathlib import Path

from gorgon.checkpoints.checkpoint import Checkpoint, MlcCheckpoint
from gorgon.checkpoints.hub.folders import ADAPTER_CONFIG, QUANTIZATION_FILES, is_mlc
from gorgon.checkpoints.hub.locating import locate_named
from gorgon.errors import GorgonError
from gorgon.formats.manifest import MANIFEST_FILE, WEIGHT_FILES


def open_checkpoint(
    model: str | os.PathLike[str], weights: bool = True, adapter: str | os.PathLike[str] | None = None
) -> Checkpoint:
    """Opens a model by any of its names. With `weights` off, only the config and the tokenizer are downloaded."""
    if adapter is not None:
        name, place = locate_named(adapter, weights=False)
        if not os.path.lexists(place / ADAPTER_CONFIG):
            raise GorgonError(f"{name} is no peft adapter: it has no {ADAPTER_CONFIG}; give the adapter's folder or id")
        return _adapted(open_checkpoint(model, weights), place, name)
    name, place = locate_named(model, weights=False)
    if not place.is_dir():
        from gorgon.checkpoints.gguf.checkpoint import GgufCheckpoint

        return GgufCheckpoint(name, place)
    if all(os.path.lexists(place / file) for file in (MANIFEST_FILE, WEIGHT_FILES["target"])):
        raise GorgonError(f"{place} is a bundle, whose weights are converted already; give its checkpoint")
    if base := adapter_base(place):
        _check_is_model(base, name)
        return _adapted(open_checkpoint(base, weights), place, name)
    # Built before the weights are fetched, so that a refused config costs no large download.
    checkpoint = _of_folder(name, place, has_weights=False)
    return _of_folder(*locate_named(model), has_weights=True) if weights else checkpoint


def adapter_base(place: Path) -> str | None:
    """Names the base model, if the place holds an adapter alone."""
    if not os.path.lexists(place / ADAPTER_CONFIG):
        return None
    from gorgon.checkpoints.adapters import base_of, is_adapter

    return base_of(place) if is_adapter(place) else None


def _check_is_model(base: str, adapter_name: str) -> None:
    """An adapter may name itself as its base, or one that names it."""
    if adapter_base(locate_named(base, weights=False)[1]):
        raise GorgonError(
            f"the base of {adapter_name}, {base}, is an adapter too; give the base model, and this one as `adapter`"
        )


def _of_folder(name: str, folder: Path, has_weights: bool) -> Checkpoint:
    if is_mlc(folder):
        return MlcCheckpoint(name, folder, has_weights)
    checkpoint = Checkpoint(name, folder, has_weights)
    if checkpoint.config.get("quantization_config") or any((folder / file).is_file() for file in QUANTIZATION_FILES):
        from gorgon.checkpoints.quantized import QuantizedCheckpoint

        return QuantizedCheckpoint(name, folder, has_weights)
    return checkpoint


def _adapted(base: Checkpoint, folder: Path, adapter_name: str) -> Checkpoint:
    from gorgon.checkpoints.adapters import AdaptedCheckpoint

    return AdaptedCheckpoint(base, folder, f"{base.name}+{adapter_name}")
