"""Tells from a model's name and files which kind of checkpoint it is, and opens it."""

import os

from gorgon.checkpoints.checkpoint import Checkpoint, MlcCheckpoint
from gorgon.checkpoints.hub import hub_id, is_mlc, locate
from gorgon.errors import GorgonError
from gorgon.formats.manifest import MANIFEST_FILE, WEIGHT_FILES


def open_checkpoint(
    model: str | os.PathLike[str], weights: bool = True, adapter: str | os.PathLike[str] | None = None
) -> Checkpoint:
    """Opens a folder or a hub id. With `weights` off, only the config and the tokenizer are downloaded."""
    if adapter is not None:
        raise GorgonError("this Gorgon cannot merge adapters; merge it with peft")
    repo = hub_id(model)
    folder = locate(model, weights=False)
    if all(os.path.lexists(folder / name) for name in (MANIFEST_FILE, WEIGHT_FILES["target"])):
        raise GorgonError(f"{folder} is a bundle, whose weights are converted already; give its checkpoint")
    # Built before the weights are fetched, so that a refused config costs no large download.
    kind = MlcCheckpoint if is_mlc(folder) else Checkpoint
    checkpoint = kind(repo or folder.name, folder, weights)
    if scheme := checkpoint.config.get("quantization_config"):
        method = scheme.get("quant_method", "an unnamed method") if isinstance(scheme, dict) else scheme
        raise GorgonError(
            f"{checkpoint.name} is already quantised with {method!r} (quantization_config); "
            "use the original bf16, f16 or f32 checkpoint, which Gorgon quantises itself"
        )
    return kind(repo, locate(model)) if repo and weights else checkpoint
