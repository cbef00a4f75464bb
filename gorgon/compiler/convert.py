"""Makes a library's weights from checkpoints, a few rows at a time. Needs neither TVM nor transformers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from gorgon.compiler.checkpoint import Checkpoint
from gorgon.compiler.drafter_formats import draft_vocabulary
from gorgon.compiler.quantization import interleave, pack_matrix, pad, stored_type
from gorgon.errors import GorgonError
from gorgon.manifest import FORMAT_VERSION
from gorgon.recipes import Origin, Recipe, Source
from gorgon.tensor_file import write_tensor_file
from gorgon.tir_kernels.layout import FORMATS, PANEL

_CHUNK_VALUES = 1 << 17  # small enough for the packing arithmetic to stay in the CPU's cache
_NO_TOKEN = np.iinfo(np.int32).max


def convert(
    recipes: Sequence[Recipe],
    checkpoints: Mapping[Origin, Checkpoint],
    path: Path,
    report: Callable[[float], None] = lambda done: None,
) -> None:
    """Writes one weights file. `report` is told the share done."""
    reader = _Reader(checkpoints)
    for recipe in recipes:
        for source in recipe.sources:
            reader.find(source)
    sizes = np.cumsum([np.prod(recipe.shape) for recipe in recipes])

    def chunks() -> Iterator[np.ndarray]:
        for recipe, done in zip(recipes, sizes, strict=True):
            yield from reader.make(recipe)
            report(float(done / sizes[-1]))

    specs = [(recipe.name, *stored_type(recipe)) for recipe in recipes]
    write_tensor_file(path, specs, chunks(), {"gorgon_format_version": str(FORMAT_VERSION)})


class _Reader:
    def __init__(self, checkpoints: Mapping[Origin, Checkpoint]) -> None:
        self._checkpoints = checkpoints

    def find(self, source: Source) -> str:
        checkpoint = self._checkpoints[source.origin]
        name = next((name for name in source.names if name in checkpoint.shapes), None)
        if name is None:
            raise GorgonError(
                f"{checkpoint.name} has no tensor {source.names[0]!r}, which its config.json calls for; "
                "check that the weights are complete and belong to that config"
            )
        if checkpoint.shapes[name] != source.shape:
            raise GorgonError(
                f"{name!r} in {checkpoint.name} has shape {list(checkpoint.shapes[name])} where "
                f"{self._checkpoints['target'].name} needs {list(source.shape)}; check that the files belong together"
            )
        return name

    def make(self, recipe: Recipe) -> Iterator[np.ndarray]:
        if recipe.format == "vocabulary":
            yield pad(self._vocabulary(recipe).astype(np.int32), PANEL, fill=_NO_TOKEN)
        elif recipe.values:
            yield pad(np.array(recipe.values, np.float32), PANEL)
        elif recipe.format == "vector":
            yield pad(self._rows(recipe, 0, recipe.shape[0]), PANEL)
        else:
            outputs, inputs = recipe.shape
            step = max(1, _CHUNK_VALUES // (inputs * PANEL)) * PANEL
            kept = self._vocabulary(recipe) if recipe.draft_rows else None
            for start in range(0, outputs, step):
                if kept is None:
                    rows = self._rows(recipe, start, start + step)
                else:
                    rows = self._scattered_rows(recipe.sources[0], kept[start : start + step])
                yield pack_matrix(rows, FORMATS[recipe.format])

    def _vocabulary(self, recipe: Recipe) -> np.ndarray:
        listed = draft_vocabulary(self._checkpoints["draft"])
        return np.arange(recipe.shape[0]) if listed is None else listed

    def _rows(self, recipe: Recipe, start: int, stop: int) -> np.ndarray:
        if recipe.gated:
            return interleave(*(self._read(source, start // 2, stop // 2) for source in recipe.sources))
        parts = []
        for source in recipe.sources:
            if start < source.shape[0] and stop > 0:
                parts.append(self._read(source, max(start, 0), stop))
            start, stop = start - source.shape[0], stop - source.shape[0]
        return np.concatenate(parts)

    def _scattered_rows(self, source: Source, indices: np.ndarray) -> np.ndarray:
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        return np.concatenate([self._read(source, int(run[0]), int(run[-1]) + 1) for run in runs])

    def _read(self, source: Source, start: int, stop: int) -> np.ndarray:
        checkpoint, name = self._checkpoints[source.origin], self.find(source)
        values = checkpoint.read(name, slice(start, stop))
        if values.dtype != np.float32 or not np.isfinite(values).all():
            raise GorgonError(f"{name!r} in {checkpoint.name} does not hold finite floats; use a sound checkpoint")
        return values
