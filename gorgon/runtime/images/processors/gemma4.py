"""Gemma 4: an image keeps its aspect ratio, and is scaled up or down to fill a budget of patches."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gorgon.runtime.images.base import ImageLayout, ImagePass
from gorgon.runtime.images.processors.patches import PatchProcessor, grid_coordinates, image_pass, to_rgb

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma4Processor(PatchProcessor):
    placeholder = row_text = "<|image|>"

    def layout(self, width: int, height: int) -> ImageLayout:
        rows = math.prod(self._rows(width, height))
        return ImageLayout(f"<|image>{self.row_text * rows}<image|>", rows)

    def passes(self, image: "Image") -> Iterator[ImagePass]:
        settings = self.settings
        across, down = (rows * settings.merge_size for rows in self._rows(*image.size))
        image = self.resize(to_rgb(image), across * settings.patch_size, down * settings.patch_size)
        coordinates = grid_coordinates(down, across)[:, ::-1].copy()  # x comes first
        merged = self.windows(down, across)
        yield image_pass(
            self.patches(image).transpose(0, 2, 3, 1),
            merged,
            np.arange(len(merged)),
            coordinates=coordinates,
            positions=self._positions(coordinates),
        )

    def _positions(self, coordinates: np.ndarray) -> np.ndarray:
        """Returns the entries for x and y in the learned table, which has all those of x first."""
        return coordinates + np.array([0, self.settings.position_side], np.int32)

    def _rows(self, width: int, height: int) -> tuple[int, int]:
        """Returns how many of the prompt's rows lie across and down."""
        settings = self.settings
        unit = settings.patch_size * settings.merge_size
        pixels = min(settings.max_pixels, self.max_patches * settings.patch_size**2)
        factor = math.sqrt(pixels / (height * width))
        across = math.floor(factor * width / unit)
        down = math.floor(factor * height / unit)
        if across and down:
            return across, down
        line = min(max(width, height) // min(width, height), pixels // unit**2)
        return (line, 1) if width >= height else (1, line)


class Gemma4UnifiedProcessor(Gemma4Processor):
    """For the model without a tower, whose patches are as large as the others' pooled windows."""

    def _positions(self, coordinates: np.ndarray) -> np.ndarray:
        """Its table alternates between x and y."""
        return 2 * coordinates + np.array([0, 1], np.int32)
