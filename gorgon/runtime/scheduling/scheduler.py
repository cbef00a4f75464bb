"""Continuous batching with chunked prefill: decides which sequences run in each step. It handles integers only.

Nobody starves, because the oldest request always gets on: it is the last to be preempted for pages, it is not displaced
twice at the same place, and after `PATIENCE` steps without a slot it displaces whatever it must.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Literal, TypeAlias

from gorgon.runtime.scheduling.allocator import Allocator
from gorgon.runtime.scheduling.group import SequenceGroup
from gorgon.runtime.scheduling.sequence import NONE, Sequence

# "hybrid" runs prefill chunks beside the decoding sequences; "chunked" pauses those until no prefill is left.
PrefillMode: TypeAlias = Literal["hybrid", "chunked"]

PATIENCE = 64  # steps; long enough for a short answer to end by itself
_SENIOR_SHARE = 4  # one prefill row in this many goes by time in the queue, and the rest to short prompts first
_PROTECTION = 2  # a resumed sequence is safe for this many times the steps that its lost rows fill


@dataclass
class _Prefill:
    """The prompts' part of a step, while it is being filled."""

    rows: int  # that are left
    outputs: int  # that are left
    spare_rows: int  # beyond `rows`, for an image that cannot be cut
    chunks: dict[Sequence, int] = field(default_factory=dict)
    blocked: SequenceGroup | None = None  # of those that found no room, the one with the fewest slots

    def extend(self, sequence: Sequence, most: int) -> int:
        """Gives the sequence up to `most` more rows, or more to finish an image, and returns their number."""
        planned = self.chunks.get(sequence, 0)
        start = sequence.computed + planned
        rows = min(sequence.chunk_end - start, most)
        outputs = 0 if planned else 1
        if sequence.chunk_limit and not sequence.priming:
            rows = min(rows, sequence.chunk_limit - planned, self.outputs)
            outputs = rows
        elif rows:
            rows = self._end_outside_runs(sequence, start, start + rows) - start
        if not rows or outputs > self.outputs:
            return 0
        self.chunks[sequence] = planned + rows
        self.rows -= rows
        self.outputs -= outputs
        return rows

    def _end_outside_runs(self, sequence: Sequence, start: int, end: int) -> int:
        """Moves a chunk's end past a run that it would cut, or if there is no room for that, back before it."""
        for run in sequence.whole_runs:
            if run.start < end < run.stop:
                return run.stop if run.stop - start <= self.rows + self.spare_rows else max(run.start, start)
        return end


class Scheduler:
    """Shares rows, slots and pages between requests. A sequence that loses its slot is recomputed later."""

    def __init__(
        self,
        allocator: Allocator,
        slots: int,
        rows: int,
        mode: PrefillMode = "hybrid",
        outputs: int = 0,
        chunk_rows: int = 0,
    ) -> None:
        """A step has at most `rows` rows. If `outputs` is set, at most that many of them get logits.

        If `chunk_rows` is set, a step has more than that only to finish an image whose rows see each other.
        """
        self.allocator = allocator
        self.waiting: set[Sequence] = set()
        self.running: list[Sequence] = []
        self._groups: list[SequenceGroup] = []  # oldest first
        self._group_of: dict[Sequence, SequenceGroup] = {}
        self._arrivals = itertools.count()
        self._most_rows = rows
        self._rows = chunk_rows or rows
        self._outputs = outputs or rows
        self._mode = mode
        self._free_slots = list(reversed(range(min(slots, self._rows))))
        self._step = 0
        self._last_decode = 0  # the latest step in which no decoding sequence had to wait

    @property
    def has_work(self) -> bool:
        return any(not group.paused for group in self._groups)

    def add(self, *sequences: Sequence) -> SequenceGroup:
        """Queues the sequences of one request."""
        group = SequenceGroup(next(self._arrivals), self._step, deque(sequences))
        group.cached = self.allocator.cached_tokens(sequences[0])
        self._groups.append(group)
        self._group_of |= dict.fromkeys(sequences, group)
        self.waiting.update(sequences)
        return group

    def remove(self, sequence: Sequence) -> None:
        """Takes out a waiting or running sequence, and frees its slot and its blocks."""
        group = self._group_of.pop(sequence)
        if sequence.slot == NONE:
            group.waiting.remove(sequence)
            self.waiting.remove(sequence)
        else:
            self._stop(group, sequence)
        if not (group.running or group.waiting):
            self._groups.remove(group)

    def next_batch(self) -> list[tuple[Sequence, int]]:
        """Returns each sequence of the next step, with the number of its pending tokens to run."""
        self._step += 1
        self._reserve_or_preempt()
        if self.waiting and len(active := [group for group in self._groups if not group.paused]) > 1:
            self._start_if_overdue(active[0])
            self._displace(active)
        decodes = [(each, 1) for each in self.running if each.decoding and not self._group_of[each].paused]
        if len(decodes) == len(self._group_of):  # the usual step, which has nothing to share out
            chunks = []
        elif self._mode == "hybrid" or self._step - self._last_decode > PATIENCE:
            chunks = self._prefill_chunks(taken=len(decodes))
        elif (chunks := self._prefill_chunks(taken=0)) and decodes:
            return chunks
        self._last_decode = self._step
        return decodes + chunks

    def advance(self, sequence: Sequence, rows: int, sampled: list[int]) -> None:
        """Records a step that ran `rows` of the sequence's tokens and added `sampled`."""
        if sequence.priming:
            sequence.primed = sequence.computed + rows
            return
        if not sequence.decoding and rows == sequence.pending:
            self._group_of[sequence].since = self._step + 1  # behind those that arrived during the step
        before = sequence.computed
        accepted_drafts = max(len(sampled) - 1, 0)  # these ran in the step too; the last token has yet to
        sequence.tokens += sampled
        sequence.computed += rows + accepted_drafts
        sequence.decoding = bool(sampled)
        self.allocator.record(sequence, before)

    def _prefill_chunks(self, taken: int) -> list[tuple[Sequence, int]]:
        """Fills the step with prompts, of which `taken` rows and as many outputs are spoken for."""
        prefill = _Prefill(self._rows - taken, self._outputs - taken, self._most_rows - self._rows)
        queue = self._queue()
        self._share_rows(prefill, queue, -(-prefill.rows // _SENIOR_SHARE))
        self._share_rows(prefill, sorted(queue, key=attrgetter("prefill_rows")), prefill.rows)
        return list(prefill.chunks.items())

    def _queue(self) -> list[SequenceGroup]:
        """Returns the requests that need prefill rows and could use them, those that have waited longest first."""
        has_slot = bool(self._free_slots) or any(group.paused and group.running for group in self._groups)
        queue = [
            group
            for group in self._groups
            if not group.paused and ((has_slot and group.waiting) or (group.running and group.prefilling))
        ]
        return sorted(queue, key=attrgetter("since"))

    def _share_rows(self, prefill: _Prefill, queue: list[SequenceGroup], rows: int) -> None:
        """Gives each request in turn as many of the rows as it can use."""
        for group in queue:
            prefilling = deque(group.prefilling)
            while rows > 0 and (prefilling or self._admit(group, prefill)):
                rows -= prefill.extend(prefilling.popleft() if prefilling else group.running[-1], rows)

    def _admit(self, group: SequenceGroup, prefill: _Prefill) -> bool:
        """Starts the request's next sequence, if there is room that no other request is waiting for."""
        if not group.waiting or prefill.outputs <= 0:
            return False
        has_priority = prefill.blocked is None or len(group.running) < len(prefill.blocked.running)
        if not (has_priority or self._is_short(group)) or self._should_wait(group):
            return False
        started = self._start(group)
        if has_priority and not started:
            prefill.blocked = group
        return started

    def _is_short(self, group: SequenceGroup) -> bool:
        """Whether the request has yet to start, and one step could hold its first prompt."""
        return not group.started and group.next_rows <= self._rows

    def _should_wait(self, group: SequenceGroup) -> bool:
        """Whether the request's next sequence will soon find more of its prefix cached, or would only pile up tokens.

        An answer is sent after the scores of its prompt, so it does not start long before those end.
        """
        sequence = group.waiting[0]
        if not sequence.chunk_limit and any(each.chunk_limit and each.pending > self._rows for each in group.running):
            return True
        others = (other for other in self.running if not (other.decoding or self._group_of[other].paused))
        return any(self.allocator.gains_by_waiting(sequence, other) for other in others)

    def _reserve_or_preempt(self) -> None:
        """Gives running sequences the pages for their next step, at the cost of the request with the most slots."""
        for sequence in list(self.running):
            if self._group_of[sequence].paused:
                continue
            while sequence.slot != NONE and not self.allocator.reserve(sequence, self._most_rows):
                holders = (group for group in self._groups if group.running)
                self._preempt(max(holders, key=lambda group: (group.paused, len(group.running), group.arrival)))

    def _start_if_overdue(self, oldest: SequenceGroup) -> None:
        """Lets the oldest request displace any others, newest first, once it has been without a slot for too long."""
        if not oldest.running and self._step - oldest.since > PATIENCE:
            victims = [group for group in self._groups if not group.paused for _ in group.running]
            self._start_at_cost_of(oldest, victims)

    def _displace(self, active: list[SequenceGroup]) -> None:
        """Takes slots from the request that has the most, and for a short one, pages from one that has over half."""
        holders = [group for group in active if group.running]
        if not holders:
            return
        widest = max(holders, key=lambda group: len(group.running))
        largest = max(holders, key=attrgetter("pages"))
        has_most_pages = 2 * largest.pages > sum(group.pages for group in holders)
        if not has_most_pages and len(widest.running) < 2:
            return
        for group in active:
            if not group.waiting or group.prefilling:
                continue
            victims = []  # the last goes first
            if has_most_pages and self._is_short(group) and self._is_no_larger(group, largest):
                victims += [largest] * (len(largest.running) - self._is_protected(largest.running[0]))
            has_slot = self._free_slots and self.allocator.has_state
            if not has_slot and len(widest.running) > len(group.running) + 1 and widest not in victims:
                victims.append(widest)
            self._start_at_cost_of(group, victims)

    def _is_no_larger(self, group: SequenceGroup, holder: SequenceGroup) -> bool:
        return self.allocator.pages_for(len(group.waiting[0].tokens)) <= holder.pages

    def _is_protected(self, sequence: Sequence) -> bool:
        """A sequence must gain more from its slot than the last preemption cost it."""
        return sequence.computed <= sequence.reached or self._step <= sequence.protected_until

    def _start_at_cost_of(self, group: SequenceGroup, victims: list[SequenceGroup]) -> None:
        """Starts the request's next sequence. Until it fits, it preempts a sequence of each victim, from the last."""
        if victims and not self._should_wait(group):
            while not self._start(group) and victims:
                self._preempt(victims.pop())

    def _start(self, group: SequenceGroup) -> bool:
        """Gives the request's next sequence a slot and its blocks, if need be those of paused requests."""
        sequence = group.waiting[0]
        while not (self._free_slots and self.allocator.attach(sequence, self._most_rows)):
            paused = next((other for other in self._groups if other.paused and other.running), None)
            if paused is None:
                return False
            self._preempt(paused)
        lost_rows = max(sequence.reached - sequence.reused, 0)
        sequence.protected_until = self._step + _PROTECTION * (lost_rows // self._rows)
        sequence.reached = max(sequence.reached, sequence.reused)
        sequence.slot = self._free_slots.pop()
        self.running.append(sequence)
        self.waiting.remove(sequence)
        group.running.append(group.waiting.popleft())
        group.started = True
        return True

    def _preempt(self, group: SequenceGroup) -> None:
        """Sends the request's newest sequence back to wait. The prefix cache may keep most of its work."""
        sequence = group.running[-1]
        sequence.reached = max(sequence.reached, sequence.computed)
        self._stop(group, sequence)
        self.waiting.add(sequence)
        group.waiting.appendleft(sequence)
        group.cached = self.allocator.cached_tokens(sequence)

    def _stop(self, group: SequenceGroup, sequence: Sequence) -> None:
        self.running.remove(sequence)
        group.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        self.allocator.detach(sequence)
        sequence.slot = NONE
        sequence.decoding = False
        sequence.primed = 0
        if not group.running:
            group.since = self._step + 1
