"""Remembers that a bundle's weights matched their hash, so that only the first load reads them whole.

A record is one line: "gorgon-verified VERSION SHA256 SIZE MTIME_NS CTIME_NS INODE". The embedded runtime shares it.

<home>/verified/<inode>-<size>       where it is kept if possible, which leaves the bundle as it was made
<bundle>/.<name>.verified            where it is kept otherwise, as on Android
"""

import contextlib
import os
import re
import sys
from pathlib import Path

from gorgon.support.files import expand_home, file_sha256

RECORD_NAME = re.compile(r"\.\w+\.safetensors\.verified")  # of one that lies in a bundle
_VERSION = 1
_ALWAYS_HASH_BYTES = 4 * 2**20  # a file up to this size takes milliseconds, and gets no record


def matches(path: Path, digest: str, trust_records: bool = True) -> bool:
    """Returns whether the file has that SHA-256, or had it when it last had this size, these times and this inode."""
    status = path.stat()  # before the hashing, so that a change meanwhile voids the record
    if status.st_size <= _ALWAYS_HASH_BYTES:
        return file_sha256(path) == digest
    identity = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
    record = f"gorgon-verified {_VERSION} {digest} {identity}\n".encode()
    places = (_home() / "verified" / f"{status.st_ino}-{status.st_size}", path.with_name(f".{path.name}.verified"))
    if trust_records and any(_holds(place, record) for place in places):
        return True
    if file_sha256(path) != digest:
        for place in places:  # a failing disk changes bytes and leaves the times
            with contextlib.suppress(OSError):
                place.unlink()
        return False
    for place in places:
        with contextlib.suppress(OSError):
            _write(place, record)
            break
    return True


def _home() -> Path:
    """Finds Gorgon's home as the embedded runtime does, since the runtime wheel lacks `gorgon.home`."""
    if home := os.environ.get("GORGON_HOME"):
        return expand_home(home)
    if sys.platform == "win32":
        return expand_home(os.environ.get("LOCALAPPDATA") or "~/AppData/Local") / "gorgon" / "Cache"
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return expand_home(os.environ.get("XDG_CACHE_HOME") or usual) / "gorgon"


def _holds(place: Path, record: bytes) -> bool:
    try:
        return place.stat().st_size == len(record) and place.read_bytes() == record
    except OSError:
        return False


def _write(place: Path, record: bytes) -> None:
    """A record that is cut short matches nothing, so it needs no atomic write. A link in its place is not followed."""
    place.parent.mkdir(parents=True, exist_ok=True)
    place.unlink(missing_ok=True)
    with place.open("xb") as file:
        file.write(record)
