"""The serving loop: one thread that steps while there is work and sleeps while there is none.

Callers only queue and cancel jobs, so no interrupt or exception of theirs can land in the middle of a step.
"""

import contextlib
import itertools
import os
import threading
from typing import cast

from gorgon.errors import GorgonError, QueueFull
from gorgon.runtime.jobs import Job
from gorgon.runtime.results import Statistics
from gorgon.runtime.scheduling.scheduler import Scheduler
from gorgon.runtime.speculation.stepper import Batch, Stepper


class Loop:
    def __init__(self, scheduler: Scheduler, stepper: Stepper, max_queue: int | None) -> None:
        self.scheduler, self.stepper, self._max_queue = scheduler, stepper, max_queue
        self._changed = threading.Condition()
        self._arrivals: list[Job] = []
        self._jobs: list[Job] = []
        self._numbers = itertools.count()
        self.closed, self._process = False, os.getpid()
        self._thread = threading.Thread(target=self._run, name="gorgon-loop", daemon=True)
        self._thread.start()

    def submit(self, *jobs: Job) -> None:
        if os.getpid() != self._process:
            raise GorgonError("the engine's threads did not survive a fork; open an engine in each process")
        with self._changed:
            if self.closed:
                raise GorgonError("the engine is closed; open a new one")
            if self._max_queue and self._waiting >= self._max_queue:
                raise QueueFull(f"{self._max_queue} requests are waiting already; try again later")
            self._arrivals += jobs
            self._changed.notify()

    def statistics(self) -> Statistics:
        allocator, stepper = self.scheduler.allocator, self.stepper
        pools = [pool for pool in (allocator.pages, allocator.windows) if pool]
        return Statistics(
            running=len(self.scheduler.running),
            waiting=self._waiting,
            pages=sum(pool.size for pool in pools),
            pages_used=sum(pool.used for pool in pools),
            pages_cached=sum(pool.cached for pool in pools),
            steps=stepper.steps,
            drafted_tokens=stepper.drafted_tokens,
            accepted_tokens=stepper.accepted_tokens,
        )

    @property
    def _waiting(self) -> int:
        return len(self._arrivals) + len(self.scheduler.waiting)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        ending: Exception = GorgonError("the engine was closed before the request finished")
        try:
            while self._await_work():
                self._step(cast(Batch, self.scheduler.next_batch()))
        except Exception as error:  # callers must hear of it, or they would wait for ever
            ending = error
        with self._changed:
            self.closed = True
        for job in self._jobs + self._arrivals:
            _fail(job, ending)
        self.stepper.library.close()
        if self.stepper.trace:
            self.stepper.trace.close()

    def _step(self, batch: Batch) -> None:
        copies = self.scheduler.allocator.copies
        for source, target in copies:
            self.stepper.library.copy_state(source, target)
        copies.clear()
        results = self.stepper.step(batch) if batch else []
        for entry, ((job, rows), sampled) in enumerate(zip(batch, results, strict=True)):
            self.scheduler.advance(job, rows, sampled)
            try:
                job.collect(self.stepper.library, entry, sampled)
            except Exception as error:
                _fail(job, error)

    def _await_work(self) -> bool:
        """Drops ended jobs and takes in new ones. Returns False once the loop is closed."""
        for job in [job for job in self._jobs if job.done or job.cancelled]:
            self._jobs.remove(job)
            self.scheduler.remove(job)
            if trace := self.stepper.trace:
                counts = {"prompt_tokens": job.prompt_length, "answer_tokens": len(job.tokens) - job.prompt_length}
                trace.request(next(self._numbers), job.submitted, **counts, cached_tokens=job.reused, finished=job.done)
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._arrivals or self.closed)
            for job in self._arrivals:
                self._jobs.append(job)
                self.scheduler.add(job)
            self._arrivals = []
            return not self.closed


def _fail(job: Job, error: Exception) -> None:
    job.done = True
    with contextlib.suppress(Exception):  # a broken sink must not stop the other jobs
        job.sink(error)
