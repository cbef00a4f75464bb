"""Reads the metadata of a GGUF's tokenizer, checking each value's type."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Any

import numpy as np

from gorgon.checkpoints.gguf.header import damaged, quoted
from gorgon.errors import GorgonError


@dataclass(frozen=True)
class Fields:
    metadata: Mapping[str, Any]
    path: Path

    @property
    def is_of_encoder(self) -> bool:
        return self.value("general.architecture", str) == "bert"

    def value(self, key: str, kind: type | UnionType, default: Any = None) -> Any:
        if key not in self.metadata:
            return default
        value = self._plain(key)
        if not _is_of(value, kind):
            raise self.damaged(f"{quoted(key)} has the wrong type")
        return value

    def array(self, key: str, kind: type | UnionType) -> list[Any]:
        """Returns a copy of the array, which is empty if the key is absent."""
        values = self._plain(key) if key in self.metadata else []
        if not isinstance(values, list | tuple) or not all(_is_of(value, kind) for value in values):
            raise self.damaged(f"{quoted(key)} has the wrong type")
        return list(values)

    def damaged(self, reason: str) -> GorgonError:
        return damaged(self.path, reason)

    def _plain(self, key: str) -> Any:
        value = self.metadata[key]
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _is_of(value: Any, kind: type | UnionType) -> bool:
    return isinstance(value, kind) and isinstance(value, bool) == (kind is bool)  # to Python, a bool is an int
