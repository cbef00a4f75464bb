"""Reads text and JSON files however an editor saved them, and writes files whole, with errors that name the file."""

import codecs
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from gorgon.errors import GorgonError

LFS_POINTER = "version https://git-lfs"
# What the tokenizer may read, and so what a download fetches and a bundle copies.
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "config.json",
)


def one_line(text: object, limit: int = 300) -> str:
    """Makes another library's message fit for quoting in a GorgonError."""
    line = " ".join(str(text).split())
    return line if len(line) <= limit else line[: limit - 3] + "..."


def expand_home(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises for an unknown user


def file_sha256(path: str | os.PathLike[str]) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def unreadable(path: Path, error: OSError) -> GorgonError:
    """Returns the error to raise when opening or reading `path` failed."""
    if isinstance(error, FileNotFoundError):
        return GorgonError(f"{path} is missing; check the path, or download the file again")
    return GorgonError(f"cannot read {path}: {error.strerror or one_line(error)}; check the path and its permissions")


def lfs_pointer(path: Path) -> GorgonError:
    return GorgonError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")


def read_text(path: str | os.PathLike[str]) -> str:
    """Returns the file's text, without a byte-order mark and with every line ending as a newline."""
    path = Path(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error
    return decode_text(data, str(path))


def decode_text(data: bytes, origin: str) -> str:
    """Does for bytes what `read_text` does for a file. `origin` names them in errors."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise GorgonError(
            f"{origin}, line {line}: not valid {encoding.upper()} text; save the file as UTF-8"
        ) from error
    if "\0" in text:  # UTF-16 without its mark, and UTF-32, decode without an error
        line = text.count("\n", 0, text.index("\0")) + 1
        raise GorgonError(f"{origin}, line {line}: a zero byte, which is not text; save the file as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the JSON object that the file holds."""
    text = read_text(path)
    if text.startswith(LFS_POINTER):
        raise lfs_pointer(Path(path))
    cure = "correct the file or download it again"
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise GorgonError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}); {cure}") from error
    except (RecursionError, ValueError) as error:
        raise GorgonError(f"{path} is not usable JSON ({one_line(error)}); {cure}") from error
    if not isinstance(value, dict):
        raise GorgonError(f"{path}, line 1: expected a JSON object, found {type(value).__name__}; {cure}")
    return value


def write_atomically(path: Path, data: bytes, private: bool = False, parents: bool = False) -> None:
    """Replaces the file whole or not at all. Only its owner can read a `private` one. `parents` makes its folder."""
    try:
        if parents:
            path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
            partial = Path(folder) / path.name
            partial.touch(mode=0o600 if private else 0o666)
            partial.write_bytes(data)
            partial.replace(path)
    except OSError as error:
        raise GorgonError(
            f"cannot write {path}: {error.strerror or one_line(error)}; free some space or choose a writable folder"
        ) from error
