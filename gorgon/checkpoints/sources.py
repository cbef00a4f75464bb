"""Describes the files that a model's name stands for, so that it can be told later whether they changed or went."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from gorgon.checkpoints.derived import digest_of
from gorgon.checkpoints.hub.folders import adapter_files, choose_weights, file_names, listed_shards, small_files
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
    text_version: str = ""  # changes with the config, the tokenizer and the chat template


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
    spellings = {os.path.realpath(expand_home(model))}  # a link stands for where it leads now, not for where it led
    if name := parse_name(os.fspath(model)):
        spellings.add(_spell(name))
    return spellings


def own_path(model: str | os.PathLike[str]) -> str:
    """Returns the absolute path with every link resolved but its last part."""
    path = expand_home(model)
    return os.path.normpath(Path(os.path.realpath(path.parent), path.name))


def _spell(name: HubName) -> str:
    return str(replace(name, tag=name.tag and name.tag.upper()))


def _downloaded(name: HubName) -> Source | None:
    contents = cached_contents(name)
    paths = _weight_paths(contents.place) if contents else []
    if not (contents and paths and all(path.is_file() for path in paths)):
        return None
    spellings = sorted({_spell(other) for other in contents.spellings()})
    files = [str(path.resolve()) for path in paths]  # the cache names each file by its contents
    texts = digest_of([str(path.resolve()) for path in _small_paths(contents.place)])
    return Source(str(contents.name), spellings, str(contents.place), files, digest_of(files), contents.commit, texts)


def _local(model: str | os.PathLike[str]) -> Source | None:
    place = local_place(model)
    paths = [path for path in _weight_paths(place) if path.is_file()]
    if all(path.suffix == ".json" for path in paths):
        return None
    spellings = sorted({str(place), own_path(model), os.path.realpath(expand_home(model))})
    files = [str(path.resolve()) for path in paths]
    states = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in map(os.stat, files)]
    texts = digest_of([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in _small_paths(place)])
    return Source(str(place), spellings, str(place), files, digest_of(files, states), text_version=texts)


def _weight_paths(place: Path) -> list[Path]:
    """Returns the files that should hold the weights. An adapter's config is among them, since it scales them."""
    if not place.is_dir():
        return [place.with_name(name) for name in shard_names(place.name)]
    names = file_names(place)
    main = choose_weights(names)
    own = listed_shards(place / main) if main else []
    adapter = adapter_files(names)
    return [place / name for name in (*own, *(adapter if len(adapter) > 1 else ()))]


def _small_paths(place: Path) -> list[Path]:
    return [place / name for name in small_files(file_names(place))] if place.is_dir() else []
