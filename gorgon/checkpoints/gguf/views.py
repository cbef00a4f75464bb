"""Reads one of transformers' tensors out of a GGUF, undoing what llama.cpp's converter did to it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from gorgon.checkpoints.gguf.blocks import is_repacked, to_codes, weight_format
from gorgon.checkpoints.runs import consecutive_runs, overlaps
from gorgon.errors import GorgonError
from gorgon.formats.weights import Codes
from gorgon.formats.weights.planes import QUANTIZED_GROUP
from gorgon.support.arithmetic import ceil_div
from gorgon.support.files import unreadable

_FLOAT_FORMAT = "f16"
_WIDEST_FORMAT = "q8"  # for rows whose codes no one format holds


@dataclass(frozen=True)
class Piece:
    """Rows that lie one after another in a file."""

    path: Path
    offset: int
    kind: GGMLQuantizationType
    rows: int
    row_bytes: int
    order: np.ndarray | None = None  # where each row is stored, if the converter moved them

    def split(self, lengths: Sequence[int]) -> list["Piece"]:
        bounds = pairwise(accumulate(lengths, initial=0))
        return [replace(self, offset=self.offset + start * self.row_bytes, rows=stop - start) for start, stop in bounds]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns those rows as uint8 [rows, bytes of a row], and reads no others."""
        if self.order is None:
            return self._read_runs([(start, stop)])
        wanted = self.order[start:stop]
        stored = np.sort(wanted)
        return self._read_runs(consecutive_runs(stored))[np.searchsorted(stored, wanted)]

    def _read_runs(self, runs: list[tuple[int, int]]) -> np.ndarray:
        raw = np.empty(sum(stop - start for start, stop in runs) * self.row_bytes, np.uint8)
        rest = raw.data
        try:
            with self.path.open("rb") as file:
                for start, stop in runs:
                    size = (stop - start) * self.row_bytes
                    file.seek(self.offset + start * self.row_bytes)
                    if file.readinto(rest[:size]) < size:
                        raise GorgonError(f"{self.path} was cut short while it was being read; download it again")
                    rest = rest[size:]
        except OSError as error:
            raise unreadable(self.path, error) from error
        return raw.reshape(-1, self.row_bytes)


@dataclass(frozen=True)
class View:
    """A tensor whose rows are those of `pieces`, end to end. In a stack of experts they run through all the experts."""

    shape: tuple[int, ...]
    pieces: Sequence[Piece] = ()  # none for a bias that the file leaves out, which is zeros
    is_matrix: bool = False
    transposed: bool = False  # whether the file's rows are the tensor's columns, or each expert's
    alternating: bool = False  # whether each expert's outputs come from its two pieces in turn
    columns: np.ndarray | None = None  # where each column is stored, if the converter moved them
    undo: Callable[[np.ndarray], np.ndarray] | None = None  # the inverse of what the converter made of each value

    @cached_property
    def format(self) -> str:
        formats = {weight_format(piece.kind) for piece in self.pieces}
        if _FLOAT_FORMAT in formats:
            return _FLOAT_FORMAT
        return formats.pop() if len(formats) == 1 and self._keeps_groups else _WIDEST_FORMAT

    @property
    def is_quantized(self) -> bool:
        return any(weight_format(piece.kind) != _FLOAT_FORMAT for piece in self.pieces)

    @cached_property
    def is_repacked(self) -> bool:
        kinds = {piece.kind for piece in self.pieces}
        fits = all(is_repacked(kind) and weight_format(kind) == self.format for kind in kinds)
        return self.is_matrix and self._keeps_groups and fits

    def floats(self, start: int, stop: int) -> np.ndarray:
        """Returns `tensor[start:stop]`."""
        shape = (stop - start, *self.shape[1:])
        if not self.pieces or start == stop:
            return np.zeros(shape, np.float32)
        if self.transposed and not self._is_stack:
            return self._stored_columns(start, stop).T
        items = self._by_item(self._float_rows(start * self._rows_per_item, stop * self._rows_per_item))
        return (items.mT if self.transposed else items).reshape(shape)

    def first_values(self, count: int) -> np.ndarray:
        """Returns `tensor.ravel()[:count]`. A stack's values come in the file's order, so no whole expert is read."""
        if (self.transposed and not self._is_stack) or not self.pieces:
            return self.floats(0, min(ceil_div(count, math.prod(self.shape[1:])), self.shape[0])).ravel()[:count]
        width = math.prod(self.shape[1:]) // self._rows_per_item
        return self._float_rows(0, ceil_div(count, width)).ravel()[:count]

    def codes(self, start: int, stop: int) -> Codes:
        """Returns those outputs or experts of a matrix that `is_repacked`."""
        raw = self._raw(start * self._rows_per_item, stop * self._rows_per_item)
        codes = Codes.combine([to_codes(kind, rows) for kind, rows in raw], np.concatenate)

        def arrange(arrays: list[np.ndarray]) -> np.ndarray:
            [array] = arrays
            if self.columns is not None:
                group = len(self.columns) // array.shape[1]
                array = array[:, self.columns[::group] // group]
            return self._by_item(array) if self._is_stack else array

        return Codes.combine([codes], arrange)

    @property
    def code_rows(self) -> int:
        """The number of outputs or experts that `codes` can return."""
        return self.shape[1 if self.transposed and not self._is_stack else 0]

    @property
    def _is_stack(self) -> bool:
        return self.alternating or (self.is_matrix and len(self.shape) == 3)

    @property
    def _rows_per_item(self) -> int:
        return self.shape[-1 if self.transposed else 1] if self._is_stack else 1

    def _by_item(self, rows: np.ndarray) -> np.ndarray:
        """Arranges stored rows as [item, output, input]."""
        width = rows.shape[-1]
        if self.alternating:
            rows = rows.reshape(-1, 2, self._rows_per_item // 2, width).swapaxes(1, 2)
        return rows.reshape(-1, self._rows_per_item, width)

    @cached_property
    def _keeps_groups(self) -> bool:
        """Whether the columns that share a scale have moved together."""
        if self.columns is None:
            return True
        starts = self.columns[::QUANTIZED_GROUP] // QUANTIZED_GROUP * QUANTIZED_GROUP
        return np.array_equal(self.columns, (starts[:, None] + np.arange(QUANTIZED_GROUP)).ravel())

    def _raw(self, start: int, stop: int) -> Iterator[tuple[GGMLQuantizationType, np.ndarray]]:
        for index, run in overlaps((piece.rows for piece in self.pieces), start, stop):
            yield self.pieces[index].kind, self.pieces[index].read(*run)

    def _float_rows(self, start: int, stop: int) -> np.ndarray:
        with np.errstate(all="ignore"):  # the converter refuses values that are not finite, by name
            parts = [dequantize(raw, kind) for kind, raw in self._raw(start, stop)]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            if self.columns is not None:
                values = values[:, self.columns]
            return self.undo(values) if self.undo else values

    def _stored_columns(self, start: int, stop: int) -> np.ndarray:
        [piece] = self.pieces
        block_values, block_bytes = GGML_QUANT_SIZES[piece.kind]
        first = start // block_values
        blocks = piece.read(0, piece.rows)[:, first * block_bytes : ceil_div(stop, block_values) * block_bytes]
        with np.errstate(all="ignore"):
            values = dequantize(np.ascontiguousarray(blocks), piece.kind)
        return values[:, start - first * block_values : stop - first * block_values]


def minus_one(values: np.ndarray) -> np.ndarray:
    return values - np.float32(1)


def log_of_negated(values: np.ndarray) -> np.ndarray:
    """Undoes -exp(x), which may have underflowed to zero."""
    return np.log(np.where(values == 0, np.finfo(np.float32).tiny, -values))
