"""How a model's images become its encoder's inputs. The settings are stored beside the tokenizer."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from gorgon.errors import GorgonError
from gorgon.formats.records import from_known_fields
from gorgon.support.files import read_json

IMAGE_SETTINGS_FILE = "image_settings.json"
VERSION = 1


@dataclass(frozen=True)
class ImageSettings:
    """What a checkpoint's configs say of images, with transformers' defaults filled in."""

    processor: str  # names one of the runtime's processors, such as "gemma3"
    patch_size: int  # in pixels
    merge_size: int  # a square of this many patches a side becomes one row of the prompt
    resample: int  # Pillow's filter
    scale: list[float]  # a channel's byte b becomes b * scale + offset
    offset: list[float]
    position_side: int = 0  # the learned positions along one axis
    tile_size: int = 0  # in pixels, where the encoder takes squares
    max_tiles: int = 0  # Phi-3's crops, and Gemma 3's for pan-and-scan
    splits: bool = False  # whether an image is cut into tiles or crops
    longest_edge: int = 0  # Idefics3 first scales an image to this, unless it is 0
    min_crop_size: int = 0  # of pan-and-scan
    min_crop_ratio: float = 0  # the aspect ratio from which pan-and-scan applies
    min_pixels: int = 0
    max_pixels: int = 0
    frames: int = 1  # Qwen's patches span several frames of a video, so an image is repeated


def dump_settings(settings: ImageSettings | str) -> bytes:
    """Returns the file's content, for settings or for the reason why the model can take no images."""
    fields = {"refusal": settings} if isinstance(settings, str) else asdict(settings)
    return json.dumps({"version": VERSION, **fields}, indent=2).encode()


def read_settings(folder: Path) -> ImageSettings | None:
    """Returns None if the folder has no settings, and raises the reason if that is what it holds."""
    path = folder / IMAGE_SETTINGS_FILE
    if not os.path.lexists(path):
        return None
    stored = read_json(path)
    if stored.get("version") != VERSION:
        raise GorgonError(
            f"{path} has version {stored.get('version')}, and this Gorgon reads {VERSION}; upgrade Gorgon"
        )
    if "refusal" in stored:
        raise GorgonError(stored["refusal"])
    return from_known_fields(ImageSettings, stored)
