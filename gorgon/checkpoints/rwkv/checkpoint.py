"""An RWKV checkpoint of any layout, presented in the one that the families read."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.rwkv.layouts import Arrange, presented
from gorgon.checkpoints.text.world import VOCABULARY_FILE
from gorgon.errors import GorgonError
from gorgon.formats.weights import Codes

MODEL_TYPES = ("rwkv6", "rwkv7")


class RwkvCheckpoint(Checkpoint):
    """Only small tensors are rearranged. The large matrices just change their names, and keep their codes."""

    def __init__(self, stored: Checkpoint) -> None:
        self._stored = stored
        self.default_quantization = stored.default_quantization
        self.stored_as = stored.stored_as
        super().__init__(stored.name, stored.folder, stored.has_weights)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {}
        for name, (stored, arrange) in self._sources.items():
            shape = self._stored.shapes[stored]
            try:
                shapes[name] = arrange(np.empty(shape, bool)).shape if arrange else shape
            except (ValueError, IndexError) as error:
                raise GorgonError(
                    f"{stored!r} in {self.name} has the shape {list(shape)}, which no RWKV model has; download it again"
                ) from error
        return shapes

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        stored, arrange = self._sources.get(name, (name, None))
        return arrange(self._stored.read(stored))[rows or ...] if arrange else self._stored.read(stored, rows)

    @cached_property
    def formats(self) -> dict[str, str]:
        formats = self._stored.formats
        if not formats:  # there may be no weights to list
            return {}
        renamed = {name: stored for name, (stored, arrange) in self._sources.items() if not arrange}
        return {name: formats[stored] for name, stored in renamed.items() if stored in formats}

    def read_codes(self, name: str, rows: slice) -> Codes | None:
        return self._stored.read_codes(self._sources[name][0], rows) if name in self.formats else None

    @cached_property
    def conversion_note(self) -> str | None:  # type: ignore[override]
        return self._stored.conversion_note

    def weight_paths(self) -> list[Path]:
        return self._stored.weight_paths()

    def check_text(self) -> None:
        if not (self.text_folder / "tokenizer.json").is_file():
            raise GorgonError(
                f"{self.folder} has neither {VOCABULARY_FILE} nor tokenizer.json; "
                "copy the former from the package rwkv or, for a model of the Pile, the latter from GPT-NeoX"
            )

    def stamp(self) -> str:
        return self._stored.stamp()

    def fingerprint(self) -> str:
        return self._stored.fingerprint()

    def _read_config(self) -> dict[str, Any]:
        return self._stored.config

    @cached_property
    def _sources(self) -> dict[str, tuple[str, Arrange | None]]:
        """For each tensor, the stored one that holds it and how it is taken out."""
        return {
            name: (stored, arrange) for stored in self._stored.shapes for name, arrange in presented(stored).items()
        }
