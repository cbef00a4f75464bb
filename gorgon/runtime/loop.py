"""The serving loop: one thread that steps while there is work and sleeps while there is none.

Callers only queue and cancel jobs, so no interrupt or exception of theirs can land in the middle of a step.

An asynchronous device is kept busy: while jobs only decode, each step starts before the callers hear of the last. A
step without trees gives each job one token, which the device keeps, so the next is even queued before that one ends.

Between two steps, the thread may run one pass of the vision encoder.
"""

import itertools
import threading
import time
from collections import Counter
from typing import cast

from gorgon.errors import GorgonError, QueueFull
from gorgon.runtime.backlog import Backlog
from gorgon.runtime.images.encoder import ImageEncoder
from gorgon.runtime.jobs import Job
from gorgon.runtime.results import Statistics
from gorgon.runtime.scheduling.group import SequenceGroup
from gorgon.runtime.scheduling.scheduler import Scheduler
from gorgon.runtime.scheduling.sequence import NONE
from gorgon.runtime.speculation.policy import Batch
from gorgon.runtime.speculation.stepper import Step, Stepper
from gorgon.support.fork import Owner

_UNKNOWN = -1  # holds the place of a job's last token while the device computes it; the scheduler never reads that one
_QUEUE_SHARE = 4  # the choices of one request count for at most one place in this many
_STEPS_AFTER_PASS = 0.25  # of a pass's time, for which steps go on before the next pass, if there are any to run


class Loop:
    """Starts its thread at once. That thread owns the scheduler and the library, and closes the library at the end."""

    def __init__(self, scheduler: Scheduler, stepper: Stepper, max_queue: int | None, image_bytes: int = 0) -> None:
        """The rows of recent images may take `image_bytes`."""
        self.scheduler = scheduler
        self.stepper = stepper
        self.images = ImageEncoder(stepper.library, stepper.encode, self._wake, image_bytes)
        self.closed = False
        self.owner = Owner()
        self._max_queue = max_queue
        self._changed = threading.Condition()  # guards `closed` and the arrivals
        self._arrivals: list[tuple[Job, ...]] = []  # submitted, and not yet seen by the loop's thread
        self._jobs: list[Job] = []  # in the scheduler
        self._backlogs: dict[SequenceGroup, Backlog] = {}  # of the requests that may pause
        self._undelivered: Step | None = None  # the scheduler has recorded it, but the callers have not heard of it
        self._idle = False  # whether the last batch was empty, and nothing has happened since
        self._next_pass = 0.0  # the time from which the encoder has its turn
        self._request_numbers = itertools.count()  # for the trace
        self._thread = threading.Thread(target=self._run, name="gorgon-loop", daemon=True)
        self._thread.start()

    def submit(self, *jobs: Job) -> None:
        """Queues all of the jobs as one request, or raises and queues none."""
        self.owner.check()
        for job in jobs:
            self.images.admit(job)
        with self._changed:
            if self.closed:
                raise GorgonError("the engine is closed; open a new one")
            if self._queue_is_full():
                raise QueueFull(f"{self._max_queue} requests are waiting already; try again later")
            if jobs:
                self._arrivals.append(jobs)
                self._changed.notify()

    def statistics(self) -> Statistics:
        allocator = self.scheduler.allocator
        pools = [pool for pool in (allocator.pages, allocator.window_pages) if pool]
        return Statistics(
            running=len(self.scheduler.running),
            waiting=self._waiting,
            pages=sum(pool.size for pool in pools),
            pages_used=sum(pool.used for pool in pools),
            pages_cached=sum(pool.cached for pool in pools),
            steps=self.stepper.steps,
            drafted_tokens=self.stepper.drafted_tokens,
            accepted_tokens=self.stepper.accepted_tokens,
            plain_step_seconds=self.stepper.plain_step_seconds,
        )

    def close(self) -> None:
        """Ends every job with an error, and waits for the loop's thread unless a finaliser calls it on one of ours."""
        if not self.owner.is_here:  # a forked child has nothing to end
            self.closed = True
            return
        with self._changed:
            self.closed = True
            self._changed.notify()
        if threading.current_thread() not in (self._thread, self.images.thread):
            self._thread.join()

    @property
    def _waiting(self) -> int:
        return sum(map(len, self._arrivals)) + len(self.scheduler.waiting)

    def _queue_is_full(self) -> bool:
        if not self._max_queue or self._waiting < self._max_queue:
            return False
        jobs = itertools.chain(list(self._jobs), *self._arrivals)
        choices = Counter(job.backlog or job for job in jobs if job.slot == NONE and not job.done)
        most = max(self._max_queue // _QUEUE_SHARE, 1)
        return sum(min(count, most) for count in choices.values()) >= self._max_queue

    def _wake(self) -> None:
        if self.owner.is_here:
            with self._changed:
                self._idle = False
                self._changed.notify()

    def _run(self) -> None:
        ending: Exception = GorgonError("the engine was closed before the request finished")
        try:
            while self._await_work():
                batch = cast(Batch, self.scheduler.next_batch())
                if batch:
                    self._idle = False
                self._step(batch)
                if self.images.has_pass and (not batch or time.perf_counter() >= self._next_pass):
                    self._encode()
                self._retire_ended_jobs()
                self.images.update()
        except Exception as error:  # callers must hear of it, or they would wait for ever
            ending = error
        with self._changed:
            self.closed = True
        for job in itertools.chain(self._jobs, *self._arrivals):
            job.fail(ending)
        self.images.close()
        self.stepper.close()

    def _await_work(self) -> bool:
        """Sleeps until a job can run, and hands new ones to the scheduler. Returns False once the loop is closed."""
        with self._changed:
            self._changed.wait_for(self._has_work)
            for jobs in self._arrivals:
                self._jobs += jobs
                self.images.add(jobs)
                group = self.scheduler.add(*jobs)
                if backlog := jobs[0].backlog:
                    backlog.wake = self._wake
                    self._backlogs[group] = backlog
            self._arrivals = []
            self._idle = True
            return not self.closed

    def _has_work(self) -> bool:
        """Tells the scheduler which requests are paused, and returns whether anything is left to do."""
        for group, backlog in self._backlogs.items():
            group.paused = backlog.paused
        can_step = self.scheduler.has_work and not (self._idle and self.images.is_preparing)
        return bool(can_step or self._arrivals or self._undelivered or self.closed)

    def _encode(self) -> None:
        self._deliver()
        began = time.perf_counter()
        self.images.run_pass()
        ended = time.perf_counter()
        self._idle = False  # the rows may be what a job was waiting for
        self._next_pass = ended + _STEPS_AFTER_PASS * (ended - began)

    def _step(self, batch: Batch) -> None:
        library = self.stepper.library
        if not (batch and all(job.decoding for job, _ in batch)):  # a prompt may take long, or hold an unknown token
            self._deliver()
            batch = [(job, rows) for job, rows in batch if not job.done]
        copies = self.scheduler.allocator.copies
        for source, target in copies:
            library.copy_state(source, target)
        copies.clear()
        if not batch:
            return
        step = self.stepper.start(batch)
        self._deliver()

        runs_ahead = library.asynchronous and step.decoding_only
        new_tokens = [[_UNKNOWN]] * len(batch) if runs_ahead and not step.has_trees else self.stepper.finish(step)
        for (job, rows), sampled in zip(batch, new_tokens, strict=True):
            if not job.done:
                self.scheduler.advance(job, rows, sampled)
        self._undelivered = step
        if not (runs_ahead and all(job.done or job.can_run_ahead for job, _ in batch)):
            self._deliver()

    def _deliver(self) -> None:
        """Waits for the undelivered step, if there is one, and hands its results to the jobs."""
        step = self._undelivered
        if step is None:
            return
        self._undelivered = None
        new_tokens = self.stepper.finish(step)
        results = step.results()
        for entry, ((job, _), sampled) in enumerate(zip(step.batch, new_tokens, strict=True)):
            if job.done:
                continue
            if sampled:
                job.tokens[-1] = sampled[-1]
            try:
                job.collect(self.stepper.library, results, entry, sampled)
            except Exception as error:
                job.fail(error)

    def _retire_ended_jobs(self) -> None:
        ended = [job for job in self._jobs if job.done or job.cancelled]
        for job in ended:
            self._jobs.remove(job)
            self.scheduler.remove(job)
            if self.stepper.trace:
                self.stepper.trace.request(
                    next(self._request_numbers),
                    job.submitted,
                    prompt_tokens=job.prompt_length,
                    answer_tokens=len(job.tokens) - job.prompt_length,
                    cached_tokens=job.reused,
                    finished=job.done,
                )
            job.done = True  # so that a step that is under way sends it nothing
        if ended:
            self._idle = False
            self._backlogs = {group: each for group, each in self._backlogs.items() if group.running or group.waiting}
