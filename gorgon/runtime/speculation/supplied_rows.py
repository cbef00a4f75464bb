"""Hands a library the images in a step's chunks: their embeddings, what each row sees, and its M-RoPE positions."""

import numpy as np

from gorgon.formats.state import IMAGE_EMBEDDINGS, Offset
from gorgon.runtime.backends.base import Library
from gorgon.runtime.host_array import present
from gorgon.runtime.jobs import Job
from gorgon.runtime.speculation.policy import Batch


class SuppliedRows:
    """A step without images writes nothing, unless it follows one with."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._slots: list[int] = []  # whose spans the last step set

    def write(self, batch: Batch) -> None:
        state = self._library.state
        while self._slots:
            present(state.supplied_span)[self._slots.pop()] = 0
        index = 0
        for job, count in batch:
            if job.images and job.computed <= job.images[-1].positions[-1]:
                self._slots.append(job.slot)
                present(state.supplied_span)[job.slot] = (job.computed, count, index)
                present(state.supplied_offsets)[index : index + count] = _offsets(job, count)
                self._write_embeddings(job, count, index)
                index += count

    def _write_embeddings(self, job: Job, count: int, index: int) -> None:
        embeddings = self._library[IMAGE_EMBEDDINGS]
        chunk = np.zeros((count, embeddings.shape[1]), np.float32)
        for image in job.images:
            if rows := image.rows_between(job.computed, job.computed + count):
                chunk[image.positions[rows] - job.computed] = job.encoded[image.digest].rows[rows]
        embeddings[index : index + count] = chunk


def _offsets(job: Job, count: int) -> np.ndarray:
    """Returns the `Offset` fields of the job's next rows."""
    positions = np.arange(job.computed, job.computed + count)
    offsets = np.zeros((count, len(Offset)), np.int32)
    for run in job.whole_runs:
        inside = (positions >= run.start) & (positions < run.stop)
        offsets[inside, Offset.AHEAD] = run.stop - 1 - positions[inside]
    for image in job.images:
        if image.grid:
            # Each axis counts on from where the image starts, and later text from the highest position in it.
            rows = np.array(image.rows_between(job.computed, job.computed + count), int)
            coordinates = np.stack([np.zeros_like(rows), *np.divmod(rows, image.grid[1])], axis=1)
            offsets[image.positions[rows] - job.computed, Offset.TIME :] += coordinates - rows[:, None]
            offsets[positions > image.positions[-1], Offset.TIME :] += image.rope_shift
    return offsets
