"""Reads and writes safetensors files a piece at a time.

The `safetensors` library maps whole files, which counts towards resident memory, needs every tensor at once to write,
and does not give the offsets that the runtime maps weights by.
"""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gorgon.errors import GorgonError
from gorgon.support.files import LFS_POINTER, lfs_pointer, one_line, unreadable

DATA_ALIGNMENT = 4096
_HUGE_PAGE = 2 * 2**20
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPE_CODES = {name: code for code, name in _DTYPE_NAMES.items()}


def raw_dtype(name: str) -> np.dtype:
    """The dtype of that name or, for the floats that numpy lacks, unsigned integers of the same width."""
    return np.dtype("uint16" if name == "bfloat16" else "uint8" if name.startswith("float8") else name)


@dataclass(frozen=True)
class TensorEntry:
    dtype_name: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int

    @property
    def dtype(self) -> np.dtype:
        raw = raw_dtype(self.dtype_name)
        if raw.name == self.dtype_name:
            return raw
        import ml_dtypes  # takes up to a second, half of a cached start

        return np.dtype(getattr(ml_dtypes, self.dtype_name))


class TensorFile:
    """A safetensors file whose header has been checked against its size. Holds no descriptor and no mapping."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        header, data_start, size = self._read_header()
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        if not isinstance(self.metadata, dict):
            raise self._damaged("its metadata is not an object")
        self.entries = {name: self._parse_entry(name, fields, data_start) for name, fields in header.items()}
        self._check_layout(data_start, size)

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        """A tensor, or `tensor[rows]`, in its stored dtype."""
        return self.read_raw(name, rows).view(self._entry(name).dtype)

    def read_raw(self, name: str, rows: slice | None = None) -> np.ndarray:
        """Reads like `read`, but in the `raw_dtype`."""
        shape = self._entry(name).shape
        if rows is None:
            return self.read_flat(name, 0, math.prod(shape)).reshape(shape)
        wanted = range(shape[0])[rows]
        first, count = (min(wanted[0], wanted[-1]), abs(wanted[-1] - wanted[0]) + 1) if wanted else (0, 0)
        width = math.prod(shape[1:])
        return self.read_flat(name, first * width, count * width).reshape(count, *shape[1:])[:: wanted.step]

    def read_flat(self, name: str, start: int, count: int) -> np.ndarray:
        """`tensor.ravel()[start : start + count]` in the `raw_dtype`, reading only those bytes."""
        entry = self._entry(name)
        values = np.empty(max(0, min(count, math.prod(entry.shape) - start)), raw_dtype(entry.dtype_name))
        rest = values.view(np.uint8).data
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(entry.offset + start * values.itemsize)
                while len(rest):
                    received = file.readinto(rest)
                    if not received:
                        raise GorgonError(f"{self.path} was cut short while it was being read; download it again")
                    rest = rest[received:]
        except OSError as error:
            raise unreadable(self.path, error) from error
        return values

    def _entry(self, name: str) -> TensorEntry:
        if name not in self.entries:
            raise GorgonError(f"{self.path} has no tensor {name!r}; check that it is the right file for this model")
        return self.entries[name]

    def _read_header(self) -> tuple[dict[str, Any], int, int]:
        try:
            with self.path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                opening = file.read(len(LFS_POINTER))
                if opening == LFS_POINTER.encode():
                    raise lfs_pointer(self.path)
                if size <= _LENGTH_BYTES:
                    raise GorgonError(f"{self.path} is cut short: it has only {size} bytes; download it again")
                length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
                if length > _MAX_HEADER_BYTES:
                    raise self._damaged("it has no header")
                if _LENGTH_BYTES + length > size:
                    raise self._cut_short(size, _LENGTH_BYTES + length)
                file.seek(_LENGTH_BYTES)
                header = json.loads(file.read(length))
        except OSError as error:
            raise unreadable(self.path, error) from error
        except (ValueError, RecursionError) as error:
            raise self._damaged("its header is not JSON") from error
        if not isinstance(header, dict):
            raise self._damaged("its header is not an object")
        return header, _LENGTH_BYTES + length, size

    def _parse_entry(self, name: str, fields: Any, data_start: int) -> TensorEntry:
        match fields:
            case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]} if all(
                type(number) is int and number >= 0 for number in (*shape, begin, end)
            ):
                if code not in _DTYPE_NAMES:
                    raise GorgonError(
                        f"{self.path} stores {name!r} as {code!r}, which is not supported; use bf16, f16 or f32 weights"
                    )
                if end - begin == math.prod(shape) * raw_dtype(_DTYPE_NAMES[code]).itemsize:
                    return TensorEntry(_DTYPE_NAMES[code], tuple(shape), data_start + begin, end - begin)
        raise self._damaged(f"the entry of {name!r} is inconsistent")

    def _check_layout(self, data_start: int, size: int) -> None:
        end = data_start
        for offset, nbytes in sorted((entry.offset, entry.nbytes) for entry in self.entries.values()):
            if offset != end:
                raise self._damaged("its tensors overlap or leave gaps")
            end += nbytes
        if size < end:
            raise self._cut_short(size, end)
        if size > end:
            raise self._damaged(f"{size - end:,} bytes follow its last tensor")

    def _cut_short(self, size: int, needed: int) -> GorgonError:
        return GorgonError(f"{self.path} is cut short: it has {size:,} bytes of at least {needed:,}; download it again")

    def _damaged(self, reason: str) -> GorgonError:
        return GorgonError(f"{self.path} is not a valid safetensors file: {reason}; download it again")


def write_tensor_file(
    path: str | os.PathLike[str],
    specs: Sequence[tuple[str, DTypeLike, Sequence[int]]],
    chunks: Iterable[np.ndarray],
    metadata: dict[str, str],
) -> None:
    """Streams `chunks`, the bytes of the tensors in `specs` in order, into a file whose data starts on a page."""
    path = Path(path)
    header, expected = _encode_header(specs, metadata)
    # Writing in place would crash any process that has the old file mapped.
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            pieces = (np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data for chunk in chunks)
            written = sum(map(file.write, _in_huge_pages(chain([memoryview(header)], pieces)))) - len(header)
        if written != expected:
            raise ValueError(f"the tensors of {path} take {expected} bytes, but the chunks held {written}")
        partial.replace(path)
    except OSError as error:
        raise GorgonError(
            f"cannot write {path}: {error.strerror or one_line(error)}; free some space or choose a writable folder"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _in_huge_pages(pieces: Iterable[memoryview]) -> Iterator[bytearray]:
    """Regroups bytes into whole huge pages, and a rest. Linux caches a file in pieces no larger than its writes."""
    page = bytearray()
    for piece in pieces:
        while len(piece) >= (room := _HUGE_PAGE - len(page)):
            page += piece[:room]
            yield page
            page = bytearray()
            piece = piece[room:]
        page += piece
    yield page


def _encode_header(
    specs: Sequence[tuple[str, DTypeLike, Sequence[int]]], metadata: dict[str, str]
) -> tuple[bytes, int]:
    """The bytes that precede the data, and the size of the data."""
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("safetensors metadata values must be strings")
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, dtype_like, sizes in specs:
        if name in header:
            raise ValueError(f"tensor {name!r} is listed twice")
        dtype, shape = np.dtype(dtype_like), [int(size) for size in sizes]
        begin, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPE_CODES[dtype.name], "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % DATA_ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text, end
