"""A decoder's texts as jobs of the ordinary loop, which batches them raggedly and computes no logits for them."""

from functools import partial

import numpy as np

from gorgon.runtime.backends.base import Library
from gorgon.runtime.backlog import Backlog
from gorgon.runtime.embedding.request import PoolingRequest
from gorgon.runtime.jobs import Job, Scoring, Sink
from gorgon.runtime.loop import Loop
from gorgon.runtime.state_view import StateView


class _LastState(Job):
    """Sends the hidden state of the last token, and then None. It needs no other, so it may reuse a cached prefix."""

    def outputs(self, rows: int) -> int:
        return 0

    def collect(self, library: Library, results: StateView, entry: int, sampled: list[int]) -> None:
        if not self.pending:
            row = library.state.root_row[entry]
            self.done = True
            self.sink(library["hidden"][row : row + 1])
            self.sink(None)


def submit_to_decoder(loop: Loop, shares_prefixes: bool, request: PoolingRequest) -> None:
    backlog = Backlog()  # it never fills, but tells the queue that the jobs are one request
    jobs: list[Job] = []
    for index, text in enumerate(request.texts):
        if request.spec.pooling == ("lasttoken",):
            job: Job = _LastState(text.ids.tolist(), _sink(request, index))
            job.shares_prefix = shares_prefixes
        else:
            job = Scoring(text.ids.tolist(), _sink(request, index), ("hidden",))
        job.backlog = backlog
        jobs.append(job)
    request.cancel = partial(_cancel, jobs)
    loop.submit(*jobs)


def _sink(request: PoolingRequest, index: int) -> Sink:
    """Pools a text's rows only once it has all of them, so that the chunks' sizes change no bit."""
    chunks: list[np.ndarray] = []

    def sink(event: np.ndarray | Exception | None) -> None:
        if isinstance(event, Exception):
            request.fail(event)
        elif event is not None:
            chunks.append(event)
        else:
            request.take(index, np.concatenate(chunks))
            chunks.clear()

    return sink


def _cancel(jobs: list[Job]) -> None:
    for job in jobs:
        job.cancelled = True
    jobs.clear()  # their sinks refer to the request, so keeping them would make a cycle
