"""A GGUF's projector (mmproj), which holds its vision tower in a file of its own.

A library needs only the projector's header, so one on the Hub is downloaded when the first image comes. As in
`checkpoint.py`, a cached start imports no more of this package.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.hub.download import fetch_file
from gorgon.checkpoints.hub.folders import file_names
from gorgon.checkpoints.hub.gguf_files import projectors
from gorgon.checkpoints.hub.snapshots import Contents
from gorgon.checkpoints.text import cached_folder
from gorgon.checkpoints.text.images import image_settings
from gorgon.errors import GorgonError
from gorgon.formats.images import IMAGE_SETTINGS_FILE, dump_settings
from gorgon.support.files import read_json

if TYPE_CHECKING:
    from gorgon.checkpoints.gguf.families import Translation
    from gorgon.checkpoints.gguf.towers import Tower

CHOICE_FILE = "projector.json"
_SUMMARY_FILE = "tower.json"
_HELD_TENSORS = 8  # a weight joins up to six, which conversion reads by runs of rows


class ProjectorCheckpoint(Checkpoint):
    """Presents a projector's tensors under transformers' names, as floats. The model's config describes them."""

    def __init__(self, path: Path) -> None:
        super().__init__(path.name, path.parent)
        self._path = path
        self._whole = functools.lru_cache(_HELD_TENSORS)(lambda name: self.tower.presented[name].read())

    @functools.cached_property
    def tower(self) -> "Tower":
        from gorgon.checkpoints.gguf.header import read_header
        from gorgon.checkpoints.gguf.towers import translate_tower

        return translate_tower(read_header(self._path))

    @functools.cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tower.presented.items()}

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        return self._whole(name)[... if rows is None else rows]

    def weight_paths(self) -> list[Path]:
        return [self._path]

    def _read_config(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Projector:
    """A file that may be a model's projector."""

    path: Path
    hub: Contents | None = None  # the commit that has it

    def open(self) -> ProjectorCheckpoint:
        if self.hub and not self.path.is_file():
            fetch_file(self.hub, self._hub_path)
        return ProjectorCheckpoint(self.path)

    def summary(self, label: str) -> dict[str, Any]:
        """Returns what the header says, or why it cannot be read. A failure is tried again at the next start."""
        try:
            identity = [self.hub.commit, self._hub_path] if self.hub else ProjectorCheckpoint(self.path).stamp()
            folder = cached_folder({"projector": identity}, label, self._summary_files)
            return read_json(folder / _SUMMARY_FILE)
        except GorgonError as error:
            return {"refusal": str(error)}

    @property
    def _hub_path(self) -> str:
        assert self.hub
        return self.path.relative_to(self.hub.snapshot).as_posix()

    def _summary_files(self) -> dict[str, bytes]:
        from gorgon.checkpoints.gguf.remote import remote_header
        from gorgon.checkpoints.gguf.towers import translate_tower

        if self.hub and not self.path.is_file():
            tower = translate_tower(remote_header(self.hub, self._hub_path))
        else:
            tower = ProjectorCheckpoint(self.path).tower
        summary = {"kind": tower.kind, "width": tower.text_width, "config": tower.config, "processor": tower.processor}
        return {_SUMMARY_FILE: json.dumps(summary).encode()}


def find_projectors(model: Path, hub: Contents | None) -> list[Projector]:
    """Returns the candidates, best first. A repository is taken to hold one model, so only its best is asked for."""
    if hub is None:
        try:
            return [Projector(model.with_name(name)) for name in projectors(file_names(model.parent), model.name)]
        except GorgonError:  # the text needs no right to list the folder
            return []
    paths = [hub.snapshot / name for name in hub.projectors]
    return [Projector(path, hub) for path in sorted(paths, key=lambda path: not path.is_file())[:1]]


def seeing_files(model: "Translation", summaries: Sequence[tuple[str, dict[str, Any]]]) -> dict[str, bytes]:
    """Returns the text files that change with the first of these named projectors that fits, or else its refusal."""
    refusals = []
    for index, (name, summary) in enumerate(summaries):
        try:
            config = _config_with(model, name, summary)
            settings = image_settings(config, summary["processor"])
        except GorgonError as error:
            refusals.append(str(error))
            continue
        return {
            "config.json": json.dumps(config, indent=2).encode(),
            IMAGE_SETTINGS_FILE: dump_settings(settings),
            CHOICE_FILE: json.dumps({"index": index}).encode(),
        }
    return {IMAGE_SETTINGS_FILE: dump_settings(refusals[0])}


def _config_with(model: "Translation", name: str, summary: dict[str, Any]) -> dict[str, Any]:
    from gorgon.checkpoints.gguf.towers import TOWERS

    if "refusal" in summary:
        raise GorgonError(summary["refusal"])
    tower = TOWERS[summary["kind"]]
    if not tower.suits(model) or summary["width"] != model.hidden:
        raise GorgonError(f"{name} is the projector of another model; put this one's own mmproj file beside it")
    text = tower.text_config(model)
    shared = {key: text[key] for key in ("tie_word_embeddings", "_name_or_path") if key in text}
    return {
        "model_type": tower.families[model.config["model_type"]],
        "text_config": text,
        **shared,
        **summary["config"],
    }
