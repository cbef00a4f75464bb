"""Takes the images out of a chat's messages, and finds their places in its prompt."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from gorgon.errors import GorgonError
from gorgon.runtime.images.base import ImageLayout, ImagePass, ImageProcessor, PromptImage
from gorgon.runtime.images.reading import SourceImage, read_image
from gorgon.runtime.text.chat_template import content_text
from gorgon.runtime.text.image_marks import RESULT_MARK, USER_MARK, result_mark
from gorgon.runtime.text.tokenizer import Tokenizer

MAX_IMAGES = 64
MAX_TOTAL_PIXELS = 512_000_000  # of a chat's images, which bounds the time that decoding them takes

_IMAGE_TYPES = ("image_url", "image")  # OpenAI's name, and transformers'
_SOURCE_KEYS = ("image_url", "image", "url", "path")


class ChatImages:
    """The images of one chat. They pass through `marked`, `expanded` and `placed`, in that order."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._from_user: list[SourceImage] = []
        self._from_tools: list[SourceImage] = []
        self._shown: list[tuple[SourceImage, ImageLayout]] = []  # in the prompt's order

    def marked(self, messages: Any) -> Any:
        """Returns the messages with a mark in place of each image. What is malformed is left for `check_messages`."""
        if not isinstance(messages, list | tuple):
            return messages
        return [self._marked_message(message, index) for index, message in enumerate(messages)]

    def expanded(self, text: str) -> str:
        """Writes each image's tokens into the rendered chat, where its mark or the template's placeholder is."""
        if not (self._from_user or self._from_tools):
            return text
        processor = self._processor
        from_user = iter(self._from_user)
        miscounted = GorgonError("the model's chat template drops or repeats an image; send that in another message")

        def expansion(match: re.Match[str]) -> str:
            image = self._from_tools[int(match[1])] if match[1] else next(from_user, None)
            if image is None:
                raise miscounted
            self._shown.append((image, processor.layout(*image.size)))
            return self._shown[-1][1].text

        # A template that takes no parts has left the marks in the text.
        placeholder = USER_MARK if USER_MARK in text or not self._from_user else re.escape(processor.placeholder)
        text = re.sub(f"{RESULT_MARK.pattern}|{placeholder}", expansion, text)
        if next(from_user, None):
            raise miscounted
        return processor.prompt_prefix + text

    def placed(self, tokens: Sequence[int]) -> tuple[PromptImage, ...]:
        """Returns the images with the positions of their rows among the tokens of the expanded text."""
        if not self._shown:
            return ()
        positions = np.flatnonzero(np.array(tokens) == self._processor.row_token)
        ends = np.cumsum([layout.rows for _, layout in self._shown])
        if len(positions) != ends[-1]:
            raise GorgonError("a message spells out the token that stands for an image; reword it")
        return tuple(
            PromptImage(image.digest, own, layout.grid, partial(self._passes, image))
            for (image, layout), own in zip(self._shown, np.split(positions, ends[:-1]), strict=True)
        )

    @property
    def _processor(self) -> ImageProcessor:
        if isinstance(self._tokenizer.image_processor, str):
            raise GorgonError(self._tokenizer.image_processor)
        return self._tokenizer.image_processor

    def _passes(self, image: SourceImage) -> Iterator[ImagePass]:
        yield from self._processor.passes(image.decode())

    def _marked_message(self, message: Any, index: int) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not (isinstance(content, list | tuple) and any(map(_is_image, content))):
            return message
        pieces = []
        for are_images, parts in groupby(content, _is_image):
            if are_images:
                pieces += [self._take(part, message.get("role"), index) for part in parts]
            else:
                pieces.append(content_text(list(parts), index))
        return {**message, "content": "".join(pieces)}

    def _take(self, part: Mapping[str, Any], role: Any, index: int) -> str:
        """Keeps an image, and returns its mark."""
        self._processor  # noqa: B018 - it refuses the image if the model sees none
        if role not in ("user", "tool"):
            raise GorgonError(f"messages[{index}] has an image; give images in the user's messages or a tool's results")
        earlier = [*self._from_user, *self._from_tools]
        if len(earlier) == MAX_IMAGES:
            raise GorgonError(f"the messages have over {MAX_IMAGES} images; send fewer")
        source = next((part[key] for key in _SOURCE_KEYS if key in part), None)
        source = source.get("url") if isinstance(source, Mapping) else source
        image = read_image(source, f"image {len(earlier) + 1}, in messages[{index}],")
        if sum(width * height for width, height in (each.size for each in (*earlier, image))) > MAX_TOTAL_PIXELS:
            raise GorgonError(f"the images have over {MAX_TOTAL_PIXELS:,} pixels in all; send fewer, or smaller ones")
        if role == "user":
            self._from_user.append(image)
            return USER_MARK
        self._from_tools.append(image)
        return result_mark(len(self._from_tools) - 1)


def image_part(url: str) -> dict[str, Any]:
    """Returns an image as a part of a message's content."""
    return {"type": "image_url", "image_url": {"url": url}}


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES
