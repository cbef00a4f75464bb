"""Reads the header of one GGUF file, and checks it against the file's size.

The `gguf` package's own reader makes numpy views for every string, which takes over ten seconds and 500 MB for a
vocabulary of 150,000 tokens. It also trusts every count, so a damaged file can keep it busy until memory runs out.
"""

import io
import math
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, Keys

from gorgon.errors import GorgonError
from gorgon.support.files import LFS_POINTER, lfs_pointer, one_line, unreadable

_MAGIC = b"GGUF"
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")  # GGML, GGMF and GGJT, as little-endian words
_VERSIONS = (2, 3)  # which differ only in that 3 may be big-endian
_MAX_AXES = 4
# Each is several times what any model needs. Together they bound the time and memory that a damaged file can take.
_MAX_HEADER_BYTES = 128 << 20
_MAX_ENTRIES = 1 << 17  # of keys, and of tensors
_MAX_STRINGS = 1 << 22  # in all arrays together
_MAX_NAME_BYTES = 1 << 16
_QUOTED_CHARACTERS = 80

_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    GGUFValueType.UINT8: "u1",
    GGUFValueType.INT8: "i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class TensorInfo:
    path: Path
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.kind]
        return math.prod(self.shape) // block_values * block_bytes


@dataclass(frozen=True)
class Header:
    path: Path
    # Values are str, int, float, bool, lists of str, or numpy arrays. Bytes that are not UTF-8 are surrogate escapes.
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(path: str | os.PathLike[str]) -> Header:
    path = Path(path)
    try:
        with path.open("rb") as file:
            return parse_header(path, file, os.fstat(file.fileno()).st_size)
    except OSError as error:
        raise unreadable(path, error) from error


def parse_header(path: Path, file: io.BufferedReader, size: int) -> Header:
    """Reads a file of `size` bytes from its start, without seeking, so it may be a download."""
    return _Parser(path, file, size).header()


def damaged(path: Path, reason: str) -> GorgonError:
    return GorgonError(f"{path} is not a valid GGUF file: {reason}; download or convert it again")


def unsupported(path: Path, what: str) -> GorgonError:
    return GorgonError(f"{path} {what}, which Gorgon does not support; use another model, or another GGUF of this one")


def quoted(value: object) -> str:
    """Makes anything from a file fit for a message."""
    if isinstance(value, str | list | np.ndarray):
        value = value[:_QUOTED_CHARACTERS]
    return one_line(repr(value.tolist() if isinstance(value, np.ndarray) else value), _QUOTED_CHARACTERS)


class _Parser:
    def __init__(self, path: Path, file: io.BufferedReader, size: int) -> None:
        self._path = path
        self._file = file
        self._size = size
        self._position = 0
        self._strings_left = _MAX_STRINGS

    def header(self) -> Header:
        self._check_opening()
        tensor_count = self._count("tensors", _MAX_ENTRIES)
        key_count = self._count("keys", _MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name(metadata)
            metadata[key] = self._value(key)
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._name(tensors)
            tensors[name] = self._tensor(name)
        alignment = metadata.get(Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
        return Header(self._path, metadata, self._placed(tensors, alignment))

    def _check_opening(self) -> None:
        if self._file.peek(len(LFS_POINTER)).startswith(LFS_POINTER.encode()):
            raise lfs_pointer(self._path)
        magic = self._take(len(_MAGIC))
        if magic in _OLDER_MAGICS:
            raise GorgonError(f"{self._path} is in the GGML format that came before GGUF; use a GGUF of the model")
        if magic != _MAGIC:
            raise damaged(self._path, f"it starts with {magic!r}")
        version = self._take(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise GorgonError(f"{self._path} is big-endian; use a little-endian GGUF of the model")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise GorgonError(f"{self._path} has GGUF version {number}; Gorgon reads versions 2 and 3")

    def _name(self, taken: dict[str, Any]) -> str:
        name = self._take(self._count("bytes in a name", _MAX_NAME_BYTES)).decode(errors="surrogateescape")
        if not name or name in taken:
            raise damaged(self._path, f"it lists {quoted(name)} twice" if name else "a key or a tensor has no name")
        return name

    def _value(self, key: str) -> Any:
        kind = self._integer(4)
        if kind != GGUFValueType.ARRAY:
            [value] = self._values(key, kind, 1)
            return value if isinstance(value, str) else value.item()
        kind = self._integer(4)
        return self._values(key, kind, self._count(f"items in {quoted(key)}", _MAX_HEADER_BYTES))

    def _values(self, key: str, kind: int, count: int) -> list[str] | np.ndarray:
        if kind in _NUMBERS:
            dtype = np.dtype(_NUMBERS[GGUFValueType(kind)])
            return np.frombuffer(self._take(count * dtype.itemsize), dtype)
        if kind != GGUFValueType.STRING:  # llama.cpp does not read arrays of arrays either
            raise damaged(self._path, f"{quoted(key)} has the unknown type {kind}")
        self._strings_left -= count
        if self._strings_left < 0:
            raise damaged(self._path, f"it claims {count:,} strings in {quoted(key)}")
        take = self._take
        return [take(*_LENGTH.unpack(take(_LENGTH.size))).decode(errors="surrogateescape") for _ in range(count)]

    def _tensor(self, name: str) -> TensorInfo:
        axes = self._integer(4)
        if axes > _MAX_AXES:
            raise damaged(self._path, f"it claims {axes:,} axes for {quoted(name)}")
        shape = tuple(reversed([self._integer(8) for _ in range(axes)])) or (1,)
        number = self._integer(4)
        if number not in GGML_QUANT_SIZES:
            raise GorgonError(
                f"{self._path} stores {quoted(name)} as the unknown type {number}; "
                "use another quantisation of the model, or run `pip install --upgrade gguf`"
            )
        kind = GGMLQuantizationType(number)
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[kind][0]:
            raise damaged(self._path, f"{quoted(name)} has the shape {list(shape)}, which {kind.name} cannot hold")
        return TensorInfo(self._path, kind, shape, self._integer(8))

    def _placed(self, tensors: dict[str, TensorInfo], alignment: Any) -> dict[str, TensorInfo]:
        """Checks that the tensors lie end to end inside the file, and makes their offsets absolute."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise damaged(self._path, f"its alignment of {quoted(alignment)} is not a power of two")
        data_start = self._position + -self._position % alignment
        end = 0
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset != end + -end % alignment:
                raise damaged(self._path, f"{quoted(name)} does not start where the tensor before it ends")
            end = tensor.offset + tensor.nbytes
        if tensors and data_start + end > self._size:
            raise self._cut_short(data_start + end)
        return {name: replace(tensor, offset=data_start + tensor.offset) for name, tensor in tensors.items()}

    def _count(self, what: str, most: int) -> int:
        count = self._integer(8)
        if count > most:
            raise damaged(self._path, f"it claims {count:,} {what}")
        return count

    def _integer(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _take(self, count: int) -> bytes:
        self._position += count
        if self._position > _MAX_HEADER_BYTES:
            raise damaged(self._path, f"it claims a header of at least {self._position:,} bytes")
        if self._position > self._size or len(data := self._file.read(count)) < count:
            raise self._cut_short(self._position)
        return data

    def _cut_short(self, needed: int) -> GorgonError:
        return GorgonError(
            f"{self._path} is cut short: it has {self._size:,} bytes of at least {needed:,}; download it again"
        )
