"""Digests of Gorgon's own source, which keep a cache entry from outliving the code that made it."""

import functools
import hashlib
from pathlib import Path

PACKAGE_FOLDER = Path(__file__).parent.parent


def source_files(package: str) -> list[Path]:
    """Returns every file below one of Gorgon's folders, such as "compiler" or "runtime/native"."""
    paths = (PACKAGE_FOLDER / package).rglob("[!.]*")
    files = sorted(path for path in paths if path.is_file() and path.parent.name != "__pycache__")
    if not files:
        raise RuntimeError(f"gorgon/{package} holds no source; it may have moved")
    return files


@functools.cache
def source_digest(*packages: str) -> str:
    """Returns a digest of whole folders, so that no list of files has to be kept up to date."""
    return files_digest([path for package in packages for path in source_files(package)], PACKAGE_FOLDER)


def files_digest(paths: list[Path], root: Path) -> str:
    """Returns a digest of the files' contents, and of their names below `root`."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()
