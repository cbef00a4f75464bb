"""Tells which model each thing on disk belongs to.

The records of loads say so exactly. What no record lists, because `gorgon package`, the first release or another tool
made it, goes by the name that it carries.
"""

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from gorgon.cache import Cache
from gorgon.checkpoints.adapters import is_adapter
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.hub.gguf_files import model_stem
from gorgon.checkpoints.hub.names import parse_name
from gorgon.checkpoints.hub.snapshots import cached_contents
from gorgon.checkpoints.sources import Source, own_path, spellings_of
from gorgon.errors import GorgonError
from gorgon.packaging.jit.loads import Load, entries_in_use, read_loads
from gorgon.packaging.models import parts
from gorgon.packaging.models.parts import Download, Entry, Part, Trained
from gorgon.support.files import expand_home

_MAIN_ENTRIES = ("weights", "library")  # any other entry alone does not make a model


@dataclass(eq=False)
class Model:
    name: str  # an absolute path, a name on the Hub, or only the name that its parts carry
    loads: list[Load] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    is_listed: bool = True  # off for another tool's downloads, and those that only serve other models

    @property
    def source(self) -> Source | None:
        return self.loads[0].sources["model"] if self.loads else None

    @property
    def titles(self) -> set[str]:
        return {self.name, *(load.title for load in self.loads)}

    def is_converted(self, cache: Cache) -> bool:
        return any(load.has_its_weights(cache) for load in self.loads)


def is_source(part: Part, source: Source) -> bool:
    """Returns whether the part holds the source's weights. Two commits of a repository may share those."""
    is_other_commit = isinstance(part, Download) and source.commit not in (None, part.commit)
    return not is_other_commit and not part.files.isdisjoint(source.files)


def uses(load: Load, part: Part) -> bool:
    if isinstance(part, Entry):
        return part.path.name in load.entries
    if isinstance(part, Trained) and part.fingerprint == load.fingerprint:
        return True
    return any(is_source(part, source) for source in load.sources.values())


class Inventory:
    def __init__(self) -> None:
        self.cache = Cache()
        self.loads = read_loads(self.cache)
        self._models: dict[str, Model] = {}
        for load in self.loads:
            self._model(load.model).loads.append(load)
        self._add_downloads()
        self._add_entries()
        self._add_trained()

    @property
    def models(self) -> list[Model]:
        return sorted(self._models.values(), key=lambda model: model.name.lower())

    def listed(self) -> list[Model]:
        return [model for model in self.models if model.is_listed and model.parts]

    def find(self, text: str) -> Model:
        """Returns the model that a name loads or, failing that, the only one that the name can be short for."""
        is_path = expand_home(text).exists()  # as in a load, it comes before a repository of the same name
        name = None if is_path else parse_name(text)
        spellings = {os.path.realpath(expand_home(text))} if is_path else spellings_of(text)
        if name and (contents := cached_contents(name)):
            spellings.add(str(contents.name))
        short = {text, str(name)} if name else {text, model_stem(Path(os.path.realpath(text)).name)}

        def is_own_path(model: Model) -> bool:
            return model.name == own_path(text) and not expand_home(text).is_dir()

        def is_exact(model: Model) -> bool:
            known = (load.sources["model"].spellings for load in model.loads)
            return not spellings.isdisjoint({model.name}.union(*known))

        def is_short_for(model: Model) -> bool:
            if model.loads and not name:  # a path means that very model, and not another in a folder of the same name
                return not is_path and text in model.titles
            full = parse_name(model.name)
            if is_path and full:
                return False
            return model.name in short or bool(name and full and str(name) == full.repo)

        for candidates in (self.listed(), self.models):
            for matches in (is_own_path, is_exact, is_short_for):
                found = [model for model in candidates if matches(model)]
                if len(found) == 1:
                    is_by_name = found[0].loads or name or (text == found[0].name and not is_path)
                    return found[0] if is_by_name else _without_namesakes(found[0], text)
                if found:
                    names = ", ".join(model.name for model in found)
                    raise GorgonError(f"{text} may stand for several models; give one of {names}")
        raise GorgonError(f"nothing is on disk for {text}; `gorgon models list` shows the names")

    def _model(self, name: str) -> Model:
        return self._models.setdefault(name, Model(name))

    def _add_downloads(self) -> None:
        for part in parts.downloads():
            users = {load.model for load in self.loads if any(_fetched(part, each) for each in load.sources.values())}
            owner = self._model(part.owner)
            if not owner.loads:
                owner.is_listed = part.is_runnable and not users
            for name in {part.owner, *users}:
                self._model(name).parts.append(part)

    def _add_entries(self) -> None:
        recorded = entries_in_use(self.loads)
        for part in sorted(parts.entries(self.cache), key=lambda part: part.kind not in _MAIN_ENTRIES):
            if part.path.name in recorded:
                owners = [model for model in self.models if any(uses(load, part) for load in model.loads)]
            else:
                owners = [model for model in self.models if part.owner in model.titles]
            if part.kind in _MAIN_ENTRIES:
                self._give(part, owners)
            else:
                for owner in owners:
                    owner.parts.append(part)

    def _add_trained(self) -> None:
        for part in parts.trained():
            names = {load.model for load in self.loads if load.fingerprint == part.fingerprint}
            # A folder's name is too weak a reason to take hours of training for its model's.
            self._give(part, [self._model(name) for name in names])

    def _give(self, part: Part, owners: list[Model]) -> None:
        for owner in owners or [self._model(part.owner)]:
            owner.parts.append(part)
            owner.is_listed = True


def _without_namesakes(model: Model, path: str) -> Model:
    """Heads carry only a folder's name, which many folders have, so the weights must tell whose they are."""
    trained = [part for part in model.parts if isinstance(part, Trained)]
    if not trained:
        return model
    fingerprint = None
    if not is_adapter(expand_home(path)):  # opening one may download its base
        with contextlib.suppress(GorgonError):
            fingerprint = Checkpoint.open(path).fingerprint()
    foreign = [part for part in trained if part.fingerprint != fingerprint]
    own = [part for part in model.parts if part not in foreign]
    if not own:
        raise GorgonError(f"nothing on disk is known to be for {path}; what was trained is listed as {model.name}")
    return replace(model, parts=own)


def _fetched(part: Download, source: Source) -> bool:
    return source.commit is not None and is_source(part, source)
