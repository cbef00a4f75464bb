"""Describes the files that a model's name stands for, so that it can be told later whether they changed or went."""

import hashlib
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

from gorgon.checkpoints.hub.folders import adapter_files, choose_weights, file_names, listed_shards
from gorgon.checkpoints.hub.gguf_files import shard_names
from gorgon.checkpoints.hub.locating import local_place
from gorgon.checkpoints.hub.names import HubName, hub_name, parse_name
from gorgon.checkpoints.hub.snapshots import cached_contents
from gorgon.errors import GorgonError
from gorgon.support.files import expand_home


@dataclass(frozen=True)
class Source:
    name: str  # an absolute path, or the shortest name on the Hub
    spellings: list[str]
    place: str  # the folder, or the GGUF file
    files: list[str]  # the real paths of the weights
    version: str  # changes with the weights
    commit: str | None = None  # None for the user's own files


def find_source(model: str | os.PathLike[str]) -> Source | None:
    """Returns the source if its weights are on this machine. It never uses the network."""
    try:
        name = hub_name(model)
        return _downloaded(name) if name else _local(model)
    except (GorgonError, OSError):
        return None


def is_gone(model: str | os.PathLike[str]) -> bool:
    """Returns whether the weights are absent. A user's files that are only damaged are not, and get their error."""
    try:
        name = hub_name(model)
    except GorgonError:
        return True
    try:
        return (_downloaded(name) if name else _local(model)) is None
    except (GorgonError, OSError):
        return name is not None


def spellings_of(model: str | os.PathLike[str]) -> set[str]:
    """Returns the forms under which a name may be among a source's `spellings`. Its files need not exist."""
    path = expand_home(model)
    spellings = {os.path.abspath(path), os.path.realpath(path)}  # noqa: PTH100 - this drops `..` and keeps links
    if name := parse_name(os.fspath(model)):
        spellings.add(_spell(name))
    return spellings


def _spell(name: HubName) -> str:
    return str(replace(name, tag=name.tag and name.tag.upper()))


def _downloaded(name: HubName) -> Source | None:
    contents = cached_contents(name)
    paths = _weight_paths(contents.place) if contents else []
    if not (contents and paths and all(path.is_file() for path in paths)):
        return None
    spellings = sorted({_spell(other) for other in contents.spellings()})
    files = [str(path.resolve()) for path in paths]  # the cache names each file by its contents
    return Source(str(contents.name), spellings, str(contents.place), files, _digest(files), contents.commit)


def _local(model: str | os.PathLike[str]) -> Source | None:
    place = local_place(model)
    paths = [path for path in _weight_paths(place) if path.is_file()]
    if all(path.suffix == ".json" for path in paths):
        return None
    spellings = sorted({str(place), *filter(os.path.isabs, spellings_of(model))})
    files = [str(path.resolve()) for path in paths]
    states = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in map(os.stat, files)]
    return Source(str(place), spellings, str(place), files, _digest([files, states]))


def _weight_paths(place: Path) -> list[Path]:
    """Returns the files that should hold the weights. An adapter's config is among them, since it scales them."""
    if not place.is_dir():
        return [place.with_name(name) for name in shard_names(place.name)]
    names = file_names(place)
    main = choose_weights(names)
    own = listed_shards(place / main) if main else []
    adapter = adapter_files(names)
    return [place / name for name in (*own, *(adapter if len(adapter) > 1 else ()))]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
