"""Decides which sequences take part in each step. It handles integers only."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from gorgon.runtime.pages import START, PagePool

PrefillMode: TypeAlias = Literal["hybrid", "chunked"]


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    shares_prefix: bool = True
    chunk_limit: int | None = None
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose K/V are in the pages
    reused: int = 0  # how many of those came from the prefix cache
    remembered: int = 0  # pages that the prefix cache knows
    serial: int = START
    decoding: bool = False  # its last token was sampled in this slot

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Scheduler:
    """First come, first served. When pages run out the newest sequence gives up its own, and is recomputed later."""

    def __init__(self, pool: PagePool, slots: int, rows: int, mode: PrefillMode = "hybrid") -> None:
        self.pool, self._rows, self._mode = pool, rows, mode
        self._free_slots = list(reversed(range(slots)))
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot < 0:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.pool.release(sequence.pages)
        sequence.slot, sequence.pages, sequence.decoding = -1, [], False

    def next_batch(self) -> list[tuple[Sequence, int]]:
        """Each sequence of the step, with the number of its pending tokens to run."""
        for sequence in list(self.running):
            while sequence.slot >= 0 and not self._reserve(sequence):
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)
        decodes = [(sequence, 1) for sequence in self.running if sequence.decoding]
        prefills = deque(sequence for sequence in self.running if not sequence.decoding)
        room = self._rows - (len(decodes) if self._mode == "hybrid" else 0)
        chunks = []
        while room > 0 and (prefills or self._admit(prefills)):
            sequence = prefills.popleft()
            chunks.append((sequence, min(sequence.pending, room, sequence.chunk_limit or room)))
            room -= chunks[-1][1]
        return chunks if chunks and self._mode == "chunked" else decodes + chunks

    def advance(self, sequence: Sequence, rows: int, sampled: list[int]) -> None:
        """Records a step that ran `rows` of the sequence's tokens and added `sampled`."""
        sequence.tokens += sampled
        sequence.computed += rows + max(len(sampled) - 1, 0)
        sequence.decoding = bool(sampled)
        size = self.pool.page_size
        while sequence.shares_prefix and sequence.remembered < sequence.computed // size:
            index = sequence.remembered
            tokens = sequence.tokens[index * size : (index + 1) * size]
            sequence.serial = self.pool.remember(sequence.pages[index], sequence.serial, tokens)
            sequence.remembered += 1

    def _admit(self, prefills: deque[Sequence]) -> bool:
        if not (self.waiting and self._free_slots):
            return False
        sequence = self.waiting[0]
        # The last token always runs, for its logits.
        sequence.pages, sequence.serial = self.pool.share(sequence.tokens[:-1] if sequence.shares_prefix else ())
        sequence.remembered = len(sequence.pages)
        if not self._reserve(sequence):
            self.pool.release(sequence.pages)
            sequence.pages = []
            return False
        sequence.computed = sequence.reused = sequence.remembered * self.pool.page_size
        sequence.slot = self._free_slots.pop()
        self.running.append(self.waiting.popleft())
        prefills.append(sequence)
        return True

    def _reserve(self, sequence: Sequence) -> bool:
        """Pages for all its tokens, and one more for a draft tree."""
        missing = -(-len(sequence.tokens) // self.pool.page_size) + 1 - len(sequence.pages)
        if missing > self.pool.available:
            return False
        sequence.pages += [self.pool.take() for _ in range(missing)]
        return True
