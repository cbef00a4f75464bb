"""The record of each load: which sources and settings gave which entries of the JIT cache.

<home>/jit/.loads/<hash>.json     one for each model, settings and target
"""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from gorgon.cache import Cache
from gorgon.checkpoints.derived import digest_of
from gorgon.checkpoints.sources import Source, is_gone
from gorgon.errors import GorgonError
from gorgon.support.files import write_atomically

LOAD_FORMAT_VERSION = 1

WEIGHT_ROLES = ("model", "adapter", "base")  # the sources of the model's own weights; a base is a lone adapter's
NAMED_ROLES = (*WEIGHT_ROLES, "draft")  # those without which the load cannot be done again
FOUND_ROLE = "drafter"  # the one that `auto` found

_FOLDER = ".loads"


@dataclass(frozen=True)
class Load:
    title: str  # the engine's name
    drafter_name: str
    sources: dict[str, Source]  # by role
    settings: dict[str, Any]  # the arguments of `Engine` that shape the files
    default_quantization: str | None  # what "auto" stands for, unless that is the checkpoint's own formats
    target: str
    request: str  # from which another library can be compiled for the same weights
    recipes: str  # a digest, which such a library must match
    fingerprint: str
    converter: str  # digests of Gorgon's source
    compiler: str
    # These are relative to the cache's folder.
    library: str
    weights: list[str]
    text: str
    learned: str | None
    derived: list[str]  # what opening the sources keeps, such as the summary of a header
    sees_images: bool = False
    vision: str | None = None  # the tower's weights, once an image has called for them

    @property
    def model(self) -> str:
        return self.sources["model"].name

    @property
    def entries(self) -> set[str]:
        paths = (self.library, *self.weights, self.text, self.learned, self.vision, *self.derived)
        return {entry_of(path) for path in paths if path}

    def named_sources(self) -> list[Source]:
        return [source for role, source in self.sources.items() if role in NAMED_ROLES]

    def has_its_sources(self) -> bool:
        return not any(is_gone(source.name) for source in self.named_sources())

    def has_its_weights(self, cache: Cache) -> bool:
        """Returns whether all that only the sources could give again is in the cache, and intact."""
        return all(cache.is_sound(entry_of(path)) for path in (*self.weights, self.text))

    def path(self, cache: Cache) -> Path:
        return load_path(cache, self.model, self.settings, self.target)

    def write(self, cache: Cache) -> None:
        """A lost record costs only the means to run without the source, so it is no reason to stop a load."""
        record = json.dumps({"format_version": LOAD_FORMAT_VERSION, **asdict(self)})
        with contextlib.suppress(GorgonError):
            write_atomically(self.path(cache), record.encode(), parents=True)


def entry_of(path: str) -> str:
    return PurePosixPath(path).parts[0]


def load_path(cache: Cache, model: str, settings: dict[str, Any], target: str) -> Path:
    return cache.folder / _FOLDER / f"{digest_of(model, settings, target)[:32]}.json"


def read_load(path: Path) -> Load | None:
    """Returns None for a record that is missing, damaged or of another version. The next load writes it anew."""
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format_version") != LOAD_FORMAT_VERSION:
            return None
        fields["sources"] = {role: Source(**source) for role, source in fields["sources"].items()}
        load = Load(**fields)
        return load if load.model and load.entries else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def read_loads(cache: Cache) -> list[Load]:
    return [load for path in sorted((cache.folder / _FOLDER).glob("*.json")) if (load := read_load(path))]


def entries_in_use(loads: Iterable[Load]) -> set[str]:
    return {entry for load in loads for entry in load.entries}
