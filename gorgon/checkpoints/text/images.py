"""Reads a checkpoint's image settings from its processor's files and its config."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gorgon.errors import GorgonError
from gorgon.formats.images import IMAGE_SETTINGS_FILE, ImageSettings, dump_settings
from gorgon.support.files import one_line, read_json

_IMAGE_CONFIG = "preprocessor_config.json"
_PROCESSOR_CONFIG = "processor_config.json"  # newer checkpoints nest the other file in this one
PROCESSOR_FILES = (_IMAGE_CONFIG, _PROCESSOR_CONFIG)

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3  # Pillow's numbers
_LAST_FILTER = 5
_HALVES = (0.5, 0.5, 0.5)
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_LARGEST_SIZE = 2**31 - 1


class _Fields:
    """A JSON object in which null, as for transformers, stands for the default."""

    def __init__(self, fields: Any, where: str) -> None:
        if not isinstance(fields, Mapping | None):
            raise GorgonError(f"{where} is not a JSON object; download the file again")
        self._fields = fields or {}
        self._where = where

    def get(self, key: str, default: Any = None) -> Any:
        return default if self._fields.get(key) is None else self._fields[key]

    def within(self, key: str) -> "_Fields":
        return _Fields(self.get(key), f"{key} in {self._where}")

    def size(self, key: str, default: int | None = None, lowest: int = 1, highest: int = _LARGEST_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not lowest <= value <= highest:
            raise self.invalid(key, f"a whole number from {lowest} to {highest}")
        return value

    def number(self, key: str, default: float) -> float:
        value = self.get(key, default)
        if not _is_number(value) or value <= 0:
            raise self.invalid(key, "a positive number")
        return value

    def channels(self, key: str, default: tuple[float, ...], above: float = -math.inf) -> list[float]:
        value = self.get(key, default)
        values = list(value) if isinstance(value, list | tuple) else [value] * len(default)
        if len(values) != len(default) or not all(_is_number(each) and each > above for each in values):
            raise self.invalid(key, f"a number above {above} for each of red, green and blue")
        return values

    def require_resizing(self) -> None:
        if not self.get("do_resize", True):
            raise self.invalid("do_resize", "true, since this model's encoder takes only some sizes")

    def invalid(self, key: str, wanted: str) -> GorgonError:
        return GorgonError(f"{key} of {self._where} is {one_line(json.dumps(self.get(key)), 80)}; give {wanted}")


def image_files(name: str, paths: Mapping[str, Path], config: Mapping[str, Any]) -> dict[str, bytes]:
    """Returns the text files that a model's images add, given its `source_paths`.

    Faulty settings are stored as a refusal, because they must not keep the model from reading text.
    """
    if str(config.get("model_type")) not in _READERS:
        return {}
    try:
        settings = image_settings(config, _processor_fields(name, paths))
        # SmolVLM's tokenizer has kept its text model's template. Elsewhere, one without images is a fine-tune's own.
        template = _processor_template(paths) if settings.processor == "idefics3" else {}
        return {IMAGE_SETTINGS_FILE: dump_settings(settings), **template}
    except GorgonError as error:
        return {IMAGE_SETTINGS_FILE: dump_settings(str(error))}


def image_settings(config: Mapping[str, Any], processor: Any) -> ImageSettings:
    """`processor` holds the fields of transformers' image processor."""
    model = _Fields(config, "config.json")
    return _READERS[config["model_type"]](_Fields(processor, "the image processor's config"), model)


def _processor_fields(name: str, paths: Mapping[str, Path]) -> Any:
    if _PROCESSOR_CONFIG in paths and (nested := read_json(paths[_PROCESSOR_CONFIG]).get("image_processor")):
        return nested
    if _IMAGE_CONFIG not in paths:
        raise GorgonError(
            f"{name} has no {_IMAGE_CONFIG}, so it takes only text; "
            f"copy that and {_PROCESSOR_CONFIG} from the model that this one was trained from"
        )
    return read_json(paths[_IMAGE_CONFIG])


def _processor_template(paths: Mapping[str, Path]) -> dict[str, bytes]:
    """Returns the processor's chat template, if the tokenizer has one of its own that knows no images."""
    if not paths.keys() >= {"chat_template.json", "tokenizer_config.json"}:
        return {}
    own = read_json(paths["tokenizer_config.json"]).get("chat_template")
    template = read_json(paths["chat_template.json"]).get("chat_template")
    if own and "image" not in str(own) and isinstance(template, str):
        return {"chat_template.jinja": template.encode()}
    return {}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _pixels(
    processor: _Fields, resample: int, mean: tuple[float, ...], std: tuple[float, ...], normalizes: bool = True
) -> dict[str, Any]:
    """Returns the settings for resampling and normalising. The arguments are the family's defaults."""
    factor = processor.number("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1.0
    means, deviations = [0.0] * 3, [1.0] * 3
    if processor.get("do_normalize", normalizes):
        means = processor.channels("image_mean", mean)
        deviations = processor.channels("image_std", std, above=0)
    return {
        "resample": processor.size("resample", resample, lowest=0, highest=_LAST_FILTER),
        "scale": [factor / deviation for deviation in deviations],
        "offset": [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)],
    }


def _idefics3(processor: _Fields, model: _Fields) -> ImageSettings:
    vision = model.within("vision_config")
    patch_size = vision.size("patch_size", 32)
    image_size = vision.size("image_size", 224)
    merge_size = model.size("scale_factor", 2)
    tiles = processor.within("max_image_size")
    tile_size = tiles.size("longest_edge", 364, lowest=patch_size, highest=image_size)
    if tile_size // patch_size % merge_size:
        raise tiles.invalid("longest_edge", f"a size whose patches a side are a multiple of scale_factor, {merge_size}")
    size = processor.within("size")
    if size.get("height"):
        raise processor.invalid("size", "a longest_edge")
    return ImageSettings(
        "idefics3",
        patch_size,
        merge_size,
        **_pixels(processor, _LANCZOS, _HALVES, _HALVES),
        position_side=image_size // patch_size,
        tile_size=tile_size,
        splits=bool(processor.get("do_image_splitting", True)),
        longest_edge=size.size("longest_edge", 4 * 364) if processor.get("do_resize", True) else 0,
    )


def _gemma3(processor: _Fields, model: _Fields) -> ImageSettings:
    processor.require_resizing()
    vision = model.within("vision_config")
    patch_size = vision.size("patch_size", 16)
    image_size = vision.size("image_size", 224)
    size = processor.within("size")
    if (size.get("height", 224), size.get("width", 224)) != (image_size, image_size):
        raise processor.invalid("size", f"the encoder's height and width, which are {image_size}")
    side = image_size // patch_size
    return ImageSettings(
        "gemma3",
        patch_size,
        side // math.isqrt(model.size("mm_tokens_per_image", 256)),
        **_pixels(processor, _BILINEAR, _HALVES, _HALVES),
        position_side=side,
        tile_size=image_size,
        splits=bool(processor.get("do_pan_and_scan")),
        max_tiles=processor.size("pan_and_scan_max_num_crops", 4),
        min_crop_size=processor.size("pan_and_scan_min_crop_size", 256),
        min_crop_ratio=processor.number("pan_and_scan_min_ratio_to_activate", 1.2),
    )


def _gemma4(processor: _Fields, model: _Fields) -> ImageSettings:
    processor.require_resizing()
    vision = model.within("vision_config")
    patch_size = vision.size("patch_size", 16)
    merge_size = vision.size("pooling_kernel_size", 3)
    positions = vision.size("position_embedding_size", 10240)
    # The thinnest image has all its rows in one line, whose every patch needs a position.
    rows = processor.size("max_soft_tokens", 280, highest=positions // merge_size)
    pixels = _pixels(processor, _BICUBIC, (0, 0, 0), (1, 1, 1), normalizes=False)
    # The model itself then takes 2x - 1.
    pixels["scale"] = [2 * scale for scale in pixels["scale"]]
    pixels["offset"] = [2 * offset - 1 for offset in pixels["offset"]]
    max_pixels = rows * (patch_size * merge_size) ** 2
    return ImageSettings("gemma4", patch_size, merge_size, **pixels, position_side=positions, max_pixels=max_pixels)


def _gemma4_unified(processor: _Fields, model: _Fields) -> ImageSettings:
    processor.require_resizing()
    vision = model.within("vision_config")
    patch_size = vision.size("patch_size", 16) * vision.size("pooling_kernel_size", 3)
    rows = processor.size("max_soft_tokens", 280, highest=vision.size("mm_posemb_size", 1120))
    pixels = _pixels(processor, _BICUBIC, (0, 0, 0), (1, 1, 1), normalizes=False)
    return ImageSettings("gemma4_unified", patch_size, merge_size=1, **pixels, max_pixels=rows * patch_size**2)


def _qwen3_5(processor: _Fields, model: _Fields) -> ImageSettings:
    processor.require_resizing()
    vision = model.within("vision_config")
    size = processor.within("size")
    return ImageSettings(
        "qwen3_5",
        vision.size("patch_size", 16),
        vision.size("spatial_merge_size", 2),
        **_pixels(processor, _BICUBIC, _CLIP_MEAN, _CLIP_STD),
        position_side=math.isqrt(vision.size("num_position_embeddings", 2304)),
        min_pixels=processor.size("min_pixels", size.size("shortest_edge", 56 * 56)),
        max_pixels=processor.size("max_pixels", size.size("longest_edge", 28 * 28 * 1280)),
        frames=vision.size("temporal_patch_size", 2),
    )


def _phi3_v(processor: _Fields, model: _Fields) -> ImageSettings:
    vision = model.within("vision_config")
    return ImageSettings(
        "phi3_v",
        vision.size("patch_size", 14),
        merge_size=2,
        **_pixels(processor, _BILINEAR, _CLIP_MEAN, _CLIP_STD),
        tile_size=vision.size("image_size", 336),
        max_tiles=processor.size("num_crops", 1, highest=1024),
    )


_READERS: dict[str, Callable[[_Fields, _Fields], ImageSettings]] = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4_unified,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
    "phi3_v": _phi3_v,
}
