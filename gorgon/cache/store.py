"""Builds, finds and removes the entries of the JIT cache, safely among several processes."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gorgon.cache.disk import folder_bytes, remove_path, sync
from gorgon.cache.policy import JitPolicy
from gorgon.cache.records import BAD_RECORD, RECORD_NAME, check_files, read_record, seal, write_record
from gorgon.errors import GorgonError
from gorgon.home import gorgon_home
from gorgon.support.files import one_line
from gorgon.support.full_disk import reporting_full_disk

_ENTRY_NAME = re.compile(r"(?P<kind>\w[\w.-]*)-[0-9a-f]{32}")
_TEMPORARY_NAME = re.compile(rf"\.(?P<entry>{_ENTRY_NAME.pattern})\.[0-9a-f]+\.tmp")

_watched: ContextVar[set[Path] | None] = ContextVar("watched", default=None)


@dataclass(frozen=True)
class CacheEntry:
    kind: str
    label: str
    path: Path
    size_bytes: int
    created: datetime
    tags: dict[str, str] = field(default_factory=dict)  # what its maker noted, to know it again by

    @property
    def model_name(self) -> str:
        """The label without the details in brackets at its end."""
        return re.sub(r" \([^()]*\)$", "", self.label)


class Cache:
    """The entries in the `jit` folder of `root`, which is `gorgon_home()` by default."""

    def __init__(self, root: str | os.PathLike[str] | None = None, policy: JitPolicy | None = None) -> None:
        self.root = gorgon_home() if root is None else Path(root).absolute()
        self.folder = self.root / "jit"
        self.policy = policy or JitPolicy.from_environment()

    def path(self, kind: str, key: Mapping[str, Any]) -> Path:
        """Returns where the entry is, or would be."""
        return self.folder / _entry_name(kind, key)

    def obtain(
        self,
        kind: str,
        key: Mapping[str, Any],
        label: str,
        build: Callable[[Path], None],
        tags: Mapping[str, str] | None = None,
    ) -> Path:
        """Returns the entry's folder.

        If it must be made, `build` fills an empty folder that is then moved into place.
        """
        if self.policy is JitPolicy.OFF:
            raise GorgonError(
                f"the JIT policy is OFF, so {label} cannot be compiled on load; "
                "make a bundle with `gorgon compile MODEL -o DIR` and load that, or set GORGON_JIT_POLICY=ON"
            )
        entry = self.path(kind, key)
        if (watched := _watched.get()) is not None:
            watched.add(entry)
        # A hit takes no lock, so it works on a read-only disk.
        if self.policy is not JitPolicy.REDO and self.is_sound(entry.name):
            return entry
        if self.policy is JitPolicy.READONLY:
            raise GorgonError(
                f"the JIT policy is READONLY and the {kind} entry for {label} is "
                f"{'damaged in' if os.path.lexists(entry) else 'missing from'} {self.folder}; "
                "run once with GORGON_JIT_POLICY=ON, or load a bundle made by `gorgon compile`"
            )
        try:
            with reporting_full_disk(self.folder, "set GORGON_HOME"):
                self._sweep()
                with self._lock(entry.name, wait=True):
                    # Another process may have built it while this one waited.
                    if self.policy is JitPolicy.REDO or not self.is_sound(entry.name):
                        self._build(entry, label, build, tags or {})
        except OSError as error:
            raise GorgonError(
                f"cannot build {label} in {self.folder}: {one_line(error)}; "
                "free some space (`gorgon cache clear`), or set GORGON_HOME to a writable folder"
            ) from error
        return entry

    def must_build(self, kind: str) -> bool:
        """Returns whether an entry of that kind is sure to be built, whatever its key."""
        holds_one = any(name["kind"] == kind for _, name in self._matching(_ENTRY_NAME))
        return self.policy is JitPolicy.REDO or (self.policy is JitPolicy.ON and not holds_one)

    def entries(self) -> list[CacheEntry]:
        """Returns every entry, oldest first.

        Those with an unreadable record are listed too, since they take up space.
        """
        entries = []
        for path, name in self._matching(_ENTRY_NAME):
            try:
                record = read_record(path)
                label = str(record["label"])
                tags = dict(record.get("tags", {}))
                created = datetime.fromtimestamp(record["created"], UTC)
            except BAD_RECORD:
                try:
                    label = "(damaged)"
                    tags = {}
                    created = datetime.fromtimestamp(path.lstat().st_mtime, UTC)
                except OSError:
                    continue  # removed meanwhile
            entries.append(CacheEntry(name["kind"], label, path, folder_bytes(path), created.astimezone(), tags))
        return sorted(entries, key=lambda entry: entry.created)

    def clear(self) -> int:
        """Removes every entry that is not being built, and returns the number of bytes freed."""
        return self.remove(path.name for path, _ in self._matching(_ENTRY_NAME))

    def remove(self, names: Iterable[str]) -> int:
        """Removes those of these entries that are not being built, and returns the number of bytes freed."""
        try:
            freed = self._sweep()
            for path in [self.folder / name for name in names if _ENTRY_NAME.fullmatch(name)]:
                with self._lock(path.name, wait=False) as locked:
                    if locked and os.path.lexists(path):
                        freed += remove_path(path.rename(_temporary(path)))
        except OSError as error:
            raise GorgonError(f"cannot clear {self.folder}: {one_line(error)}; check its permissions") from error
        return freed

    def is_sound(self, entry_name: str) -> bool:
        """Returns whether the entry's files are those that its record lists."""
        entry = self.folder / entry_name
        try:
            record = read_record(entry)
            files = check_files(entry, record["files"])
        except BAD_RECORD:
            return False
        if files != record["files"] and self.policy is not JitPolicy.READONLY:
            self._refresh(entry, record | {"files": files})
        return True

    def _refresh(self, entry: Path, record: dict[str, Any]) -> None:
        """Notes the new times of files that were copied or touched, so that they are not hashed on every start."""
        with contextlib.suppress(*BAD_RECORD), self._lock(entry.name, wait=False) as locked:
            if locked and read_record(entry)["created"] == record["created"]:
                temporary = _temporary(entry)
                write_record(temporary, record)
                temporary.replace(entry / RECORD_NAME)

    def _build(self, entry: Path, label: str, build: Callable[[Path], None], tags: Mapping[str, str]) -> None:
        # The lock's last holder may have been killed while this process waited for it.
        for path, name in self._matching(_TEMPORARY_NAME):
            if name["entry"] == entry.name:
                remove_path(path)
        fresh = _temporary(entry)
        old = _temporary(entry)
        try:
            fresh.mkdir()
            build(fresh)
            seal(fresh, entry.name, label, tags)
            if os.path.lexists(entry):
                entry.rename(old)
            fresh.rename(entry)
            sync(self.folder)
        finally:
            remove_path(fresh)
            remove_path(old)

    def _sweep(self) -> int:
        """Removes what killed processes left behind, and returns its size."""
        freed = 0
        for path, name in self._matching(_TEMPORARY_NAME):
            with self._lock(name["entry"], wait=False) as locked:
                freed += remove_path(path) if locked else 0
        return freed

    def _matching(self, pattern: re.Pattern[str]) -> list[tuple[Path, re.Match[str]]]:
        try:
            return [(path, name) for path in self.folder.iterdir() if (name := pattern.fullmatch(path.name))]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise GorgonError(f"cannot list {self.folder}: {error.strerror}; check its permissions") from error

    @contextlib.contextmanager
    def _lock(self, name: str, wait: bool) -> Iterator[bool]:
        """Yields whether the entry's lock was taken, as it always is with `wait`."""
        import filelock  # slow to import, and a hit does not need it

        locks = self.folder / ".locks"
        locks.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(locks / name)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=wait)
        try:
            yield lock.is_locked
        finally:
            lock.release()


@contextlib.contextmanager
def watching() -> Iterator[set[Path]]:
    """Yields a set that gains each entry which this thread asks any cache for."""
    entries: set[Path] = set()
    token = _watched.set(entries)
    try:
        yield entries
    finally:
        _watched.reset(token)


def _entry_name(kind: str, key: Mapping[str, Any]) -> str:
    canonical = json.dumps(dict(key), sort_keys=True, separators=(",", ":"))
    name = f"{kind}-{hashlib.sha256(canonical.encode()).hexdigest()[:32]}"
    if not _ENTRY_NAME.fullmatch(name):
        raise ValueError(f"the cache kind {kind!r} is not a plain name")
    return name


def _temporary(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.{os.urandom(6).hex()}.tmp")
