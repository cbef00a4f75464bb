"""Reads the rows that a recipe asks for from checkpoints: as floats, or as the codes that a checkpoint stores."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.runs import consecutive_runs, overlaps
from gorgon.errors import GorgonError
from gorgon.formats.recipes import EXPERT, Origin, Recipe, Source
from gorgon.formats.weights import Codes
from gorgon.formats.weights.base import FLOAT16_MAX, interleave

_PIECE_VALUES = 1 << 17  # of a tensor that is read whole

_Rows = TypeVar("_Rows", np.ndarray, Codes)
_Join: TypeAlias = Callable[[list[np.ndarray]], np.ndarray]


@dataclass(frozen=True)
class FoundSource:
    """The alternative of a source that a checkpoint has, with its name there."""

    source: Source
    checkpoint: Checkpoint
    name: str

    @classmethod
    def find(cls, wanted: Source, expert: int, checkpoints: Mapping[Origin, Checkpoint]) -> "FoundSource":
        checkpoint = checkpoints[wanted.origin]
        source: Source | None = wanted
        while source:
            names = (name.replace(EXPERT, str(expert)) for name in source.names)
            name = next((name for name in names if name in checkpoint.shapes), None)
            if name is None:
                source = source.otherwise
            elif checkpoint.shapes[name] == source.shape:
                return cls(source, checkpoint, name)
            else:
                raise GorgonError(
                    f"{name!r} in {checkpoint.name} has shape {list(checkpoint.shapes[name])} where "
                    f"{checkpoints['target'].name} needs {list(source.shape)}; check that the files belong together"
                )
        raise GorgonError(
            f"{checkpoint.name} has no tensor {wanted.names[0].replace(EXPERT, str(expert))!r}, which its config.json "
            "calls for; check that the weights are complete and belong to that config"
        )

    @property
    def stored_format(self) -> str | None:
        return self.checkpoint.formats.get(self.name)

    def has_codes(self, format: str) -> bool:
        """Returns whether the source's values are codes of that format, which need only be repacked."""
        if self.stored_format != format or self.source.offset or self.source.negative_exp:
            return False
        return self.checkpoint.read_codes(self.name, slice(0, 1)) is not None

    def unsound(self, lacks: str) -> GorgonError:
        return GorgonError(f"{self.name!r} in {self.checkpoint.name} does not hold {lacks}; use a sound checkpoint")


class RecipeRows(ABC, Generic[_Rows]):
    """The rows of one weight, or of one expert's. Several threads may read them."""

    def __init__(self, recipe: Recipe, sources: Sequence[FoundSource], expert: int) -> None:
        self._recipe = recipe
        self._sources = sources
        self._expert = expert
        self._held: dict[str, _Rows] = {}  # tensors that cannot be read by rows
        self._lock = threading.Lock()

    def run(self, start: int, stop: int) -> _Rows:
        """Returns those rows of the weight, with a gated one's halves interleaved."""
        if not self._recipe.gated:
            return self._joined(start, stop)
        halves = [self._joined(at + start // 2, at + stop // 2) for at in (0, self._recipe.shape[0] // 2)]
        return self._combine(halves, lambda pair: interleave(*pair))

    def pick(self, indices: np.ndarray) -> _Rows:
        return self._concatenate([self._joined(*run) for run in consecutive_runs(indices)])

    def of_source(self, found: FoundSource, start: int, stop: int) -> _Rows:
        runs = found.source.kept_runs
        pieces = []
        for index, (begin, end) in overlaps(map(len, runs), start, stop):
            rows = runs[index][begin:end]
            pieces.append(self._stored(found, slice(rows.start, rows.stop, rows.step)))
        return self._transformed(found.source, self._concatenate(pieces))

    def _joined(self, start: int, stop: int) -> _Rows:
        pieces = overlaps((found.source.rows for found in self._sources), start, stop)
        return self._concatenate([self.of_source(self._sources[index], *run) for index, run in pieces])

    def _concatenate(self, parts: list[_Rows]) -> _Rows:
        return parts[0] if len(parts) == 1 else self._combine(parts, np.concatenate)

    def _hold(self, found: FoundSource, read: Callable[[], _Rows]) -> _Rows:
        with self._lock:
            if found.name not in self._held:
                self._held[found.name] = read()
            return self._held[found.name]

    def _own_expert(self, found: FoundSource) -> _Rows:
        return self._hold(found, lambda: self._read(found, slice(self._expert, self._expert + 1))[0])

    @abstractmethod
    def _read(self, found: FoundSource, rows: slice) -> _Rows:
        """Reads along the tensor's first axis, and checks the values."""

    @abstractmethod
    def _stored(self, found: FoundSource, rows: slice) -> _Rows:
        """Returns those outputs, however the tensor is stacked or transposed."""

    @abstractmethod
    def _transformed(self, source: Source, rows: _Rows) -> _Rows: ...

    @abstractmethod
    def _combine(self, parts: list[_Rows], join: _Join) -> _Rows: ...


class FloatRows(RecipeRows[np.ndarray]):
    def _read(self, found: FoundSource, rows: slice | None) -> np.ndarray:
        values = found.checkpoint.read(found.name, rows)
        is_sound = ~np.isnan(values) if found.source.unbounded else np.isfinite(values)
        if values.dtype != np.float32 or not is_sound.all():
            raise found.unsound("finite floats")
        return values

    def _stored(self, found: FoundSource, rows: slice) -> np.ndarray:
        source = found.source
        if source.columns:
            return self._hold(found, lambda: self._read(found, None).reshape(-1, source.columns))[rows]
        if not source.stacked and not source.transposed:
            return self._read(found, rows)
        values = self._own_expert(found) if source.stacked else self._hold(found, lambda: self._whole(found))
        return (np.moveaxis(values, -1, 0) if source.transposed else values)[rows]

    def _whole(self, found: FoundSource) -> np.ndarray:
        """Reads a tensor in pieces, so that its stored and its widened form are never both in memory."""
        values = np.empty(found.source.shape, np.float32)
        step = max(1, _PIECE_VALUES // math.prod(values.shape[1:]))
        for start in range(0, len(values), step):
            values[start : start + step] = self._read(found, slice(start, start + step))
        return values

    def _transformed(self, source: Source, rows: np.ndarray) -> np.ndarray:
        if source.negative_exp:
            rows = -np.exp(rows)
        if (source.scale, source.offset) != (1, 0):
            rows = rows * np.float32(source.scale) + np.float32(source.offset)
        return rows

    def _combine(self, parts: list[np.ndarray], join: _Join) -> np.ndarray:
        return join(parts)


class CodeRows(RecipeRows[Codes]):
    def _read(self, found: FoundSource, rows: slice) -> Codes:
        codes = found.checkpoint.read_codes(found.name, rows)
        assert codes is not None  # `has_codes` has said so
        for parameters in (codes.scales, codes.offsets):
            if parameters is not None and not (np.abs(parameters) <= FLOAT16_MAX).all():
                raise found.unsound("scales that are finite in float16")
        return codes

    def _stored(self, found: FoundSource, rows: slice) -> Codes:
        return self._own_expert(found)[rows] if found.source.stacked else self._read(found, rows)

    def _transformed(self, source: Source, rows: Codes) -> Codes:
        return rows if source.scale == 1 else rows.scaled(source.scale)

    def _combine(self, parts: list[Codes], join: _Join) -> Codes:
        return Codes.combine(parts, join)
