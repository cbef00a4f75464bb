"""The record in each entry, which lists its files with their hashes."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from gorgon.cache.disk import sync
from gorgon.support.files import file_sha256

RECORD_NAME = ".entry.json"
_RECORD_VERSION = 1
_ALWAYS_HASH_BYTES = 32 * 2**20  # a larger file is hashed only when its times have changed
# What reading a record that is missing, or damaged in any way, can raise.
BAD_RECORD = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


def seal(folder: Path, entry_name: str, label: str, tags: Mapping[str, str]) -> None:
    """Flushes the files of a new entry to the disk, and adds their record."""
    files = {}
    for path in sorted(folder.rglob("*")):
        sync(path)
        if path.is_file():
            files[path.relative_to(folder).as_posix()] = {**_file_state(path), "sha256": file_sha256(path)}
    created = datetime.now(UTC).timestamp()
    record = {"version": _RECORD_VERSION, "name": entry_name, "label": label, "created": created}
    write_record(folder / RECORD_NAME, {**record, "tags": dict(tags), "files": files})
    sync(folder)


def check_files(entry: Path, files: dict[str, Any]) -> dict[str, Any]:
    """Returns a record's `files` with the present times of the large ones. It raises a `BAD_RECORD` if one differs."""
    checked = {}
    for name, recorded in files.items():
        state = _file_state(entry / name)
        large = state["size"] > _ALWAYS_HASH_BYTES
        trusted = large and state.items() <= recorded.items()
        if state["size"] != recorded["size"] or not (trusted or file_sha256(entry / name) == recorded["sha256"]):
            raise ValueError(f"{name} is not the file that was recorded")
        checked[name] = recorded | state if large else recorded
    return checked


def read_record(entry: Path) -> dict[str, Any]:
    record = json.loads((entry / RECORD_NAME).read_bytes())
    if record["version"] != _RECORD_VERSION or record["name"] != entry.name:
        raise ValueError("the record is of another version or entry")
    return record


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps(record, indent=1))
    sync(path)


def _file_state(path: Path) -> dict[str, int]:
    stat = path.stat()
    return {"size": stat.st_size, "mtime_ns": stat.st_mtime_ns, "ctime_ns": stat.st_ctime_ns}
