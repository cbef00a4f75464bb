"""Converts a vision tower's weights, which no text needs."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.convert import convert
from gorgon.errors import DiskFull, GorgonError
from gorgon.formats.manifest import WEIGHT_FILES, Manifest
from gorgon.formats.recipes import Recipe
from gorgon.packaging.jit.stale import CONVERTER_PACKAGES, drop_stale_weights, weight_tags
from gorgon.support.progress import stage
from gorgon.support.sources import source_digest

_logger = logging.getLogger(__name__)


def vision_weights(model: Checkpoint, manifest: Manifest, cache: Cache) -> Path:
    """Returns the tower's file in the JIT cache."""
    tower = model.vision_checkpoint()
    key = {
        "recipes": repr(_recipes(manifest)),
        "stamps": [tower.stamp()],
        "converter": source_digest(*CONVERTER_PACKAGES),
    }
    name = WEIGHT_FILES["vision"]
    is_new = not cache.path("weights", key).exists()
    tags = weight_tags([tower])
    label = f"{model.name} (vision)"
    folder = cache.obtain("weights", key, label, lambda folder: convert_vision(model, manifest, folder / name), tags)
    if is_new:
        drop_stale_weights(cache, model.name, tags)
    return folder / name


def convert_vision(model: Checkpoint, manifest: Manifest, path: Path) -> None:
    with stage(f"Converting {model.name} (vision)") as report:
        convert(_recipes(manifest), {"target": model, "vision": model.vision_checkpoint()}, path, report)


@contextlib.contextmanager
def optional_tower(model_name: str) -> Iterator[None]:
    """Lets a model go without a tower that cannot be converted, since it still runs text."""
    try:
        yield
    except DiskFull:
        raise
    except GorgonError as error:
        _logger.warning("%s will take no images: %s", model_name, error)


def _recipes(manifest: Manifest) -> list[Recipe]:
    return [recipe for recipe in manifest.recipes if recipe.file == "vision"]
