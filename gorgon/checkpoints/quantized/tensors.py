"""Reads the stored tensors of quantised matrices by output, whichever way round they lie, and unpacks their bits."""

import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from gorgon.formats.tensor_file import TensorEntry, raw_dtype
from gorgon.support.arithmetic import ceil_div

# A column is spread over its whole tensor, so one pass over the tensor gathers a band of many columns.
_BAND_BYTES = 16 << 20
_PIECE_BYTES = 1 << 20  # of that pass, which are transposed while they are in the CPU's cache
_HELD_BYTES = 128 << 20


class File(Protocol):
    entries: dict[str, TensorEntry]

    def read_flat(self, name: str, start: int, count: int) -> np.ndarray: ...


class RecentArrays:
    """Keeps the arrays that were used last, up to a total size. Threads that want the same one make it once."""

    def __init__(self) -> None:
        self._arrays: OrderedDict[Hashable, np.ndarray] = OrderedDict()
        self._bytes = 0
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        with self._lock:
            if key not in self._arrays:
                self._arrays[key] = make()
                self._bytes += self._arrays[key].nbytes
                while len(self._arrays) > 1 and self._bytes > _HELD_BYTES:
                    self._bytes -= self._arrays.popitem(last=False)[1].nbytes
            self._arrays.move_to_end(key)
            return self._arrays[key]


@dataclass(frozen=True)
class Part:
    """A stored tensor, seen as a matrix for each expert. A tensor that is no stack has only expert 0."""

    file: File
    name: str
    height: int
    width: int
    bands: RecentArrays | None = None  # if the tensor is stored as [width, height]

    @property
    def dtype_name(self) -> str:
        return self.file.entries[self.name].dtype_name

    @property
    def item_bits(self) -> int:
        return 8 * raw_dtype(self.dtype_name).itemsize

    def raw(self, expert: int, start: int, stop: int) -> np.ndarray:
        """Returns [stop - start, width] in the `raw_dtype`. The range must not be empty."""
        if self.bands is None:
            first = (expert * self.height + start) * self.width
            return self.file.read_flat(self.name, first, (stop - start) * self.width).reshape(-1, self.width)
        step = max(1, _BAND_BYTES * 8 // (self.width * self.item_bits))
        pieces = []
        for first in range(start - start % step, stop, step):
            gather = functools.partial(self._columns, first, min(first + step, self.height))
            pieces.append(self.bands.get((self.name, first), gather)[max(start - first, 0) : stop - first])
        return np.concatenate(pieces)

    def floats(self, expert: int, start: int, stop: int) -> np.ndarray:
        """Returns the rows as float32. Unsigned bytes are E8M0 exponents."""
        raw = self.raw(expert, start, stop)
        if self.dtype_name == "bfloat16":
            return np.left_shift(raw, 16, dtype=np.uint32).view(np.float32)
        if raw.dtype == np.uint8:
            return float8_values("float8_e8m0fnu" if self.dtype_name == "uint8" else self.dtype_name)[raw]
        return raw.astype(np.float32)

    def _columns(self, start: int, stop: int) -> np.ndarray:
        band = np.empty((stop - start, self.width), raw_dtype(self.dtype_name))
        step = max(1, _PIECE_BYTES // (self.height * band.itemsize))
        for first in range(0, self.width, step):
            piece = self.file.read_flat(self.name, first * self.height, step * self.height).reshape(-1, self.height)
            band[:, first : first + step] = piece[:, start:stop].T
        return band


class Malformed(Exception):
    """Says what is wrong with the tensors of a quantised matrix."""


class StoredTensors:
    """A checkpoint's tensors as they are stored. It notes those that are taken as parts of quantised matrices."""

    def __init__(self, files: Mapping[str, File]) -> None:
        self._files = files
        self.taken: set[str] = set()
        self.recent = RecentArrays()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def entry(self, name: str) -> TensorEntry:
        if name not in self._files:
            raise Malformed(f"{name!r} is missing")
        return self._files[name].entries[name]

    def shape(self, name: str, *dimensions: int) -> tuple[int, ...]:
        """Returns the shape of a tensor, which must have one of these numbers of dimensions and not be empty."""
        shape = self.entry(name).shape
        if len(shape) not in dimensions or 0 in shape:
            raise Malformed(f"{name!r} has the shape {list(shape)}")
        return shape

    def take(self, name: str, shape: tuple[int, ...], *kinds: str, transposed: bool = False) -> Part:
        """Returns a tensor as [..., height, width]. Its dtype's name must contain one of `kinds`."""
        entry = self.entry(name)
        *stack, height, width = shape
        wanted = (*stack, width, height) if transposed else shape
        if _long_axes(entry.shape) != _long_axes(wanted):
            raise Malformed(f"{name!r} has the shape {list(entry.shape)}, not {list(wanted)}")
        if not any(kind in entry.dtype_name for kind in kinds):
            raise Malformed(f"{name!r} is stored as {entry.dtype_name}")
        self.taken.add(name)
        return Part(self._files[name], name, height, width, self.recent if transposed else None)

    def integers(self, name: str, count: int) -> np.ndarray:
        return self.take(name, (1, count), "int").raw(0, 0, 1)[0]


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


@functools.cache
def float8_values(dtype_name: str) -> np.ndarray:
    """Returns the float32 that each byte stands for."""
    import ml_dtypes  # slow to import, and a cached start has no need of it

    return np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype_name)).astype(np.float32)


def unpack(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Returns the first `count` fields of each row as uint8. A row is one stream of bits, the lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data[:, :count]
    if bits == 4:
        pairs = data.astype(np.uint16)
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)[:, :count]
    fields = np.unpackbits(data, axis=1, count=count * bits, bitorder="little").reshape(len(data), count, bits)
    return fields @ (1 << np.arange(bits, dtype=np.uint8))


def unpack_down(
    part: Part, bits: int, expert: int, start: int, stop: int, order: np.ndarray | None = None
) -> np.ndarray:
    """Returns rows of fields that are packed along the part's height. A word holds its row i in field `order[i]`."""
    # A unit is the fewest words that hold whole fields.
    unit_bits = math.lcm(bits, part.item_bits)
    unit_words = unit_bits // part.item_bits
    unit_fields = unit_bits // bits
    first = start // unit_fields
    words = part.raw(expert, first * unit_words, min(ceil_div(stop, unit_fields) * unit_words, part.height))
    rows = np.arange(start, stop) - first * unit_fields
    if order is not None:
        rows += order[rows % unit_fields] - rows % unit_fields
    return unpack(words.T, bits, len(words) * part.item_bits // bits).T[rows]
