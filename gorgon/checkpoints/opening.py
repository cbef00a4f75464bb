"""Tells from a model's name and files which kind of checkpoint it is, and opens it."""

import os
from pathlib import Path

from gorgon.checkpoints.adapters import AdaptedCheckpoint, base_of, is_adapter
from gorgon.checkpoints.checkpoint import Checkpoint, MlcCheckpoint
from gorgon.checkpoints.gguf.checkpoint import GgufCheckpoint
from gorgon.checkpoints.hub.folders import ADAPTER_CONFIG, is_mlc, is_pth
from gorgon.checkpoints.hub.locating import locate_named
from gorgon.checkpoints.hub.names import hub_name
from gorgon.checkpoints.hub.snapshots import Contents, cached_contents
from gorgon.checkpoints.quantized import QuantizedCheckpoint, is_quantized
from gorgon.checkpoints.rwkv import MODEL_TYPES as RWKV_TYPES
from gorgon.checkpoints.rwkv import PthCheckpoint, RwkvCheckpoint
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
    name, place = locate_named(model, weights=False, check_gguf=check_gguf)
    if not place.is_dir():
        if is_pth(place):
            return RwkvCheckpoint(PthCheckpoint(name, place))
        on_hub = hub_name(model)
        return GgufCheckpoint(name, place, cached_contents(on_hub) if on_hub else None)
    if all(os.path.lexists(place / file) for file in (MANIFEST_FILE, WEIGHT_FILES["target"])):
        raise GorgonError(f"{place} is a bundle, whose weights are converted already; give its checkpoint")
    if is_adapter(place):
        return _adapted(_open_base(base_of(place), weights, name), place, name)
    # Built before the weights are fetched, so that a refused config costs no large download.
    checkpoint = _of_folder(name, place, has_weights=False)
    return _of_folder(*locate_named(model), has_weights=True) if weights else checkpoint


def check_gguf(contents: Contents, shards: list[str]) -> None:
    from gorgon.checkpoints.gguf.remote import check_remote  # it imports `gguf`, which a cached start does without

    check_remote(contents, shards)


def _open_base(base: str, weights: bool, adapter_name: str) -> Checkpoint:
    try:
        if is_adapter(locate_named(base, weights=False, check_gguf=check_gguf)[1]):  # two may even name each other
            raise GorgonError(f"{base} is an adapter too")
        return open_checkpoint(base, weights)
    except GorgonError as error:
        raise GorgonError(
            f"{error}. It is the base of the adapter {adapter_name}; "
            "to use another copy, give that as the model, and the adapter as adapter= (--adapter)"
        ) from error


def _of_folder(name: str, folder: Path, has_weights: bool) -> Checkpoint:
    if is_mlc(folder):
        return MlcCheckpoint(name, folder, has_weights)
    checkpoint = Checkpoint(name, folder, has_weights)
    if is_quantized(folder, checkpoint.config):
        checkpoint = QuantizedCheckpoint(name, folder, has_weights)
    return RwkvCheckpoint(checkpoint) if checkpoint.config.get("model_type") in RWKV_TYPES else checkpoint


def _adapted(base: Checkpoint, folder: Path, adapter_name: str) -> Checkpoint:
    return AdaptedCheckpoint(base, folder, f"{base.name}+{adapter_name}")
