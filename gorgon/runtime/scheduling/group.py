"""The sequences of one request, which share its turn."""

from collections import deque
from dataclasses import dataclass, field

from gorgon.runtime.scheduling.sequence import Sequence


@dataclass(eq=False)
class SequenceGroup:
    """The scheduler is fair between groups. Within one, sequences start in their order."""

    arrival: int  # its number among all groups
    since: int  # the step at which it arrived, last finished a prompt, or lost its last slot
    waiting: deque[Sequence]
    running: list[Sequence] = field(default_factory=list)  # oldest first
    cached: int = 0  # an estimate of the tokens that a waiting sequence will find in the prefix cache
    started: bool = False  # one of its sequences has had a slot
    paused: bool = False  # it takes no steps, and keeps its slots and blocks only until others need them

    @property
    def prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.decoding]

    @property
    def next_rows(self) -> int:
        """An estimate of the rows that its first waiting sequence needs before it decodes."""
        return max(len(self.waiting[0].tokens) - self.cached, 1) if self.waiting else 0

    @property
    def prefill_rows(self) -> int:
        """An estimate of the rows that all its sequences need before they decode."""
        return sum(sequence.pending for sequence in self.prefilling) + self.next_rows * len(self.waiting)

    @property
    def pages(self) -> int:
        """The pages that it holds. One that its sequences share counts for each."""
        return sum(len(sequence.pages) for sequence in self.running)
