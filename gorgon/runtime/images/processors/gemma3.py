"""Gemma 3: an image is squeezed into one square. With pan-and-scan, crops along its longer side follow it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gorgon.formats.images import ImageSettings
from gorgon.runtime.images.base import ImageLayout, ImagePass
from gorgon.runtime.images.processors.patches import PatchProcessor, to_rgb
from gorgon.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

# The words that the model was trained to read around an image and its crops.
_WITH_CROPS = "Here is the original image {} and here are some crops to help you see better {}"


class Gemma3Processor(PatchProcessor):
    placeholder = "<start_of_image>"
    row_text = "<image_soft_token>"

    def __init__(self, settings: ImageSettings, tokenizer: Tokenizer, max_patches: int) -> None:
        # Many GGUF files end their vocabulary just before this token. The encoder's rows replace whichever is used.
        if self.row_text not in tokenizer.added_tokens.values():
            self.row_text = "<pad>"
        super().__init__(settings, tokenizer, max_patches)

    def layout(self, width: int, height: int) -> ImageLayout:
        one = f"\n\n{self.placeholder}{self.row_text * self.tile_rows}<end_of_image>\n\n"
        crops = len(self._crops(width, height))
        text = _WITH_CROPS.format(one, " ".join([one] * crops)) if crops else one
        return ImageLayout(text, (1 + crops) * self.tile_rows)

    def passes(self, image: "Image") -> Iterator[ImagePass]:
        size = self.settings.tile_size
        image = to_rgb(image)
        yield self.siglip_pass(self.resize(image, size, size), 0)
        for number, box in enumerate(self._crops(*image.size), start=1):
            yield self.siglip_pass(self.resize(image.crop(box), size, size), number)

    def _crops(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        """Returns the boxes of pan-and-scan, which are about square."""
        settings = self.settings
        shorter, longer = sorted((width, height))
        if not settings.splits or longer / shorter < settings.min_crop_ratio:
            return []
        count = min(math.floor(longer / shorter + 0.5), longer // settings.min_crop_size)
        count = min(max(count, 2), settings.max_tiles)
        length = math.ceil(longer / count)
        if min(length, shorter) < settings.min_crop_size:
            return []
        spans = [(start, min(start + length, longer)) for start in range(0, longer, length)]
        return [(start, 0, stop, height) if width >= height else (0, start, width, stop) for start, stop in spans]
