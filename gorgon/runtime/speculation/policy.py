"""What the user allows to be drafted, and who decides how much of that is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gorgon.formats.state import Timed
from gorgon.runtime.backends.base import Library
from gorgon.runtime.host_array import HostArray
from gorgon.runtime.jobs import Job
from gorgon.runtime.speculation.calls import Calls

Batch: TypeAlias = list[tuple[Job, int]]  # each job with the number of its pending tokens to run
FixedTree: TypeAlias = Sequence[tuple[int, ...]]  # each node as a path of ranks, the deepest last


@dataclass(frozen=True)
class DraftPolicy:
    lookup: bool = False
    drafter: bool = False
    forced: bool = False  # draft on every step, whether or not it pays
    rows: int | None = None  # per sequence, root included; None leaves it to the planner

    @property
    def speculates(self) -> bool:
        return self.lookup or self.drafter


@dataclass(frozen=True)
class Drafted:
    """What the drafter did in one step."""

    levels: int = 0
    level_seconds: float = 0.0
    catch_up_seconds: float = 0.0


class TreeSizer:
    """Decides how deep the drafter goes, and has the rows priced. This one serves plain decoding, and does neither.

    All prices then stay zero, so the host's own hints are always verified.
    """

    def plant(self, batch: Batch, fixed_trees: list[FixedTree], calls: Calls) -> None:
        """Starts the trees of a batch that has been written to the state."""
        calls.run("plant", len(batch), "draft")

    def wants_drafter(self, backlog: int) -> bool:
        """Says whether the drafter should run in this step, given the tokens that it would have to read first."""
        return False

    def wants_deeper(self) -> bool:
        """Says whether the drafter should run on the beam that its last level left."""
        return False

    def review(self, batch: Batch, drafted: Drafted, calls: Calls) -> None:
        """Follows the step's other calls."""

    def record_seconds(self, drafted: Drafted, step_seconds: float) -> None:
        """Takes the time of a step that has ended."""


class LibraryPlanner(TreeSizer):
    """The host's side of the planner in the library: it hands over settings and times, and reads decisions."""

    def __init__(self, library: Library, policy: DraftPolicy) -> None:
        self._state = library.state
        _present(self._state.tree_rows)[0] = policy.rows or 0
        _present(self._state.draft_forced)[0] = policy.forced
        library.call("reset_planner", 0)

    def plant(self, batch: Batch, fixed_trees: list[FixedTree], calls: Calls) -> None:
        calls.run("price_and_plant", len(batch), "draft")

    def wants_drafter(self, backlog: int) -> bool:
        return backlog <= int(_present(self._state.backlog_limit)[0])

    def wants_deeper(self) -> bool:
        return bool(_present(self._state.draft_deeper)[0])

    def review(self, batch: Batch, drafted: Drafted, calls: Calls) -> None:
        calls.run("review", len(batch), "draft")

    def record_seconds(self, drafted: Drafted, step_seconds: float) -> None:
        seconds = _present(self._state.step_seconds)
        seconds[Timed.LEVELS] = drafted.level_seconds
        seconds[Timed.REST] = step_seconds - drafted.level_seconds - drafted.catch_up_seconds


def _present(tensor: HostArray | None) -> HostArray:
    assert tensor is not None, "a library with the planner's capability has its tensors"
    return tensor
