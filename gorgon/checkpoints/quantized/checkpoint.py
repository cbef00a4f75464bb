"""Presents a quantised checkpoint with the tensor names and the config of the model that it was made from."""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from gorgon.checkpoints.checkpoint import FINGERPRINT_VALUES, Checkpoint
from gorgon.checkpoints.derived import digest_of, fingerprint_of, has_inputs_first, packed_bytes
from gorgon.checkpoints.quantized.matrix import QuantizedMatrix
from gorgon.checkpoints.quantized.qweights import qweight_matrix
from gorgon.checkpoints.quantized.scaled import scaled_matrix
from gorgon.checkpoints.quantized.schemes import read_scheme, without_quantization
from gorgon.checkpoints.quantized.survey import Choice, survey
from gorgon.checkpoints.quantized.tensors import Malformed, StoredTensors
from gorgon.checkpoints.text import cached_folder
from gorgon.errors import GorgonError
from gorgon.formats.weights import Codes
from gorgon.support.files import read_json

_SURVEY_FILE = "formats.json"
# What only the quantisation of activations and of K/V needs, and the zeros that some tools save for FP8.
_UNUSED = re.compile(r"(input|output|activation|\b[qkv]|\bkv|\bprob)_(global_)?scale(_ub)?$|_zero_point$")
_PARAMETERS = re.compile(
    r"\.(qweight|qzeros|scales|g_idx)$|(weight|_proj)_(scale|scale_inv|scales|global_scale|g_idx)$"
)


class QuantizedCheckpoint(Checkpoint):
    """A checkpoint of AWQ, GPTQ, compressed-tensors, MXFP4 or FP8."""

    def __init__(self, name: str, folder: Path, has_weights: bool = True) -> None:
        super().__init__(name, folder, has_weights)
        self.stored_as = self._scheme.label

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = {
            name: (*each.shape[:-2], each.inputs, each.outputs) if self._is_transposed(name) else each.shape
            for name, each in self._matrices.items()
        }
        for name in self._files:
            if name in self._parts or _UNUSED.search(name):
                continue
            entry = self._entry(name)
            if not (_PARAMETERS.search(name) or entry.dtype_name.startswith("float8")):
                shapes.setdefault(name, entry.shape)
            elif not self._scheme.unpacked:
                raise self._malformed(f"{name!r} belongs to no matrix of that kind")
        return shapes

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        matrix = self._matrices.get(name)
        if matrix is None:
            return super().read(name, rows)
        rows = rows or slice(None)
        self._choices  # noqa: B018 - checks the activation orders
        with self._explaining():
            if self._is_transposed(name) and len(matrix.shape) == 2:
                whole = self._stored.recent.get(name, lambda: matrix.floats(0, 0, matrix.outputs))
                return whole[:, rows].T.copy()
            pieces = _pieces(matrix, rows, matrix.floats)
        if len(matrix.shape) == 2:
            return pieces[0]
        stack = np.array(pieces, np.float32).reshape(-1, *matrix.shape[1:])
        return stack.mT if self._is_transposed(name) else stack

    @cached_property
    def formats(self) -> dict[str, str]:
        return {name: choice.format for name, choice in self._choices.items()}

    def read_codes(self, name: str, rows: slice) -> Codes | None:
        choice = self._choices.get(name)
        if choice is None or not choice.exact:
            return None
        matrix = self._matrices[name]
        with self._explaining():
            pieces = _pieces(matrix, rows, partial(matrix.recode, choice.format))
        return pieces[0] if len(matrix.shape) == 2 else Codes.combine(pieces, np.stack)

    @cached_property
    def conversion_note(self) -> str | None:  # type: ignore[override]
        notes = []
        widened = {name: choice for name, choice in self._choices.items() if choice.reason}
        for (format, exact, reason), count in Counter(astuple(choice)[:3] for choice in widened.values()).items():
            notes.append(f"{count} matrices with {reason} are {'held in' if exact else 'rounded to'} {format}")
        if widened:
            stored = sum(self._entry(name).nbytes for name in self._parts)
            size = packed_bytes(self, self.formats)
            notes.append(f"its quantised matrices take {size / 1e6:,.1f} MB, from {stored / 1e6:,.1f} MB")
        if vanishing := sum(choice.vanishing for choice in self._choices.values()):
            notes.append(f"{vanishing:,} scales, negligible beside the others, are zero in float16")
        if not self._matrices:
            notes.append("its weights are saved as floats, and are rounded as any other checkpoint's")
        if self._scheme.ignored:
            notes.append(f"its scheme for quantising {' and '.join(self._scheme.ignored)} is not applied")
        return f"{self.name}: {'; '.join(notes)}" if notes else None

    def stamp(self) -> str:
        # The same tensors mean other weights under another scheme, and `config` does not show it.
        return digest_of(super().stamp(), astuple(self._scheme))

    def fingerprint(self) -> str:
        # A matrix's first weights may be spread over its whole tensor, so the stored values stand in for them.
        samples = {
            name: file.read_flat(name, 0, FINGERPRINT_VALUES).tobytes().hex() for name, file in self._files.items()
        }
        return fingerprint_of(samples, astuple(self._scheme))

    def _read_config(self) -> dict[str, Any]:
        config = super()._read_config()
        self._scheme = read_scheme(self.name, self.folder, config)
        return without_quantization(config)

    @cached_property
    def _stored(self) -> StoredTensors:
        return StoredTensors(self._files)

    @cached_property
    def _matrices(self) -> dict[str, QuantizedMatrix]:
        find = scaled_matrix if self._scheme.layout == "scaled" else qweight_matrix
        with self._explaining():
            return dict(filter(None, (find(self._stored, self._scheme, name) for name in self._files)))

    @cached_property
    def _parts(self) -> set[str]:
        """The stored tensors that make up the matrices."""
        return self._stored.taken if self._matrices else set()

    @cached_property
    def _choices(self) -> dict[str, Choice]:
        """The survey's result, which is kept because reading every scale would take much of a cached start's time."""

        def make() -> dict[str, bytes]:
            with self._explaining():
                choices = {name: astuple(choice) for name, choice in survey(self._matrices).items()}
            return {_SURVEY_FILE: json.dumps(choices).encode()}

        folder = cached_folder({"survey": self.stamp()}, self.name, make)
        return {name: Choice(*fields) for name, fields in read_json(folder / _SURVEY_FILE).items()}

    def _is_transposed(self, name: str) -> bool:
        return has_inputs_first(self.config, name)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Malformed as error:
            raise self._malformed(str(error)) from None

    def _malformed(self, reason: str) -> GorgonError:
        return GorgonError(
            f"{self.name} is not the {self._scheme.label} checkpoint that its config describes: {reason}; "
            "check that the files belong together, or download them again"
        )


def _pieces(matrix: QuantizedMatrix, rows: slice, read: Callable[[int, int, int], Any]) -> list[Any]:
    """Reads each of those experts of a stack, or those rows of a matrix as one piece."""
    wanted = range(matrix.shape[0])[rows]
    if len(matrix.shape) == 3:
        return [read(expert, 0, matrix.outputs) for expert in wanted]
    if not wanted:
        return [read(0, 0, 1)[:0]]
    ends = sorted((wanted[0], wanted[-1]))
    return [read(0, ends[0], ends[1] + 1)[:: wanted.step]]
