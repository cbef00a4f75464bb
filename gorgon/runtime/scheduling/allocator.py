"""Gives sequences their K/V pages and recurrent states, starting from what earlier ones left: the prefix cache."""

from itertools import takewhile

from gorgon.runtime.scheduling.block_pool import Pool
from gorgon.runtime.scheduling.sequence import Sequence


class Allocator:
    """A text can resume at a page boundary whose pages, window of pages and recurrent state are all remembered."""

    def __init__(
        self, page_size: int, pages: Pool, windows: Pool | None = None, window: int = 0, states: Pool | None = None
    ) -> None:
        self.page_size, self.pages, self.windows, self.states = page_size, pages, windows, states
        self._window = window
        self.copies: list[tuple[int, int]] = []  # of states, source first; the host makes them, in order, before a step

    def attach(self, sequence: Sequence, rows: int) -> bool:
        """Starts a sequence after its longest remembered prefix. Returns False, holding nothing, if it does not fit."""
        if self.states and not self.states.available:
            return False
        keys, count = self._remembered(sequence)
        sequence.computed = sequence.reused = count * self.page_size
        sequence.pages = [self.pages.share(key) for key in keys[:count]]
        if self.windows:
            sequence.window_start = self._window_start(sequence.computed)
            sequence.window_pages = [self.windows.share(key) for key in keys[sequence.window_start : count]]
        if not self.reserve(sequence, rows):
            self.detach(sequence)
            return False
        if self.states:
            self._start_state(self.states, sequence, keys, count)
        return True

    def detach(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        if self.windows:
            self.windows.release(sequence.window_pages)
        if self.states and sequence.state >= 0:
            self.states.release([sequence.state])
        sequence.pages, sequence.window_pages, sequence.state = [], [], -1

    def reserve(self, sequence: Sequence, rows: int) -> bool:
        """Pages for all its tokens, window pages for the next `rows`, and one more of each for a draft tree."""
        wanted = [(self.pages, sequence.pages, self._pages_for(len(sequence.tokens)))]
        if self.windows:
            end = self._pages_for(sequence.computed + min(sequence.pending, rows))
            wanted.append((self.windows, sequence.window_pages, end - sequence.window_start))
        if any(count - len(held) > pool.available for pool, held, count in wanted):
            return False
        for pool, held, count in wanted:
            held += [pool.take() for _ in range(count - len(held))]
        return True

    def record(self, sequence: Sequence, before: int) -> None:
        """Remembers what a step from position `before` completed, and takes back the pages that left the window."""
        size = self.page_size
        keys = sequence.keys(size) if sequence.shares_prefix else []
        for index in range(before // size, min(sequence.computed // size, len(keys))):
            self.pages.remember(sequence.pages[index], keys[index])
            if self.windows:
                self.windows.remember(sequence.window_pages[index - sequence.window_start], keys[index])
        while self.windows and sequence.window_start < self._window_start(sequence.computed):
            self.windows.release([sequence.window_pages.pop(0)])
            sequence.window_start += 1
        if self.states and sequence.shares_prefix:
            self._checkpoint(self.states, sequence, keys)

    def gains_by_waiting(self, sequence: Sequence, other: Sequence) -> bool:
        """Whether `other` is about to compute pages that `sequence` could then share."""
        if not (sequence.shares_prefix and other.shares_prefix):
            return False
        ours, theirs = sequence.keys(self.page_size), other.keys(self.page_size)
        index = max(other.computed // self.page_size, self._remembered(sequence)[1])
        return index < min(len(ours), len(theirs)) and ours[index] == theirs[index]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size) + 1

    def _window_start(self, position: int) -> int:
        return max(position - self._window + 1, 0) // self.page_size

    def _remembered(self, sequence: Sequence) -> tuple[list[bytes], int]:
        """The keys of its leading pages that the cache has, and how many of those it can resume after."""
        keys = list(takewhile(self.pages.__contains__, sequence.keys(self.page_size) if sequence.shares_prefix else ()))
        count = len(keys)
        while count and not self._can_resume(keys, count):
            count -= 1
        return keys, count

    def _can_resume(self, keys: list[bytes], count: int) -> bool:
        if self.states and keys[count - 1] not in self.states:
            return False
        window = range(self._window_start(count * self.page_size), count)
        return not self.windows or all(keys[index] in self.windows for index in reversed(window))

    def _start_state(self, states: Pool, sequence: Sequence, keys: list[bytes], count: int) -> None:
        source = states.share(keys[count - 1]) if count else -1
        if count:
            states.release([source])  # now the most recently used
        sequence.state = states.take()
        if count and source != sequence.state:
            self.copies.append((source, sequence.state))
        # The next prompt likely parts from this one near its end, or where this one parted from an earlier one.
        last = len(sequence.keys(self.page_size)) if sequence.shares_prefix else 0
        pages = {last, len(keys), *(last - 2**power for power in range(last.bit_length()))}
        sequence.checkpoints = sorted(page * self.page_size for page in pages if page > count)

    def _checkpoint(self, states: Pool, sequence: Sequence, keys: list[bytes]) -> None:
        page, rest = divmod(sequence.computed, self.page_size)
        # A state can be kept only between steps, so no accepted run may cross a boundary.
        sequence.horizon = (page + 1) * self.page_size + 1
        planned = sequence.checkpoints[:1] == [sequence.computed]
        if planned:
            del sequence.checkpoints[0]
        if rest or not (planned or sequence.decoding) or keys[page - 1] in states:
            return
        if not planned:
            states.forget(sequence.last_checkpoint)
            sequence.last_checkpoint = keys[page - 1]
        if states.available:
            unit = states.take()
            self.copies.append((sequence.state, unit))
            states.remember(unit, keys[page - 1])
            states.release([unit])
