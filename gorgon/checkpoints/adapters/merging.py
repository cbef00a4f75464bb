"""The arithmetic of merging, on a run of a tensor's rows at a time."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint

Lazy: TypeAlias = Callable[[], np.ndarray]
_CHUNK_VALUES = 1 << 20  # of a pass over a whole matrix


@dataclass(frozen=True)
class LowRank:
    """Adds scale * left @ right to a matrix, or to some rows of one expert's. DoRA then sets each output's length."""

    left: Lazy  # [rows, rank]
    right: Lazy  # [rank, columns]
    scale: float
    magnitudes: Lazy | None = None
    outputs_last: bool = False
    first_row: int = 0

    def delta(self, rows: slice | np.ndarray) -> np.ndarray:
        return (self.left()[rows] * np.float32(self.scale)) @ self.right()


@dataclass
class MergedTensor:
    """A tensor of the base or of the adapter, and what the adapter does to it."""

    origin: Checkpoint
    name: str  # in the origin
    updates: dict[int | None, list[LowRank]] = field(default_factory=dict)  # by expert
    addend: Lazy | None = None  # of a bias
    tokens: tuple[list[int], Lazy] | None = None  # rows that are replaced
    _column_norms: np.ndarray | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.origin.shapes[self.name]

    @property
    def is_edited(self) -> bool:
        return bool(self.updates or self.addend or self.tokens)

    def read(self, rows: slice | None) -> np.ndarray:
        values = self.origin.read(self.name, rows)
        if not self.is_edited:
            return values
        values = values.astype(np.float32)  # a copy, since the origin may keep what it has read
        indices = np.arange(self.shape[0])[rows or slice(None)]
        if self.addend:
            values += self.addend()[indices]
        for update in self.updates.get(None, ()):
            self._apply(update, values, indices)
        if len(self.shape) == 3:
            for matrix, expert in zip(values, indices.tolist(), strict=True):
                for update in self.updates.get(expert, ()):
                    count = len(update.left())
                    self._apply(update, matrix[update.first_row : update.first_row + count], np.arange(count))
        if self.tokens:
            tokens, replacements = self.tokens
            positions, which = np.nonzero(indices[:, None] == np.array(tokens))
            values[positions] = replacements()[which]
        return values

    def _apply(self, update: LowRank, values: np.ndarray, rows: np.ndarray) -> None:
        values += update.delta(rows)
        if update.magnitudes is None:
            return
        if update.outputs_last:
            values *= _ratio(update.magnitudes(), self._norms_of_columns(update))
        else:
            values *= _ratio(update.magnitudes()[rows], np.linalg.norm(values, axis=1))[:, None]

    def _norms_of_columns(self, update: LowRank) -> np.ndarray:
        with self._lock:
            if self._column_norms is None:
                height, width = self.shape
                step = max(1, _CHUNK_VALUES // width)
                squares = np.zeros(width)
                for start in range(0, height, step):
                    rows = slice(start, start + step)
                    squares += np.square(self.origin.read(self.name, rows) + update.delta(rows)).sum(axis=0)
                self._column_norms = np.sqrt(squares).astype(np.float32)
            return self._column_norms


def _ratio(magnitudes: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """Leaves an output of zeros, such as a padding token's, as it is."""
    return np.divide(magnitudes, norms, out=np.zeros_like(norms), where=norms != 0)
