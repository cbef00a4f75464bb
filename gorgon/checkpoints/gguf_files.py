"""Recognises GGUF files, and picks one model's files out of a folder or a repository."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from gorgon.support.files import unreadable

SUFFIX = ".gguf"

_MAGIC = b"GGUF"
_SHARD = re.compile(r"-\d{5}-of-\d{5}$")
# Files that accompany a model. A quantiser may also put "imatrix" in a model's name, but then a type follows it.
_COMPANION = re.compile(r"mmproj|imatrix(?!.*(?<![a-z0-9])(i?q\d|b?f16|f32|mxfp4))", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Returns whether a file is named as a GGUF or begins as one. Ollama's blobs have no suffix."""
    if path.suffix.lower() == SUFFIX:
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError as error:
        raise unreadable(path, error) from error


def model_stem(name: str) -> str:
    """Returns a file's name without its suffix and its shard number."""
    return _SHARD.sub("", name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name)


def gguf_models(names: Iterable[str]) -> dict[str, list[str]]:
    """Groups the GGUF files among `names` by model: each stem has its one file, or its shards in order."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        base = PurePosixPath(name).name
        if base.lower().endswith(SUFFIX) and not base.startswith(".") and not _COMPANION.search(base):
            models.setdefault(model_stem(name), []).append(name)
    return models
