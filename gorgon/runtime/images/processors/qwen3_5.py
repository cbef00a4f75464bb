"""Qwen3.5: an image keeps about its own size, between the checkpoint's least and most pixels."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gorgon.errors import GorgonError
from gorgon.runtime.images.base import ImageLayout, ImagePass
from gorgon.runtime.images.processors.patches import PatchProcessor, grid_coordinates, image_pass, to_rgb

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE = "<|vision_start|>{}<|vision_end|>"
_MAX_ASPECT_RATIO = 200  # as in transformers


class Qwen35Processor(PatchProcessor):
    row_text = "<|image_pad|>"
    placeholder = _IMAGE.format(row_text)

    def layout(self, width: int, height: int) -> ImageLayout:
        across, down = self._rows(width, height)
        rows = across * down
        return ImageLayout(_IMAGE.format(self.row_text * rows), rows, grid=(down, across))

    def passes(self, image: "Image") -> Iterator[ImagePass]:
        settings = self.settings
        across, down = (rows * settings.merge_size for rows in self._rows(*image.size))
        image = self.resize(to_rgb(image), across * settings.patch_size, down * settings.patch_size)
        y_taps, y_weights = _linear_taps(down, settings.position_side)
        x_taps, x_weights = _linear_taps(across, settings.position_side)
        merged = self.windows(down, across)
        yield image_pass(
            self.patches(image)[:, :, None].repeat(settings.frames, axis=2),
            merged,
            np.arange(len(merged)),
            coordinates=grid_coordinates(down, across),
            positions=(y_taps[:, None, :, None] * settings.position_side + x_taps[:, None]).reshape(-1, 4),
            position_weights=(y_weights[:, None, :, None] * x_weights[:, None]).reshape(-1, 4),
        )

    def _rows(self, width: int, height: int) -> tuple[int, int]:
        """Returns how many of the prompt's rows lie across and down. This is Qwen's `smart_resize`."""
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise GorgonError(
                f"an image of {width} x {height} pixels is too thin for this model; "
                f"crop or pad it until no side is more than {_MAX_ASPECT_RATIO} times the other"
            )
        settings = self.settings
        unit = settings.patch_size * settings.merge_size

        def shrunk(pixels: int) -> tuple[int, int]:
            beta = math.sqrt(height * width / pixels)
            return max(math.floor(width / beta / unit), 1), max(math.floor(height / beta / unit), 1)

        across, down = round(width / unit), round(height / unit)
        if across * down * unit**2 > settings.max_pixels:
            across, down = shrunk(settings.max_pixels)
        elif across * down * unit**2 < settings.min_pixels:
            beta = math.sqrt(settings.min_pixels / (height * width))
            across, down = math.ceil(width * beta / unit), math.ceil(height * beta / unit)
        if across * down * settings.merge_size**2 > self.max_patches:
            return shrunk(self.max_patches * settings.patch_size**2)
        return across, down


def _linear_taps(count: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the two neighbours among `side` learned positions for each of `count` patches, and their weights."""
    places = np.linspace(0, side - 1, count)
    lower = places.astype(np.int32)
    fractions = (places - lower).astype(np.float32)
    return np.stack([lower, np.minimum(lower + 1, side - 1)], axis=1), np.stack([1 - fractions, fractions], axis=1)
