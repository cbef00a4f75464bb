"""Continuous batching with chunked prefill: decides which sequences run in each step. It handles integers only."""

from collections import deque
from typing import Literal, TypeAlias

from gorgon.runtime.scheduling.allocator import Allocator
from gorgon.runtime.scheduling.sequence import NONE, Sequence

# "hybrid" runs prefill chunks beside the decoding sequences; "chunked" pauses those until no prefill is left.
PrefillMode: TypeAlias = Literal["hybrid", "chunked"]


class Scheduler:
    """Admits sequences in their order. When pages run out it preempts the newest, which is recomputed later."""

    def __init__(
        self, allocator: Allocator, slots: int, rows: int, mode: PrefillMode = "hybrid", outputs: int = 0
    ) -> None:
        """A step has at most `rows` rows. If `outputs` is set, at most that many of them get logits."""
        self.allocator = allocator
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self._rows = rows
        self._outputs = outputs or rows
        self._mode = mode
        self._free_slots = list(reversed(range(min(slots, rows))))

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes out a waiting or running sequence, and frees its slot and its blocks."""
        if sequence.slot == NONE:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.allocator.detach(sequence)
        sequence.slot = NONE
        sequence.decoding = False

    def next_batch(self) -> list[tuple[Sequence, int]]:
        """Returns each sequence of the next step, with the number of its pending tokens to run."""
        self._reserve_or_preempt()
        decodes = [(sequence, 1) for sequence in self.running if sequence.decoding]
        if self._mode == "chunked":
            return self._prefill_chunks(taken=0) or decodes
        return decodes + self._prefill_chunks(taken=len(decodes))

    def advance(self, sequence: Sequence, rows: int, sampled: list[int]) -> None:
        """Records a step that ran `rows` of the sequence's tokens and added `sampled`."""
        before = sequence.computed
        accepted_drafts = max(len(sampled) - 1, 0)  # these ran in the step too; the last token has yet to
        sequence.tokens += sampled
        sequence.computed += rows + accepted_drafts
        sequence.decoding = bool(sampled)
        self.allocator.record(sequence, before)

    def _reserve_or_preempt(self) -> None:
        for sequence in list(self.running):
            while sequence.slot != NONE and not self.allocator.reserve(sequence, self._rows):
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)

    def _prefill_chunks(self, taken: int) -> list[tuple[Sequence, int]]:
        """Fills the step with prompts, of which `taken` rows and as many outputs are spoken for."""
        rows_left = self._rows - taken
        outputs_left = self._outputs - taken
        prefilling = deque(sequence for sequence in self.running if not sequence.decoding)
        chunks = []
        while rows_left > 0 and outputs_left > 0:
            sequence = prefilling.popleft() if prefilling else self._admit()
            if sequence is None:
                break
            end = sequence.snapshots[0] if sequence.snapshots else len(sequence.tokens)
            rows = min(end - sequence.computed, rows_left)
            outputs = 1
            if sequence.chunk_limit:
                rows = min(rows, sequence.chunk_limit, outputs_left)
                outputs = rows
            chunks.append((sequence, rows))
            rows_left -= rows
            outputs_left -= outputs
        return chunks

    def _admit(self) -> Sequence | None:
        """Starts the first waiting sequence, unless it does not fit or will soon find more of its prefix cached."""
        if not (self.waiting and self._free_slots):
            return None
        sequence = self.waiting[0]
        if any(self.allocator.gains_by_waiting(sequence, other) for other in self.running if not other.decoding):
            return None
        if not self.allocator.attach(sequence, self._rows):
            return None
        sequence.slot = self._free_slots.pop()
        self.running.append(self.waiting.popleft())
        return sequence
