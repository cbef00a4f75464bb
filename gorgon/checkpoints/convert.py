"""Makes a library's weights from checkpoints, a few rows at a time on each core. Needs neither TVM nor transformers."""

import logging
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gorgon.checkpoints.checkpoint import OUTPUT_SUFFIX, Checkpoint
from gorgon.checkpoints.drafters.vocabulary import predicted_tokens
from gorgon.checkpoints.embedders import tasks_of
from gorgon.checkpoints.recipe_rows import CodeRows, FloatRows, FoundSource
from gorgon.errors import GorgonError
from gorgon.formats.manifest import FORMAT_VERSION
from gorgon.formats.recipes import Origin, Recipe, Source
from gorgon.formats.tensor_file import write_tensor_file
from gorgon.formats.weights import INTEGER_FORMATS, PANEL, WEIGHT_FORMATS
from gorgon.formats.weights.base import interleave, pad
from gorgon.support.host import available_cores

# Weights in a job: few enough for its arithmetic to stay in a core's cache.
_FLOAT_CHUNK = 1 << 17
_CODE_CHUNK = 1 << 19
_JOBS_PER_THREAD = 2  # that may be under way or wait to be written
_MAX_THREADS = 32  # bounds the memory; more would only wait for the interpreter's lock
_NO_TOKEN = np.iinfo(np.int32).max

_Job: TypeAlias = Callable[[], np.ndarray]  # gives the next bytes of the file
_logger = logging.getLogger(__name__)


def convert(
    recipes: Sequence[Recipe],
    checkpoints: Mapping[Origin, Checkpoint],
    path: Path,
    report: Callable[[float], None] = lambda done: None,
    importance: Mapping[str, np.ndarray] = {},
) -> None:
    """Writes one weights file.

    `report` is told the share done. `importance` comes from a calibration, and gives the importance of each input of a
    matrix by its recipe's name.
    """
    plan = _Plan(recipes, checkpoints)
    for note in plan.notes():
        _logger.warning("%s", note)
    sizes = np.cumsum([np.prod(recipe.shape) * (recipe.experts or 1) for recipe in recipes])
    threads = min(available_cores(), _MAX_THREADS)

    def chunks() -> Generator[np.ndarray]:
        with ThreadPoolExecutor(threads) as pool:
            for recipe, done in zip(recipes, sizes, strict=True):
                yield from _in_order(pool, plan.jobs(recipe, importance.get(recipe.name)), threads * _JOBS_PER_THREAD)
                report(float(done / sizes[-1]))

    specs = [(recipe.name, *recipe.stored_type) for recipe in recipes]
    with closing(chunks()) as stream:
        write_tensor_file(path, specs, stream, {"gorgon_format_version": str(FORMAT_VERSION)})


def _in_order(pool: ThreadPoolExecutor, jobs: Iterable[_Job], ahead: int) -> Iterator[np.ndarray]:
    """Yields the jobs' results. The pool's own `map` would start all jobs at once, and hold all their results."""
    started: deque[Future[np.ndarray]] = deque()
    for job in jobs:
        started.append(pool.submit(job))
        if len(started) >= ahead:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()


class _Plan:
    """Finds every tensor that the recipes need before anything is written, and cuts their conversion into jobs."""

    def __init__(self, recipes: Sequence[Recipe], checkpoints: Mapping[Origin, Checkpoint]) -> None:
        self._recipes = recipes
        self._checkpoints = checkpoints
        self._sources: dict[str, list[list[FoundSource]]] = {}  # by recipe, and then by expert
        for recipe in recipes:
            self._sources[recipe.name] = [
                [FoundSource.find(source, expert, checkpoints) for source in recipe.sources]
                for expert in range(recipe.experts or 1)
            ]
            for source in recipe.sources:
                _check_tie(source, checkpoints[source.origin])

    def notes(self) -> Iterator[str]:
        """Says where a quantised model's weights are rounded again. A drafter's errors cost only speed."""
        if all(recipe.file == "vision" for recipe in self._recipes):
            return
        target = self._checkpoints["target"]
        kept = 0
        changed: list[Recipe] = []
        for recipe in self._recipes:
            stored = {found.stored_format for found in self._sources[recipe.name][0]}
            if recipe.file == "target" and stored == {recipe.format}:
                kept += 1
            elif recipe.file == "target" and recipe.format in WEIGHT_FORMATS and stored & INTEGER_FORMATS.keys():
                changed.append(recipe)
        # Where most formats have changed, the user has asked for a quantisation, and the checkpoint's plan is void.
        if (kept > len(changed) or not target.stored_as) and target.conversion_note:
            yield target.conversion_note
        if rounded := [recipe for recipe in changed if recipe.format in INTEGER_FORMATS]:
            formats = ", ".join(sorted({recipe.format for recipe in rounded}))
            size = sum(np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in (r.stored_type for r in rounded))
            yield (
                f"{len(rounded)} of the matrices of {target.name}, quantised already, must be rounded again "
                f"to {formats}, which takes {size / 1e6:,.1f} MB"
            )

    def jobs(self, recipe: Recipe, importance: np.ndarray | None) -> Iterator[_Job]:
        if recipe.format not in WEIGHT_FORMATS:
            yield from (partial(self._vector, recipe, expert) for expert in range(recipe.experts or 1))
            return
        outputs, inputs = recipe.shape
        kept = self._vocabulary if recipe.draft_rows else None
        has_codes = cache(partial(FoundSource.has_codes, format=recipe.format))  # of a stack, it reads a whole expert
        for expert, sources in enumerate(self._sources[recipe.name]):
            repacks = recipe.format in INTEGER_FORMATS and all(map(has_codes, sources))
            rows = (CodeRows if repacks else FloatRows)(recipe, sources, expert)
            step = max(1, (_CODE_CHUNK if repacks else _FLOAT_CHUNK) // (inputs * PANEL)) * PANEL
            for start in range(0, outputs, step):
                yield partial(_pack, recipe, rows, start, min(start + step, outputs), kept, importance)

    def _vector(self, recipe: Recipe, expert: int) -> np.ndarray:
        if recipe.format == "vocabulary":
            return pad(self._vocabulary.astype(np.int32), PANEL, fill=_NO_TOKEN)
        if recipe.values:
            return pad(np.array(recipe.values, np.float32), PANEL)
        sources = self._sources[recipe.name][expert]
        rows = FloatRows(recipe, sources, expert)
        values = np.concatenate([rows.of_source(found, 0, found.source.rows).ravel() for found in sources])
        if recipe.draft_rows:  # the bias of an output layer
            values = values[self._vocabulary]
        return pad(interleave(*np.split(values, 2)) if recipe.gated else values, PANEL)

    @cached_property
    def _vocabulary(self) -> np.ndarray:
        return predicted_tokens(self._recipes, self._checkpoints["draft"], self._checkpoints["target"])


def _pack(
    recipe: Recipe,
    rows: CodeRows | FloatRows,
    start: int,
    stop: int,
    kept: np.ndarray | None,
    importance: np.ndarray | None,
) -> np.ndarray:
    """Packs whole panels of a matrix. If only the rows `kept` are wanted, `start` and `stop` count those."""
    values = rows.run(start, stop) if kept is None else rows.pick(kept[start:stop])
    if isinstance(values, np.ndarray):
        return WEIGHT_FORMATS[recipe.format].encode(values, importance)
    return INTEGER_FORMATS[recipe.format].repack(values)


def _check_tie(source: Source, checkpoint: Checkpoint) -> None:
    """Refuses a tie of two matrices that differ, which a library compiled from the config alone may have."""
    stored = [name for name in source.names if name in checkpoint.shapes]
    for name in stored[1:]:
        if name.endswith(OUTPUT_SUFFIX) and "generate" in tasks_of(checkpoint) and checkpoint.differ(stored[0], name):
            raise GorgonError(
                f"the library ties {name!r} to {stored[0]!r}, but they differ in {checkpoint.name}; "
                "set tie_word_embeddings to false in its config.json, and compile it again"
            )
