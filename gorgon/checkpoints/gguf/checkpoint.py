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
from gorgon.checkpoints.gguf.projector import CHOICE_FILE, Projector, find_projectors, seeing_files
from gorgon.checkpoints.hub.gguf_files import shard_names
from gorgon.checkpoints.hub.snapshots import Contents
from gorgon.checkpoints.text import cached_folder, read_folder
from gorgon.errors import GorgonError
from gorgon.formats.images import IMAGE_SETTINGS_FILE, dump_settings
from gorgon.formats.weights import Codes
from gorgon.support.files import read_json

if TYPE_CHECKING:
    from gorgon.checkpoints.gguf.families import Translation
    from gorgon.checkpoints.gguf.views import View

_SUMMARY_FILE = "gguf.json"
_SUMMARY_VERSION = 1


class GgufCheckpoint(Checkpoint):
    """Opens a GGUF file, or any shard of a split one. `hub` is the commit that it came from, if it was named so."""

    def __init__(self, name: str, path: Path, hub: Contents | None = None) -> None:
        self._paths = _shard_paths(path)
        self._views: dict[str, View] | None = None
        self._views_lock = threading.Lock()
        key = {"gguf": self.stamp(), "version": _SUMMARY_VERSION}
        self.text_folder = cached_folder(key, name, self._derived_files)
        summary = read_json(self.text_folder / _SUMMARY_FILE)
        self._projector: Projector | None = None
        if summary["may_see"] and (candidates := find_projectors(path, hub)):
            self._choose_projector(name, key, candidates)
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

    def vision_checkpoint(self) -> Checkpoint:
        return self._projector.open() if self._projector else self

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
        from gorgon.checkpoints.gguf.summary import source_name

        model = translate(read_shards(self._paths))
        if source := source_name(model.header.metadata):
            model.config["_name_or_path"] = source
        return model

    def _choose_projector(self, name: str, key: dict[str, Any], candidates: list[Projector]) -> None:
        """Moves `text_folder` to a copy that has the config and the image settings of the model with its tower."""
        summaries = [(each.path.name, each.summary(name)) for each in candidates]
        plain = self.text_folder

        def make_files() -> dict[str, bytes]:
            return read_folder(plain) | seeing_files(self._translate(), summaries)

        self.text_folder = cached_folder(key | {"projectors": summaries}, name, make_files)
        if (choice := self.text_folder / CHOICE_FILE).is_file():
            self._projector = candidates[read_json(choice)["index"]]

    def _derived_files(self) -> dict[str, bytes]:
        from gorgon.checkpoints.gguf.summary import conversion_note, file_type
        from gorgon.checkpoints.gguf.tokenizer import text_files
        from gorgon.checkpoints.gguf.towers import may_see

        model = self._translate()
        header = model.header
        self._views = model.views
        self.shapes = {name: view.shape for name, view in model.views.items()}
        summary = {
            "shapes": self.shapes,
            "formats": {name: view.format for name, view in model.views.items() if view.is_matrix},
            "stored_as": file_type(header),
            "conversion_note": conversion_note(header.path.name, model.views),
            "fingerprint": super().fingerprint(),
            "may_see": may_see(model),
        }
        refusal = (
            f"{header.path.name} has no mmproj file beside it, so it takes only text; "
            "if the model sees images, put its mmproj*.gguf in the same folder"
        )
        return {
            **({IMAGE_SETTINGS_FILE: dump_settings(refusal)} if summary["may_see"] else {}),
            **text_files(header.metadata, header.path),
            "config.json": json.dumps(model.config, indent=2).encode(),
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
