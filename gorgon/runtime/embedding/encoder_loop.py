"""The serving loop of a model that is only an encoder: one thread that packs waiting texts into ragged passes."""

import contextlib
import threading
from collections import deque
from dataclasses import dataclass

import numpy as np

from gorgon.errors import GorgonError, QueueFull
from gorgon.runtime.backends.base import Library
from gorgon.runtime.embedding.request import PoolingRequest, Text
from gorgon.runtime.encoding import EncoderPass
from gorgon.runtime.results import Statistics
from gorgon.support.fork import Owner

CPU_ROWS = 512  # in a pass. More would leave the cache, and keep a newcomer waiting longer.


@dataclass(eq=False)
class _Turn:
    """A request's place in the rotation."""

    request: PoolingRequest
    next: int = 0  # the first of its texts that no pass has taken
    cancelled: bool = False

    def cancel(self) -> None:
        self.cancelled = True


class EncoderLoop:
    """Starts its thread at once. That thread owns the library, and closes it at the end."""

    def __init__(self, library: Library, max_queue: int | None) -> None:
        assert library.manifest.encoder
        self.closed = False
        self.owner = Owner()
        self._library = library
        self._max_queue = max_queue
        most_rows = library.manifest.encoder.rows
        self._rows = min(most_rows, CPU_ROWS) if library.threads else most_rows
        self._changed = threading.Condition()  # guards `closed` and the turns
        self._turns: deque[_Turn] = deque()
        self._running: list[tuple[PoolingRequest, int]] = []  # the texts of the present pass
        self._passes = 0
        self._thread = threading.Thread(target=self._run, name="gorgon-loop", daemon=True)
        self._thread.start()

    def submit(self, request: PoolingRequest) -> None:
        self.owner.check()
        turn = _Turn(request)
        request.cancel = turn.cancel
        with self._changed:
            if self.closed:
                raise GorgonError("the engine is closed; open a new one")
            if self._max_queue and sum(not each.cancelled for each in self._turns) >= self._max_queue:
                raise QueueFull(f"{self._max_queue} requests are waiting already; try again later")
            if request.texts:
                self._turns.append(turn)
                self._changed.notify()

    def statistics(self) -> Statistics:
        waiting = sum(len(turn.request.texts) - turn.next for turn in list(self._turns) if not turn.cancelled)
        return Statistics(
            running=len(self._running),
            waiting=waiting,
            pages=0,
            pages_used=0,
            pages_cached=0,
            steps=self._passes,
            drafted_tokens=0,
            accepted_tokens=0,
        )

    def close(self) -> None:
        """Ends every request with an error, and waits for the loop's thread unless that is the caller."""
        if not self.owner.is_here:  # a forked child has nothing to end
            self.closed = True
            return
        with self._changed:
            self.closed = True
            self._changed.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        ending: Exception = GorgonError("the engine was closed before the request finished")
        try:
            while self._await_texts():
                self._encode()
                self._running = []
        except Exception as error:  # callers must hear of it, or they would wait for ever
            ending = error
        with self._changed:
            self.closed = True
        for request in [*(request for request, _ in self._running), *(turn.request for turn in self._turns)]:
            with contextlib.suppress(Exception):  # a broken caller must not stop the others from hearing
                request.fail(ending)
        self._library.close()

    def _await_texts(self) -> bool:
        """Sleeps until a pass has texts. Returns False once the loop is closed."""
        with self._changed:
            while not (self._running or self.closed):
                self._changed.wait_for(lambda: self._turns or self.closed)
                self._fill_pass()
            return not self.closed

    def _fill_pass(self) -> None:
        """Takes one text from each request in turn. One that does not fit is the first of the next pass."""
        rows = 0
        while self._turns:
            turn = self._turns[0]
            texts = turn.request.texts
            if not turn.cancelled:
                rows += len(texts[turn.next].ids)
                if rows > self._rows and self._running:
                    return
                self._running.append((turn.request, turn.next))
                turn.next += 1
            self._turns.popleft()
            if turn.next < len(texts) and not turn.cancelled:
                self._turns.append(turn)

    def _encode(self) -> None:
        texts = [request.texts[index] for request, index in self._running]
        with self._library.turn:
            self._library.check_files()
            states = self._library.encode(_ragged_pass(texts))
        self._passes += 1
        start = 0
        for (request, index), text in zip(self._running, texts, strict=True):
            request.take(index, states[start : start + len(text.ids)])
            start += len(text.ids)


def _ragged_pass(texts: list[Text]) -> EncoderPass:
    lengths = tuple(len(text.ids) for text in texts)
    inputs = {
        "tokens": np.concatenate([text.ids for text in texts]),
        "types": np.concatenate([np.zeros_like(text.ids) if text.types is None else text.types for text in texts]),
        "positions": np.concatenate([np.arange(length, dtype=np.int32) for length in lengths]),
    }
    return EncoderPass(inputs, lengths, sum(lengths))
