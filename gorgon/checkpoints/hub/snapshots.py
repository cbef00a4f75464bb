"""Finds models in huggingface_hub's cache, without the network.

Only huggingface_hub writes to its cache. It is read directly, because importing that library and asking the Hub would
take much of a cached start's time.
"""

import os
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from gorgon.checkpoints.embedder_files import MODULES_FILE, embedder_sources, is_encoder
from gorgon.checkpoints.hub.folders import (
    CONFIG_FILES,
    adapter_files,
    config_name,
    holds_only_gguf,
    small_files,
    weight_files,
)
from gorgon.checkpoints.hub.gguf_files import (
    choose_gguf,
    gguf_models,
    has_suffix,
    model_stem,
    projectors,
    shard_names,
    tag_of,
)
from gorgon.checkpoints.hub.names import COMMIT, HubName
from gorgon.errors import GorgonError
from gorgon.support.files import TEXT_FILES, expand_home, read_json

_USUAL_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json")


def cache_folder() -> Path:
    """Returns the folder of huggingface_hub's cache, by that library's rules."""
    home = os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return expand_home(os.path.expandvars(folder)).absolute()


def free_bytes() -> int:
    """Returns the room on the disk that downloads go to."""
    folder = cache_folder()
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free


def repo_folder(repo: str) -> Path:
    return cache_folder() / f"models--{repo.replace('/', '--')}"


class Contents:
    """What a name stands for among the files of one commit: a GGUF file, or else a folder."""

    def __init__(self, name: HubName, commit: str, listing: Collection[str]) -> None:
        self.commit = commit
        self.snapshot = repo_folder(name.repo) / "snapshots" / commit
        path = PurePosixPath(name.path)
        # The address of any other file, such as config.json, stands for its folder.
        folder = path.parent if name.path in listing else path
        self.prefix = f"{folder}/" if folder.name else ""
        self.names = {file.removeprefix(self.prefix) for file in listing if file.startswith(self.prefix)}
        self.gguf: str | None = None
        where = str(replace(name, tag=None, path=""))
        if has_suffix(name.path) and name.path in listing:
            self.gguf = name.path
        elif name.path and not self.names:
            raise GorgonError(f"{where} has nothing called {name.path}; check the address")
        elif name.tag or holds_only_gguf(self.names):
            self.gguf = choose_gguf([self.prefix + file for file in self.names], name.tag, where)
        self._name = name
        self._listing = listing

    @property
    def place(self) -> Path:
        """The folder, or the first of the GGUF files."""
        return self.snapshot / (shard_names(self.gguf)[0] if self.gguf else self.prefix)

    @property
    def name(self) -> HubName:
        """The one name that all the spellings of this model share."""
        if self.gguf:
            return replace(self._name, tag=tag_of(self.gguf, gguf_models(self._listing)), path="")
        return replace(self._name, path=self.prefix.rstrip("/"))

    @property
    def projectors(self) -> list[str]:
        """The paths of the GGUF's mmproj files in the repository, best first."""
        return projectors(self._listing, self.gguf) if self.gguf else []

    def spellings(self) -> list[HubName]:
        """Returns the usual names of this model."""
        names = [self.name, self._name]
        if self.gguf:
            whole = replace(self._name, tag=None, path="")
            names += [replace(whole, path=file) for file in shard_names(self.gguf)]
            try:
                default = Contents(whole, self.commit, self._listing).gguf
            except GorgonError:
                default = None
            if default and model_stem(default) == model_stem(self.gguf):
                names.append(whole)
        return names

    def has_files(self, weights: bool) -> bool:
        """Returns whether the config and the weights are downloaded. Text files are judged apart."""
        if self.gguf:
            return all((self.snapshot / file).is_file() for file in shard_names(self.gguf))
        folder = self.place
        if not any((folder / file).is_file() for file in CONFIG_FILES):
            return False
        if not all((folder / file).is_file() for file in adapter_files(self.names)):
            return False
        try:
            return not weights or bool(weight_files(folder))
        except GorgonError:
            return False

    def has_all_small_files(self) -> bool:
        """Returns whether the cache tells of each small file that it lacks that the repository has none."""
        return bool(self.gguf) or all(map(self.has_or_lacks, (*TEXT_FILES, *small_files(self.names))))

    def has_usual_text_files(self) -> bool:
        listed = (*self.names.intersection(TEXT_FILES), *(embedder_sources(self.names) if self._pools else ()))
        return all(map(self.has_or_lacks, (*_USUAL_TEXT_FILES, *listed)))

    @property
    def _pools(self) -> bool:
        """A decoder without its modules.json is a sound language model, but an encoder would pool wrongly."""
        if MODULES_FILE not in self.names:
            return False
        return (self.place / MODULES_FILE).is_file() or is_encoder(read_json(self.place / config_name(self.names)))

    def has_or_lacks(self, file: str) -> bool:
        """Returns whether a file is downloaded, or known not to exist."""
        # `hf_hub_download` leaves this marker, and so did the first release.
        marker = self.snapshot.parents[1] / ".no_exist" / self.commit / self.prefix / file
        if (self.place / file).is_file() or marker.exists():
            return True
        return file not in self.names and bool(_recorded_listing(self.snapshot))


def cached_contents(name: HubName) -> Contents | None:
    """Returns what the name stood for when it was last downloaded, if the cache knows."""
    folder = repo_folder(name.repo)
    try:
        is_commit = COMMIT.fullmatch(name.revision)
        commit = name.revision if is_commit else (folder / "refs" / name.revision).read_text().strip()
        if not COMMIT.fullmatch(commit):
            return None
        snapshot = folder / "snapshots" / commit
        return Contents(name, commit, _recorded_listing(snapshot) or files_below(snapshot))
    except (OSError, ValueError, GorgonError):  # the Hub may know better
        return None


def files_below(snapshot: Path) -> list[str]:
    return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())


def _recorded_listing(snapshot: Path) -> Collection[str]:
    """Returns the repository's files as `snapshot_download` recorded them; empty if it did not."""
    try:
        files = read_json(snapshot.parents[1] / "trees" / f"{snapshot.name}.json").get("files")
    except GorgonError:
        return ()
    return files if isinstance(files, dict) else ()
