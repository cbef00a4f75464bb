"""Calls a library's entry points, and accounts for their time."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from gorgon.runtime.backends.base import Library
from gorgon.runtime.trace import Trace


class _Pending(NamedTuple):
    name: str
    stage: str
    began: float
    wait: Callable[[], float]  # returns the seconds that it took


class Calls:
    """An asynchronous device may still be working on a call until `finish`."""

    def __init__(self, library: Library, trace: Trace | None) -> None:
        self.stage_seconds: dict[str, float] = defaultdict(float)  # of steps that only decode
        self.decoding_only = False  # whether the step under way is one of those
        self._library = library
        self._trace = trace
        self._pending: list[_Pending] = []

    def run(self, entry_point: str, sequences: int, stage: str | None = None, level: int = 0) -> None:
        """Its time counts towards `stage`, which by default has the entry point's name."""
        began = time.perf_counter()
        wait = self._library.call(entry_point, sequences, level)
        seconds = time.perf_counter() - began
        self._pending.append(_Pending(entry_point, stage or entry_point, began, wait or (lambda: seconds)))

    def add_host_work(self, name: str, stage: str, began: float) -> None:
        """Accounts for work of the host's own that has just ended."""
        seconds = time.perf_counter() - began
        self._pending.append(_Pending(name, stage, began, lambda: seconds))

    def finish(self) -> None:
        """Waits for all calls so far."""
        ended = 0.0
        for call in self._pending:
            began = max(call.began, ended)
            seconds = call.wait()
            ended = began + seconds
            if self.decoding_only:
                self.stage_seconds[call.stage] += seconds
            if self._trace:
                self._trace.span(call.name, began, ended=min(ended, time.perf_counter()))
        self._pending.clear()
