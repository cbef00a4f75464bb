"""Calls a library's entry points, and accounts for their time."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gorgon.runtime.backends.base import Library
from gorgon.runtime.trace import Trace


class TimedCall(NamedTuple):
    name: str
    stage: str | None  # that its time counts towards
    began: float
    wait: Callable[[], float]  # returns the seconds that it took


class Calls:
    """Timing each call would keep an asynchronous device from running several as one, so that takes a trace."""

    def __init__(self, library: Library, trace: Trace | None) -> None:
        self.stage_seconds: dict[str, float] = defaultdict(float)  # of steps that only decode
        self.decoding_only = False  # whether the step under way is one of those
        self.timed = trace is not None or not library.asynchronous
        self._library = library
        self._trace = trace
        self._pending: list[TimedCall] = []

    def run(self, entry_point: str, sequences: int, stage: str | None = None, level: int = 0) -> None:
        """Its time counts towards `stage`, which by default has the entry point's name."""
        if not self.timed:
            self._library.queue(entry_point, sequences, level)
            return
        began = time.perf_counter()
        wait = self._library.call(entry_point, sequences, level)
        self._add(entry_point, stage or entry_point, began, wait)

    def add_host_work(self, name: str, stage: str, began: float) -> None:
        """Accounts for work of the host's own that has just ended."""
        if self.timed:
            self._add(name, stage, began, None)

    def take_pending(self) -> list[TimedCall]:
        """Returns the calls since the last time, for `account`. An asynchronous device may still be working on them."""
        pending = self._pending
        self._pending = []
        return pending

    def account(self, calls: list[TimedCall], not_before: float = 0.0) -> None:
        """Waits for those calls. None of them can have started on the device before that moment."""
        ended = not_before
        for call in calls:
            began = max(call.began, ended)
            seconds = call.wait()
            ended = min(began + seconds, time.perf_counter())
            if call.stage:
                self.stage_seconds[call.stage] += seconds
            if self._trace:
                self._trace.span(call.name, began, ended=ended)

    def wait(self) -> None:
        """Waits for all calls so far."""
        self._library.fetch_results(0, logprobs=False)()
        self.account(self.take_pending())

    def _add(self, name: str, stage: str, began: float, wait: Callable[[], float] | None) -> None:
        seconds = time.perf_counter() - began
        self._pending.append(TimedCall(name, stage if self.decoding_only else None, began, wait or (lambda: seconds)))
