"""Keeps each model's calibration: how large the inputs of its matrices are, which guides their rounding to 4 bits."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.errors import GorgonError
from gorgon.formats.manifest import Manifest
from gorgon.formats.recipes import Origin
from gorgon.formats.tensor_file import TensorFile, write_tensor_file
from gorgon.home import gorgon_home
from gorgon.support.files import one_line

CALIBRATION_FORMAT_VERSION = 1

_VERSION = "format_version"  # a tensor, beside one per matrix
_FLOOR = 0.1  # of the median input, so that no input which the text happened to miss is ignored


def calibration_path(checkpoint: Checkpoint) -> Path:
    return gorgon_home() / "calibrations" / f"{checkpoint.fingerprint()}.safetensors"


def save_calibration(checkpoint: Checkpoint, mean_squares: Mapping[str, np.ndarray]) -> Path:
    path = calibration_path(checkpoint)
    tensors = {name: values.astype(np.float32) for name, values in mean_squares.items()}
    tensors[_VERSION] = np.array([CALIBRATION_FORMAT_VERSION], np.float32)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GorgonError(
            f"cannot make {path.parent}: {one_line(error)}; set GORGON_HOME to a writable folder"
        ) from error
    specs = [(name, "float32", values.shape) for name, values in tensors.items()]
    write_tensor_file(path, specs, tensors.values(), {"model": checkpoint.name})
    return path


def find_calibration(checkpoint: Checkpoint, manifest: Manifest, file: Origin) -> Path | None:
    """Returns the calibration that this weights file should be made with, if any."""
    if (manifest.quantization, file) != ("q4", "target") or not (gorgon_home() / "calibrations").is_dir():
        return None
    return path if (path := calibration_path(checkpoint)).exists() else None


def read_importance(path: Path | None, manifest: Manifest) -> dict[str, np.ndarray]:
    """Returns each matrix's importance by its recipe's name: what an error in each input's weights costs."""
    if path is None:
        return {}
    file = TensorFile(path)
    cure = "run `gorgon calibrate` again, or delete it"
    if _VERSION not in file.entries or file.read_raw(_VERSION).tolist() != [CALIBRATION_FORMAT_VERSION]:
        raise GorgonError(f"{path} is no calibration of format version {CALIBRATION_FORMAT_VERSION}; {cure}")
    importance = {}
    for recipe in manifest.recipes:
        if recipe.name in file.entries:
            mean_square = file.read_raw(recipe.name).astype(np.float32)
            if mean_square.shape != recipe.shape[1:] or not (np.isfinite(mean_square) & (mean_square >= 0)).all():
                raise GorgonError(f"{path} is damaged at {recipe.name!r}; {cure}")
            median = max(float(np.median(mean_square)), 1e-12)
            importance[recipe.name] = mean_square / median + _FLOOR
    return importance
