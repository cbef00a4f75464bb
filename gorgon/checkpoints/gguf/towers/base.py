"""What every projector's translation has: the usual sizes, and ways to present a stored tensor under another name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gorgon.checkpoints.config_numbers import MOST_LAYERS
from gorgon.checkpoints.gguf.families import Translation
from gorgon.checkpoints.gguf.header import Header
from gorgon.checkpoints.gguf.settings import Settings, shortest
from gorgon.checkpoints.gguf.tensors import StoredTensors
from gorgon.checkpoints.gguf.views import Piece, View

Shape: TypeAlias = tuple[int, ...]
Arrange: TypeAlias = Callable[[np.ndarray], np.ndarray]

CHANNELS = 3
SCALE_FACTOR = "clip.vision.projector.scale_factor"
IMAGE_SIZE = "clip.vision.image_size"
EPSILON = "clip.vision.attention.layer_norm_epsilon"
_SOUND = ("a.", "mm.a.")  # the prefixes of an audio tower in the same file


@dataclass(frozen=True)
class TowerTensor:
    """One of transformers' tensors. It is read whole, since a tower's are small."""

    shape: Shape
    pieces: list[Piece]
    arrange: Arrange | None = None  # undoes what the converter did; it is given the pieces' values, end to end

    def read(self) -> np.ndarray:
        rows = sum(piece.rows for piece in self.pieces)
        values = View((rows, math.prod(self.shape) // rows), self.pieces).floats(0, rows)
        return (self.arrange(values) if self.arrange else values).reshape(self.shape)


class Tower:
    """Fills `config`, `processor` and `presented` from a projector's header. Each family subclasses this."""

    kind: ClassVar[str]  # llama.cpp's name for the projector's type
    families: ClassVar[dict[str, str]]  # the model_type with images, by that of its text model

    def __init__(self, header: Header) -> None:
        self.header = header
        self.settings = Settings(header, "clip")
        self.tensors = StoredTensors(header)
        self.config: dict[str, Any] = {}  # what images add to the model's
        self.processor = {name: self._channels(f"clip.vision.{name}") for name in ("image_mean", "image_std")}
        self.presented: dict[str, TowerTensor] = {}
        self.width = self.settings.count("clip.vision.embedding_length")
        self.text_width = self.settings.count("clip.vision.projection_dim")
        self.patch_size = self.settings.count("clip.vision.patch_size")

    @classmethod
    def suits(cls, model: Translation) -> bool:
        """Returns whether a projector of this type could belong to the text model."""
        return model.config["model_type"] in cls.families

    def translate(self) -> None:
        self.add_tensors()
        for prefix in _SOUND:
            self.tensors.ignore(prefix)
        self.tensors.check_all_taken()

    def add_tensors(self) -> None:
        """Presents the tensors, and adds to `config` and `processor`."""
        raise NotImplementedError

    @classmethod
    def text_config(cls, model: Translation) -> dict[str, Any]:
        """Returns the text model's config, with what only images need of it."""
        return model.config

    @property
    def layers(self) -> int:
        return self.settings.count("clip.vision.block_count", most=MOST_LAYERS)

    @property
    def heads(self) -> int:
        return self.settings.count("clip.vision.attention.head_count")

    def tensor(
        self, name: str, stored: str, shape: Shape, stored_shape: Shape | None = None, arrange: Arrange | None = None
    ) -> None:
        piece = self.tensors.take(stored, stored_shape or shape or (1,))
        self.presented[name] = TowerTensor(shape, [piece], arrange)

    def module(self, name: str, stored: str, shape: Shape, bias: bool = True) -> None:
        """Presents a linear layer, a convolution or a norm."""
        self.tensor(f"{name}.weight", f"{stored}.weight", shape)
        if bias:
            self.tensor(f"{name}.bias", f"{stored}.bias", shape[:1])

    def _channels(self, key: str) -> Any:
        values = self.header.metadata.get(key)
        if not isinstance(values, np.ndarray) or len(values) < CHANNELS:
            raise self.settings.invalid(key, "a number for each channel")
        return [shortest(value) for value in values[:CHANNELS]]
