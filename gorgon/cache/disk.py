"""Flushes, measures and removes files and folders."""

import contextlib
import os
import shutil
from pathlib import Path


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def folder_bytes(path: Path) -> int:
    """Returns the size of a file, or of all below a folder. Links are not followed."""
    total = 0
    with contextlib.suppress(OSError):
        for file in path.rglob("*") if path.is_dir() and not path.is_symlink() else [path]:
            total += 0 if file.is_dir() else file.lstat().st_size
    return total


def remove_path(path: Path) -> int:
    """Removes a file or folder as far as it can, never following links, and returns the number of bytes freed."""
    size = folder_bytes(path)
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()
    return size - folder_bytes(path)
