"""Back-pressure: a request's jobs pause while their caller is far behind in reading."""

from collections.abc import Callable

from gorgon.runtime.results import Delta

LIMIT = 1 << 20  # bytes of unread deltas at which the jobs pause; they go on when half of that has been read
# About what Python takes for a token's delta, and for each alternative in its log-probabilities.
_TOKEN_BYTES = 1024
_ALTERNATIVE_BYTES = 128


class Backlog:
    """Counts the deltas between the loop's thread and one reader. Each side writes its own numbers, so none locks."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] = lambda: None  # tells the loop that the pause is over
        self._added = 0
        self._taken = 0
        self._resume_at = 0  # the jobs pause until that much has been taken

    @property
    def paused(self) -> bool:
        return self._taken < self._resume_at

    def add(self, delta: Delta) -> bool:
        """Counts a delta that was queued for the reader. Returns whether the reader should hurry."""
        self._added += delta_bytes(delta)
        unread = self._added - self._taken
        if unread >= LIMIT:
            self._resume_at = self._added - LIMIT // 2
        return unread >= LIMIT // 2

    def take(self, delta: Delta) -> None:
        """Counts a delta that was read."""
        before = self._taken
        self._taken += delta_bytes(delta)
        if before < self._resume_at <= self._taken:
            self.wake()

    def discard(self) -> None:
        """Ends any pause, so that the loop sees the jobs' cancellation. Any thread may call this."""
        was_paused = self.paused
        self._resume_at = 0
        if was_paused:
            self.wake()


def delta_bytes(delta: Delta) -> int:
    """Estimates a delta's memory, which also tells how long it takes to serialise."""
    alternatives = len(delta.logprobs[0].top) if delta.logprobs else 0
    return len(delta.token_ids) * (_TOKEN_BYTES + alternatives * _ALTERNATIVE_BYTES)
