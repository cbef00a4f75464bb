"""What a family's image processor implements, and an image as a sequence knows it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gorgon.runtime.encoding import EncoderPass

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True)
class ImageLayout:
    """How an image of some size appears in a prompt."""

    text: str  # replaces the template's placeholder; it holds the row token once for each row
    rows: int  # that are the encoder's results
    grid: tuple[int, int] | None = None  # their height and width, if the model gives them M-RoPE positions


@dataclass(frozen=True)
class ImagePass:
    """A part of an image that fits one run of the encoder, such as a tile."""

    encoder: EncoderPass
    rows: np.ndarray  # which of the image's rows each result is


class ImageProcessor(ABC):
    """Does what transformers' processor does for one family."""

    placeholder: str  # all that the chat template writes for an image
    row_token: int  # stands in a prompt for each of an image's rows
    prompt_prefix: str = ""  # precedes the template's text in a prompt that has images

    @abstractmethod
    def layout(self, width: int, height: int) -> ImageLayout:
        """Needs only the size, so that a prompt that is too long is refused before any image is decoded.

        It raises a `GorgonError` for a size that the model cannot take.
        """

    @abstractmethod
    def passes(self, image: "Image") -> Iterator[ImagePass]:
        """Takes an upright image of any mode, and yields the encoder's inputs."""


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image whose place in a prompt is known. It is decoded only if the prefix cache lacks some of its rows."""

    digest: bytes  # of its content, for the prefix cache's keys
    positions: np.ndarray  # the index in the prompt of each row, ascending; text may lie between an image's tiles
    grid: tuple[int, int] | None  # as in `ImageLayout`
    passes: Callable[[], Iterator[ImagePass]]  # raises a `GorgonError` if the image is damaged

    def rows_between(self, start: int, end: int) -> range:
        """Returns those of its rows that lie from one position of the prompt up to another."""
        return range(*self.positions.searchsorted((start, end)))

    @cached_property
    def runs(self) -> list[range]:
        """The stretches of the prompt that its rows fill."""
        parts = np.split(self.positions, np.flatnonzero(np.diff(self.positions) > 1) + 1)
        return [range(part[0], part[-1] + 1) for part in parts]

    @property
    def rope_shift(self) -> int:
        """What it adds to the M-RoPE positions of later text, for which it is only as long as its longer side."""
        return max(self.grid) - len(self.positions) if self.grid else 0


@dataclass(frozen=True)
class EncodedImage:
    first_row: int  # earlier ones may be missing, since the prefix cache had them
    rows: np.ndarray  # float32 [rows, hidden size]
