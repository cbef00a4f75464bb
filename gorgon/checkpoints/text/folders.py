"""Keeps text files that are derived from a checkpoint, so that they are made once."""

import atexit
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from gorgon.cache import Cache, JitPolicy
from gorgon.errors import GorgonError
from gorgon.formats.images import IMAGE_SETTINGS_FILE
from gorgon.support.files import TEXT_FILES, unreadable
from gorgon.support.full_disk import reporting_full_disk
from gorgon.support.sources import source_digest

_KIND = "text"
_MAKER_PACKAGES = ("checkpoints",)


def cached_folder(key: Mapping[str, Any], label: str, make_files: Callable[[], dict[str, bytes]]) -> Path:
    """Returns a folder of the files that `make_files` gives. `key` holds whatever they depend on but Gorgon's code.

    Where the JIT policy forbids writing to the cache, the folder lasts as long as the process.
    """

    def fill(folder: Path) -> None:
        for name, content in make_files().items():
            (folder / name).write_bytes(content)

    cache = Cache()
    key = {"files": dict(key), "maker": source_digest(*_MAKER_PACKAGES)}
    if cache.policy in (JitPolicy.ON, JitPolicy.REDO):
        return cache.obtain(_KIND, key, label, fill)
    if cache.policy is JitPolicy.READONLY:
        with contextlib.suppress(GorgonError):  # a miss
            return cache.obtain(_KIND, key, label, fill)
    with reporting_full_disk("the temporary folder", "set TMPDIR"):
        folder = Path(tempfile.mkdtemp(prefix="gorgon-text-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        fill(folder)
    return folder


def read_folder(folder: Path) -> dict[str, bytes]:
    """Returns the contents of those `TEXT_FILES` that the folder has, and of its image settings."""
    names = (*TEXT_FILES, IMAGE_SETTINGS_FILE)
    try:
        return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}
    except OSError as error:
        raise unreadable(Path(error.filename or folder), error) from error
