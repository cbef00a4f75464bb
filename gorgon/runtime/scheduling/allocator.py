"""Gives sequences their K/V pages and recurrent states, starting from the longest prefix that is cached."""

from itertools import takewhile

from gorgon.formats.manifest import Role
from gorgon.runtime.scheduling.block_pool import BlockPool
from gorgon.runtime.scheduling.sequence import NONE, Sequence

LONG_CHAT_TOKENS = 4096  # from here on, a text is too slow to compute again whenever another request comes between


class Allocator:
    """Manages one block pool for each kind of layer that the model has.

    A text can resume at a page boundary if all that its layers need there is cached: every earlier page for full
    attention, the pages within the sliding window for windowed attention, and a snapshot of the recurrent state.
    """

    def __init__(
        self,
        page_size: int,
        pages: BlockPool,
        window_pages: BlockPool | None = None,
        window: int = 0,
        states: BlockPool | None = None,
    ) -> None:
        self.page_size = page_size
        self.pages = pages
        self.window_pages = window_pages
        self.states = states
        pools: dict[Role, BlockPool | None] = {"pages": pages, "window_pages": window_pages, "recurrent": states}
        self.pools = {role: pool for role, pool in pools.items() if pool}
        self._window = window
        # Recurrent states to copy, as (source, target). The loop makes the copies, in order, before the next step.
        self.copies: list[tuple[int, int]] = []

    @property
    def has_state(self) -> bool:
        """Whether one more sequence can have a recurrent state, if it needs one."""
        return not self.states or self.states.available > 0

    def attach(self, sequence: Sequence, rows: int) -> bool:
        """Starts a sequence after its longest cached prefix. Returns False, holding nothing, if it does not fit."""
        if not self.has_state:
            return False
        if len(sequence.tokens) >= LONG_CHAT_TOKENS:
            for pool in self.pools.values():
                pool.widen_cache()
        keys, reusable = self._match_prefix(sequence)
        sequence.reused = reusable * self.page_size
        sequence.computed = sequence.reused
        sequence.pages = [self.pages.share(key) for key in keys[:reusable]]
        sequence.drafted = len(list(takewhile(self.pages.drafted.__contains__, sequence.pages))) * self.page_size
        if self.window_pages:
            sequence.window_start = self._first_window_page(sequence.computed)
            sequence.window_pages = [self.window_pages.share(key) for key in keys[sequence.window_start : reusable]]
        if not self.reserve(sequence, rows):
            self.detach(sequence)
            return False
        if self.states:
            self._start_state(self.states, sequence, keys[reusable - 1] if reusable else None)
            self._plan_snapshots(sequence, len(keys), reusable)
        return True

    def detach(self, sequence: Sequence) -> None:
        """Releases all of the sequence's blocks."""
        self.pages.release(sequence.pages)
        if self.window_pages:
            self.window_pages.release(sequence.window_pages)
        if self.states and sequence.state != NONE:
            self.states.release([sequence.state])
        sequence.pages = []
        sequence.window_pages = []
        sequence.state = NONE

    def reserve(self, sequence: Sequence, rows: int) -> bool:
        """Allocates pages for all its tokens and window pages for the next `rows`. Returns False if either runs out."""
        pages = self.pages_for(len(sequence.tokens)) - len(sequence.pages)
        if pages > self.pages.available:
            return False
        if self.window_pages:
            end = sequence.computed + min(sequence.pending, rows)
            window_pages = self.pages_for(end) - sequence.window_start - len(sequence.window_pages)
            if window_pages > self.window_pages.available:
                return False
            sequence.window_pages += [self.window_pages.allocate() for _ in range(window_pages)]
        sequence.pages += [self.pages.allocate() for _ in range(pages)]
        return True

    def record(self, sequence: Sequence, before: int) -> None:
        """Caches the pages that a step from position `before` filled, and releases those that left the window."""
        keys = sequence.keys(self.page_size)
        full_pages = min(sequence.computed // self.page_size, len(keys))
        for index in range(before // self.page_size, full_pages):
            self.pages.cache(sequence.pages[index], keys[index])
            if self.window_pages:
                self.window_pages.cache(sequence.window_pages[index - sequence.window_start], keys[index])
        self.pages.drafted.update(sequence.pages[: sequence.drafted // self.page_size])
        while self.window_pages and sequence.window_start < self._first_window_page(sequence.computed):
            # A long prompt's early pages would otherwise sweep every other text's window out of the cache.
            is_early = sequence.pending > self.window_pages.cache_limit * self.page_size
            self.window_pages.release([sequence.window_pages.pop(0)], evict_first=is_early)
            sequence.window_start += 1
        if self.states and sequence.shares_prefix:
            self._snapshot_if_due(self.states, sequence, keys)

    def gains_by_waiting(self, sequence: Sequence, other: Sequence) -> bool:
        """Returns whether `other` is about to compute a page that `sequence` could then share."""
        ours = sequence.keys(self.page_size)
        theirs = other.keys(self.page_size)
        index = max(other.computed, self.cached_tokens(sequence)) // self.page_size
        return index < min(len(ours), len(theirs)) and ours[index] == theirs[index]

    def cached_tokens(self, sequence: Sequence) -> int:
        """Returns how many of its tokens a sequence would reuse if it started now."""
        _, reusable = self._match_prefix(sequence)
        return reusable * self.page_size

    def pages_for(self, tokens: int) -> int:
        """A draft tree may reach into the page after the text's last."""
        return -(-tokens // self.page_size) + 1

    def _first_window_page(self, position: int) -> int:
        """Returns the index of the first page that a row at `position` sees through the sliding window."""
        return max(position - self._window + 1, 0) // self.page_size

    def _match_prefix(self, sequence: Sequence) -> tuple[list[bytes], int]:
        """Returns the keys of its leading pages that are cached, and how many of those it can resume after."""
        keys = list(takewhile(self.pages.__contains__, sequence.keys(self.page_size)))
        reusable = len(keys)
        while reusable and not self._can_resume(keys, reusable):
            reusable -= 1
        return keys, reusable

    def _can_resume(self, keys: list[bytes], pages: int) -> bool:
        if self.states and keys[pages - 1] not in self.states:
            return False
        if not self.window_pages:
            return True
        in_window = range(self._first_window_page(pages * self.page_size), pages)
        return all(keys[index] in self.window_pages for index in reversed(in_window))

    def _start_state(self, states: BlockPool, sequence: Sequence, snapshot_key: bytes | None) -> None:
        """Allocates the sequence's recurrent state, as a copy of the snapshot if there is one."""
        if snapshot_key is None:
            sequence.state = states.allocate()
            return
        snapshot = states.share(snapshot_key)
        states.release([snapshot])  # which makes it the last to be evicted
        sequence.state = states.allocate()
        if sequence.state != snapshot:
            self.copies.append((snapshot, sequence.state))

    def _plan_snapshots(self, sequence: Sequence, matched: int, reused: int) -> None:
        """Chooses the page boundaries of the prompt at which the recurrent state will be cached.

        The next prompt likely parts from this one near its end, or where this one parted from an earlier one. So
        the snapshots lie there, and at doubling distances from the end.
        """
        last = len(sequence.keys(self.page_size))
        distances = [2**power for power in range(last.bit_length())]
        boundaries = {last, matched, *(last - distance for distance in distances)}
        sequence.snapshots = sorted(page * self.page_size for page in boundaries if page > reused)

    def _snapshot_if_due(self, states: BlockPool, sequence: Sequence, keys: list[bytes]) -> None:
        """Caches the recurrent state at the prompt's planned boundaries, and at the answer's latest one."""
        pages, past_boundary = divmod(sequence.computed, self.page_size)
        # A state can be copied only between steps, so no run of accepted tokens may cross a boundary.
        sequence.horizon = (pages + 1) * self.page_size + 1
        planned = sequence.snapshots[:1] == [sequence.computed]
        if planned:
            del sequence.snapshots[0]
        if past_boundary or not (planned or sequence.decoding):
            return
        key = keys[pages - 1]
        if key in states:
            return
        if not planned:
            states.evict(sequence.answer_snapshot)
            sequence.answer_snapshot = key
        if states.available:
            snapshot = states.allocate()
            self.copies.append((sequence.state, snapshot))
            states.cache(snapshot, key)
            states.release([snapshot])
