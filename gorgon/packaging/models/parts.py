"""The things on disk that belong to models: downloads, entries of the JIT cache, trained heads and calibrations."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gorgon.cache import Cache, folder_bytes
from gorgon.checkpoints.hub.folders import ADAPTER_CONFIG, choose_weights, config_name
from gorgon.checkpoints.hub.gguf_files import gguf_models, is_projector, shard_names, tag_of
from gorgon.checkpoints.hub.names import MAIN, HubName
from gorgon.checkpoints.hub.snapshots import cache_folder, cached_contents
from gorgon.compiler.models import check_family
from gorgon.errors import GorgonError
from gorgon.formats.tensor_file import TensorFile
from gorgon.home import gorgon_home
from gorgon.support.files import one_line, read_json


@dataclass(frozen=True)
class Part:
    kind: str
    label: str
    size_bytes: int
    path: Path
    owner: str  # the name of the model that it was made for
    files: frozenset[str] = frozenset()  # real paths, where a load may have read it as a source

    def remove(self) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Entry(Part):
    """An entry of the JIT cache."""

    def remove(self) -> None:
        Cache().remove([self.path.name])


@dataclass(frozen=True)
class Trained(Part):
    """Heads or a calibration, which took long to make. They are filed under the fingerprint of their model."""

    @property
    def fingerprint(self) -> str:
        return self.path.stem

    def remove(self) -> None:
        with _removing(self.path):
            if self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path)
            else:
                self.path.unlink()


@dataclass(frozen=True)
class Download(Part):
    """One model's files in one snapshot of huggingface_hub's cache: a GGUF model, or else all the other files."""

    repo: str = ""
    names: frozenset[str] = frozenset()
    has_ref: bool = False  # a branch or a tag points at the snapshot
    is_runnable: bool = False

    @property
    def commit(self) -> str:
        return self.path.name

    def remove(self) -> None:
        scan = _scan_hub()
        for repo, revision in _revisions(scan):
            if revision.snapshot_path == self.path:
                files = [file for file in revision.files if _name(file, revision) in self.names]
                alone = replace(scan, repos=frozenset([repo]))  # a copy of a repository has the same commits
                whole = len(files) == len(revision.files)
                with _removing(self.path):
                    (alone.delete_revisions(self.commit) if whole else alone.delete_files(*files)).execute()


def entries(cache: Cache) -> list[Entry]:
    return [Entry(entry.kind, entry.label, entry.size_bytes, entry.path, entry.model_name) for entry in cache.entries()]


def trained() -> Iterator[Trained]:
    for folder in sorted((gorgon_home() / "heads").glob("[!.]*/")):
        configs = sorted(folder.rglob("config.json"))
        if configs:
            kinds = ", ".join(path.name for path in sorted(folder.glob("[!.]*/")))
            owner = next(filter(None, map(_base_model, configs)), folder.name)
            files = frozenset(os.path.realpath(path) for path in folder.rglob("*"))
            yield Trained("heads", f"{owner} ({kinds})", folder_bytes(folder), folder, owner, files)
    for path in sorted((gorgon_home() / "calibrations").glob("[!.]*.safetensors")):
        owner = path.stem
        with contextlib.suppress(GorgonError):
            owner = TensorFile(path).metadata.get("model", owner)
        yield Trained("calibration", owner, folder_bytes(path), path, owner)


def downloads() -> Iterator[Download]:
    """Yields what huggingface_hub's cache holds, whichever tool fetched it."""
    for repo, revision in _revisions(_scan_hub()):
        ref = MAIN if MAIN in revision.refs else min(revision.refs, default=revision.commit_hash)
        name = HubName(repo.repo_id, ref)
        files = {_name(file, revision): file for file in revision.files}
        models = gguf_models(files)
        groups = {_gguf_name(name, model, models): files.keys() & shard_names(model) for model in models}
        if len(groups) == 1:  # several models share a projector, which then stands alone
            groups[next(iter(groups))].update(filter(is_projector, files))
        if (rest := set(files).difference(*groups.values())) or not groups:
            groups[name] = rest
        for owner, names in groups.items():
            sizes = {os.path.realpath(files[file].file_path): files[file].size_on_disk for file in names}
            yield Download(
                kind="download",
                label=f"{replace(owner, revision=MAIN)} (commit {revision.commit_hash[:7]})",
                size_bytes=sum(sizes.values()),
                path=revision.snapshot_path,
                owner=str(owner),
                files=frozenset(sizes),
                repo=repo.repo_id,
                names=frozenset(names),
                has_ref=bool(revision.refs),
                is_runnable=bool(owner.tag) or _is_runnable(revision.snapshot_path, names),
            )


def _gguf_name(name: HubName, file: str, downloaded: list[str]) -> HubName:
    """The repository's other files decide which tag is unambiguous, as far as they are known."""
    contents = cached_contents(replace(name, path=file))
    return contents.name if contents else replace(name, tag=tag_of(file, downloaded))


def _is_runnable(snapshot: Path, names: set[str]) -> bool:
    """Other tools keep their models in the same cache."""
    if ADAPTER_CONFIG in names or choose_weights(names) is None:
        return ADAPTER_CONFIG in names
    try:
        check_family(read_json(snapshot / config_name(names)), snapshot.name)
    except GorgonError:
        return False
    return True


def _base_model(config: Path) -> str | None:
    try:
        return str(read_json(config)["gorgon"]["base_model"])
    except (GorgonError, LookupError, TypeError):
        return None


def _scan_hub() -> Any:
    import huggingface_hub

    try:
        return huggingface_hub.scan_cache_dir(cache_folder()) if cache_folder().is_dir() else None
    except OSError as error:
        raise GorgonError(f"cannot list {cache_folder()}: {one_line(error)}; check its permissions") from error


def _revisions(scan: Any) -> list[tuple[Any, Any]]:
    repos = [repo for repo in scan.repos if repo.repo_type == "model"] if scan else []
    pairs = [(repo, revision) for repo in repos for revision in repo.revisions]
    return sorted(pairs, key=lambda pair: pair[1].snapshot_path)


def _name(file: Any, revision: Any) -> str:
    return file.file_path.relative_to(revision.snapshot_path).as_posix()


@contextlib.contextmanager
def _removing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GorgonError(f"cannot remove {path}: {one_line(error)}; check its permissions") from error
