"""Decides which sequences take part in each step. It handles integers only."""

from collections import deque
from typing import Literal, TypeAlias

from gorgon.runtime.scheduling.allocator import Allocator
from gorgon.runtime.scheduling.sequence import Sequence

PrefillMode: TypeAlias = Literal["hybrid", "chunked"]


class Scheduler:
    """First come, first served. When pages run out the newest sequence gives up its own, and is recomputed later."""

    def __init__(
        self, allocator: Allocator, slots: int, rows: int, mode: PrefillMode = "hybrid", outputs: int = 0
    ) -> None:
        """At most `outputs` of the rows may need logits, if that is fewer."""
        self.allocator, self._rows, self._mode, self._outputs = allocator, rows, mode, outputs or rows
        self._free_slots = list(reversed(range(min(slots, rows))))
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
        self.allocator.detach(sequence)
        sequence.slot, sequence.decoding = -1, False

    def next_batch(self) -> list[tuple[Sequence, int]]:
        """Each sequence of the step, with the number of its pending tokens to run."""
        for sequence in list(self.running):
            while sequence.slot >= 0 and not self.allocator.reserve(sequence, self._rows):
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)
        decodes = [(sequence, 1) for sequence in self.running if sequence.decoding]
        prefills = deque(sequence for sequence in self.running if not sequence.decoding)
        room = self._rows - (len(decodes) if self._mode == "hybrid" else 0)
        outputs, chunks = self._outputs - (self._rows - room), []
        while min(room, outputs) > 0 and (prefills or self._admit(prefills)):
            sequence = prefills.popleft()
            end = sequence.checkpoints[0] if sequence.checkpoints else len(sequence.tokens)
            limit = min(sequence.chunk_limit, outputs) if sequence.chunk_limit else room
            rows = min(end - sequence.computed, room, limit)
            chunks.append((sequence, rows))
            room, outputs = room - rows, outputs - (rows if sequence.chunk_limit else 1)
        return chunks if chunks and self._mode == "chunked" else decodes + chunks

    def advance(self, sequence: Sequence, rows: int, sampled: list[int]) -> None:
        """Records a step that ran `rows` of the sequence's tokens and added `sampled`."""
        before = sequence.computed
        sequence.tokens += sampled
        sequence.computed += rows + max(len(sampled) - 1, 0)
        sequence.decoding = bool(sampled)
        self.allocator.record(sequence, before)

    def _admit(self, prefills: deque[Sequence]) -> bool:
        if not (self.waiting and self._free_slots):
            return False
        sequence = self.waiting[0]
        if any(self.allocator.gains_by_waiting(sequence, other) for other in self.running if not other.decoding):
            return False
        if not self.allocator.attach(sequence, self._rows):
            return False
        sequence.slot = self._free_slots.pop()
        self.running.append(self.waiting.popleft())
        prefills.append(sequence)
        return True
