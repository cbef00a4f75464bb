"""Idefics3 and SmolVLM: an image becomes labelled tiles, followed by the whole of it shrunk to one tile."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gorgon.runtime.images.base import ImageLayout, ImagePass
from gorgon.runtime.images.processors.patches import PatchProcessor, to_rgb

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_MAX_EDGE = 4096  # transformers' bound on `longest_edge`


class Idefics3Processor(PatchProcessor):
    placeholder = row_text = "<image>"

    def layout(self, width: int, height: int) -> ImageLayout:
        rows = self.row_text * self.tile_rows
        whole = f"{_AROUND}<global-img>{rows}{_AROUND}"
        across, down = self._tiles(*self._scaled(width, height))
        if across * down == 1:
            return ImageLayout(whole, self.tile_rows)
        lines = ["".join(f"{_AROUND}<row_{y + 1}_col_{x + 1}>{rows}" for x in range(across)) for y in range(down)]
        return ImageLayout("\n".join([*lines, "", whole]), (across * down + 1) * self.tile_rows)

    def passes(self, image: "Image") -> Iterator[ImagePass]:
        size = self.settings.tile_size
        image = self.resize(to_rgb(image), *self._scaled(*image.size))
        across, down = self._tiles(*image.size)
        image = self.resize(image, across * size, down * size)
        for number in range(across * down):
            y, x = divmod(number, across)
            yield self.siglip_pass(image.crop((x * size, y * size, (x + 1) * size, (y + 1) * size)), number)
        if across * down > 1:
            yield self.siglip_pass(self.resize(image, size, size), across * down)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """Returns the size whose longer side is `longest_edge`, and whose shorter side is even."""
        if not self.settings.longest_edge:
            return width, height
        width, height = _fitted(width, height, self.settings.longest_edge, even=True)
        return _fitted(width, height, _MAX_EDGE) if max(width, height) > _MAX_EDGE else (width, height)

    def _tiles(self, width: int, height: int) -> tuple[int, int]:
        """Returns how many tiles lie across and down."""
        if not self.settings.splits:
            return 1, 1
        size = self.settings.tile_size
        width, height = _fitted(width, height, math.ceil(max(width, height) / size) * size)
        return math.ceil(width / size), math.ceil(height / size)


def _fitted(width: int, height: int, longer: int, even: bool = False) -> tuple[int, int]:
    """Scales a size to the given longer side. The floats round as in transformers."""
    ratio = width / height
    shorter = int(longer / ratio) if width >= height else int(longer * ratio)
    shorter = max(shorter + shorter % 2 if even else shorter, 1)
    return (longer, shorter) if width >= height else (shorter, longer)
