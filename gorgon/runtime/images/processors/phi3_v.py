"""Phi-3 vision's HD transform: an image is padded to whole tiles, and followed by the whole of it as one tile.

The tiles' rows form one grid, in which a learned newline ends each line. A learned divider precedes the last tile.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from gorgon.formats.images import ImageSettings
from gorgon.runtime.images.base import ImageLayout, ImagePass
from gorgon.runtime.images.processors.patches import WHITE, PatchProcessor, image_pass, to_rgb
from gorgon.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

_CUBIC_A = -0.75  # torch's coefficient for bicubic interpolation; Pillow's is another


class Phi3VisionProcessor(PatchProcessor):
    placeholder = row_text = "<|image|>"

    def __init__(self, settings: ImageSettings, tokenizer: Tokenizer, max_patches: int) -> None:
        super().__init__(settings, tokenizer, max_patches)
        # Microsoft's processor tokenises the text before and after each image on its own, so each part gets BOS.
        self.prompt_prefix = "".join(tokenizer.added_tokens[token] for token in tokenizer.enclosing_ids[0])
        self._side = self.tile_side // settings.merge_size  # the rows of the prompt along a tile's side

    def layout(self, width: int, height: int) -> ImageLayout:
        longer, shorter = self._scaled(width, height)
        tiles = longer // self.settings.tile_size, math.ceil(shorter / self.settings.tile_size)
        across, down = tiles if width >= height else reversed(tiles)
        rows = self._grid(across, down).size + 1 + self._grid(1, 1).size
        return ImageLayout(f"{self.row_text * rows}{self.prompt_prefix}\n", rows)

    def passes(self, image: "Image") -> Iterator[ImagePass]:
        size = self.settings.tile_size
        side = self._side
        pixels = self._padded(to_rgb(image))
        down, across = pixels.shape[0] // size, pixels.shape[1] // size
        grid = self._grid(across, down)
        for y, x in np.ndindex(down, across):
            lines = grid[y * side : (y + 1) * side]
            newlines = lines[:, -1] if x == across - 1 else lines[:0, -1]
            tile = pixels[y * size : (y + 1) * size, x * size : (x + 1) * size]
            yield self._pass(tile, lines[:, x * side : (x + 1) * side], newlines, dividers=[])
        lines = grid.size + 1 + self._grid(1, 1)
        whole = _bicubic(_bicubic(pixels, size).swapaxes(0, 1), size).swapaxes(0, 1)
        yield self._pass(whole, lines[:, :-1], lines[:, -1], dividers=[grid.size])

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """Returns the longer and the shorter side in pixels, with as many tiles along the first as are allowed."""
        ratio = max(width, height) / min(width, height)
        most = self.settings.max_tiles
        tiles = max(count for count in range(1, most + 1) if count * math.ceil(count / ratio) <= most)
        longer = tiles * self.settings.tile_size
        return longer, max(int(longer / ratio), 1)

    def _padded(self, image: "Image") -> np.ndarray:
        """Returns the scaled image, centred on white tiles."""
        from PIL.Image import Transpose

        upright = image.width < image.height
        longer, shorter = self._scaled(*image.size)
        # Resizing rounds after its first axis, so an upright image is turned as it is in Microsoft's processor.
        scaled = self.resize(image.transpose(Transpose.TRANSPOSE) if upright else image, longer, shorter)
        padding = -shorter % self.settings.tile_size
        pixels = np.full((shorter + padding, longer, 3), WHITE, np.uint8)
        pixels[padding // 2 : padding // 2 + shorter] = np.asarray(scaled)
        return pixels.swapaxes(0, 1) if upright else pixels

    def _grid(self, across: int, down: int) -> np.ndarray:
        """Numbers the rows that so many tiles become, line by line. The last column is the newlines."""
        return np.arange(down * self._side * (across * self._side + 1)).reshape(down * self._side, -1)

    def _pass(self, tile: np.ndarray, rows: np.ndarray, newlines: np.ndarray, dividers: list[int]) -> ImagePass:
        """Returns a pass whose outputs are the tile's `rows` and then its separators. -1 stands for no table row."""
        patches = self.patches(tile)
        patches = np.concatenate([np.zeros_like(patches[:1]), patches])  # CLIP's class token has no pixels
        windows = 1 + self.windows(self.tile_side, self.tile_side)
        counts = [rows.size, len(newlines), len(dividers)]
        return image_pass(
            patches,
            np.pad(windows, ((0, len(newlines) + len(dividers)), (0, 0)), constant_values=-1),
            np.concatenate([rows.ravel(), newlines, np.array(dividers, int)]),
            positions=np.arange(len(patches), dtype=np.int32),
            classes=np.array([0, -1], np.int32).repeat([1, len(patches) - 1]),
            newlines=np.array([-1, 0, -1], np.int32).repeat(counts),
            dividers=np.array([-1, -1, 0], np.int32).repeat(counts),
        )


def _bicubic(pixels: np.ndarray, size: int) -> np.ndarray:
    """Resizes the first axis as torch's `interpolate` does, with four taps and no antialiasing."""
    places = (np.arange(size) + 0.5) * len(pixels) / size - 0.5
    taps = np.floor(places).astype(int)[:, None] + np.arange(-1, 3)
    distance = np.abs(places[:, None] - taps)
    near = ((_CUBIC_A + 2) * distance - (_CUBIC_A + 3)) * distance**2 + 1
    far = _CUBIC_A * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance <= 1, near, far).astype(np.float32)
    return np.einsum("ot,otxc->oxc", weights, pixels[taps.clip(0, len(pixels) - 1)].astype(np.float32))
