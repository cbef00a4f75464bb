"""What all the processors share: colours, resizing, patches, and the windows of patches that merge."""

import re
from typing import TYPE_CHECKING

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.images import ImageSettings
from gorgon.runtime.encoding import EncoderPass
from gorgon.runtime.images.base import ImagePass, ImageProcessor
from gorgon.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

WHITE = (255, 255, 255)
_TOKEN = re.compile("<[^>]+>")


class PatchProcessor(ImageProcessor):
    """Feeds a vision transformer whose rows are square patches, in row-major order."""

    row_text: str  # the text of `row_token`

    def __init__(self, settings: ImageSettings, tokenizer: Tokenizer, max_patches: int) -> None:
        """`max_patches` is the most that the library's encoder takes in one pass."""
        self.settings = settings
        self.max_patches = max_patches
        ids = {text: token_id for token_id, text in tokenizer.added_tokens.items()}
        for text in (self.row_text, *_TOKEN.findall(self.placeholder)):
            if text not in ids:
                raise GorgonError(f"the tokenizer has no token {text} for images; use the vision model's own tokenizer")
        self.row_token = ids[self.row_text]

    @property
    def tile_side(self) -> int:
        """The patches along a tile's side."""
        return self.settings.tile_size // self.settings.patch_size

    @property
    def tile_rows(self) -> int:
        """The rows of the prompt that a tile becomes."""
        return (self.tile_side // self.settings.merge_size) ** 2

    def resize(self, image: "Image", width: int, height: int) -> "Image":
        return image.resize((width, height), self.settings.resample)

    def patches(self, image: "Image | np.ndarray") -> np.ndarray:
        """Returns normalised float32 [patches, channel, y, x]. Pixels beyond the last whole patch are dropped."""
        size = self.settings.patch_size
        pixels = np.asarray(image)
        height, width = pixels.shape[0] // size, pixels.shape[1] // size
        pixels = pixels[: height * size, : width * size].reshape(height, size, width, size, 3)
        values = pixels.transpose(0, 2, 4, 1, 3).astype(np.float32, order="C").reshape(-1, 3, size * size)
        values *= np.array(self.settings.scale, np.float32)[:, None]
        values += np.array(self.settings.offset, np.float32)[:, None]
        return values.reshape(-1, 3, size, size)

    def windows(self, height: int, width: int) -> np.ndarray:
        """Returns int32 [outputs, merge_size ** 2]: the patches of a grid that make each output, both row-major."""
        size = self.settings.merge_size
        grid = np.arange(height * width, dtype=np.int32).reshape(height, width)
        grid = grid[: height - height % size, : width - width % size]
        return grid.reshape(height // size, size, width // size, size).swapaxes(1, 2).reshape(-1, size * size)

    def siglip_pass(self, tile: "Image", number: int) -> ImagePass:
        """Returns the pass of a square tile, whose rows follow those of `number` others."""
        side = self.tile_side
        table_side = self.settings.position_side
        buckets = np.arange(side, dtype=np.int32) * table_side // side  # a smaller tile spreads over the positions
        positions = (buckets[:, None] * table_side + buckets).ravel()
        rows = number * self.tile_rows + np.arange(self.tile_rows)
        return image_pass(self.patches(tile), self.windows(side, side), rows, positions=positions)


def image_pass(patches: np.ndarray, merged: np.ndarray, rows: np.ndarray, **others: np.ndarray) -> ImagePass:
    """Returns a pass of one segment, with the inputs that every tower has."""
    inputs = {"patches": patches.reshape(len(patches), -1), "merged": merged, **others}
    return ImagePass(EncoderPass(inputs, (len(patches),), len(merged)), rows)


def grid_coordinates(height: int, width: int) -> np.ndarray:
    """Returns int32 [patches, 2]: the row and the column of each."""
    return np.indices((height, width), np.int32).reshape(2, -1).T.copy()


def to_rgb(image: "Image") -> "Image":
    """Lays a transparent image on white."""
    from PIL import Image

    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
