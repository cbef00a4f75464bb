"""A GGUF, presented with the config, the tensors and the text files of transformers.

Parsing a vocabulary and importing `gguf` would take much of a cached start. So all that such a start asks for is kept
beside the text files, and the rest of this package is imported only when the file itself must be read.
"""

import json
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgon.checkpoints.checkpoint import FINGERPRINT_VALUES, Checkpoint
from gorgon.checkpoints.hub.gguf_files import shard_names
from gorgon.checkpoints.text import cached_folder
from gorgon.errors import GorgonError
from gorgon.formats.weights import Codes
from gorgon.support.files import read_json

if TYPE_CHECKING:
    from gorgon.checkpoints.gguf.families import Translation
    from gorgon.checkpoints.gguf.views import View

_SUMMARY_FILE = "gguf.json"
_SUMMARY_VERSION = 1


class GgufCheckpoint(Checkpoint):
    """Opens a GGUF file, or any shard of a split one."""

    def __init__(self, name: str, path: Path) -> None:
        self._paths = _shard_paths(path)
        self._views: dict[str, View] | None = None
        self._views_lock = threading.Lock()
        key = {"gguf": self.stamp(), "version": _SUMMARY_VERSION}
        self.text_folder = cached_folder(key, name, self._derived_files)
        summary = read_json(self.text_folder / _SUMMARY_FILE)
        super().__init__(name, path.parent)
        self.shapes = {tensor: tuple(shape) for tensor, shape in summary["shapes"].items()}
        self.formats = summary["formats"]
        self.stored_as = summary["stored_as"]
        self.conversion_note = summary["conversion_note"]
        self._fingerprint: str = summary["fingerprint"]

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        view = self._view(name)
        wanted = range(view.shape[0])[rows or slice(None)]
        start, stop = _span(wanted)
        return view.floats(start, stop)[:: wanted.step]

    def read_codes(self, name: str, rows: slice) -> Codes | None:
        view = self._view(name)
        if not view.is_repacked:
            return None
        wanted = range(view.code_rows)[rows]
        return view.codes(*_span(wanted))[:: wanted.step] if wanted else view.codes(0, 1)[:0]

    def weight_paths(self) -> list[Path]:
        return list(self._paths)

    @property
    def vocabulary_file(self) -> Path:
        return self.text_folder / "tokenizer.json"  # one beside the file may be another model's

    def fingerprint(self) -> str:
        return self._fingerprint

    def _read_config(self) -> dict[str, Any]:
        return read_json(self.text_folder / "config.json")

    def _first_values(self, name: str) -> np.ndarray:
        return self._view(name).first_values(FINGERPRINT_VALUES)

    def _view(self, name: str) -> "View":
        if name not in self.shapes:
            raise GorgonError(f"{self._paths[0]} has no tensor {name!r}; check that it is the right file")
        with self._views_lock:
            if self._views is None:
                self._views = self._translate().views
        return self._views[name]

    def _translate(self) -> "Translation":
        from gorgon.checkpoints.gguf.families import translate
        from gorgon.checkpoints.gguf.shards import read_shards

        return translate(read_shards(self._paths))

    def _derived_files(self) -> dict[str, bytes]:
        from gorgon.checkpoints.gguf.summary import conversion_note, file_type, source_name
        from gorgon.checkpoints.gguf.tokenizer import text_files

        model = self._translate()
        header = model.header
        self._views = model.views
        self.shapes = {name: view.shape for name, view in model.views.items()}
        source = source_name(header.metadata)
        config = model.config | ({"_name_or_path": source} if source else {})
        summary = {
            "shapes": self.shapes,
            "formats": {name: view.format for name, view in model.views.items() if view.is_matrix},
            "stored_as": file_type(header),
            "conversion_note": conversion_note(header.path.name, model.views),
            "fingerprint": super().fingerprint(),
        }
        return {
            **text_files(header.metadata, header.path),
            "config.json": json.dumps(config, indent=2).encode(),
            _SUMMARY_FILE: json.dumps(summary).encode(),
        }


def _shard_paths(path: Path) -> list[Path]:
    """Returns the model's files in order. Links are not followed, since the hub's cache names only its links."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    if len(paths) > 1 and (missing := next((shard for shard in paths if not os.path.lexists(shard)), None)):
        raise GorgonError(f"{missing} is missing; put all {len(paths)} shards in one folder")
    return paths


def _span(rows: range) -> tuple[int, int]:
    return (min(rows[0], rows[-1]), max(rows[0], rows[-1]) + 1) if rows else (0, 0)
