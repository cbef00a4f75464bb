"""What the user allows to be drafted, and who decides how much of that is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gorgon.formats.manifest import Manifest
from gorgon.formats.state import Timed
from gorgon.runtime.backends.base import Library
from gorgon.runtime.host_array import present
from gorgon.runtime.jobs import Generation, Job
from gorgon.runtime.speculation.calls import Calls
from gorgon.runtime.speculation.learning import Learning

Batch: TypeAlias = list[tuple[Job, int]]  # each job with the number of its pending tokens to run
FixedTree: TypeAlias = Sequence[tuple[int, ...]]  # each node as a path of ranks, the deepest last

_KIND_NAMES = {
    "medusa": "Medusa heads",
    "chained": "chained Medusa heads",
    "eagle3": "EAGLE-3 heads",
    "mtp": "an MTP layer",
    "assistant": "an assistant",
    "model": "a draft model",
    "block": "a block drafter",
}
_UNTIMED_SECONDS = 1e-6  # see the tensor `plain_seconds`


@dataclass(frozen=True)
class DraftPolicy:
    lookup: bool = False
    drafter: bool = False
    forced: bool = False  # draft on every step, whether or not it pays
    rows: int | None = None  # per sequence, root included; None leaves it to the planner
    learning: Learning | None = None  # of the learned drafter, if that runs

    @property
    def speculates(self) -> bool:
        return self.lookup or self.drafter or self.learning is not None

    @property
    def learns(self) -> bool:
        return self.learning is not None and self.learning.goes_on

    def describe(self, manifest: Manifest) -> str:
        """Names the drafters that run, for a user."""
        names = []
        if self.drafter and manifest.drafter:
            kind = _KIND_NAMES.get(manifest.drafter.kind, "a drafter")
            names.append(f"{kind} ({manifest.drafter_name})" if manifest.drafter_name else kind)
        if self.lookup:
            names.append("lookup")
        if self.learning:
            names.append("the learned drafter")
        return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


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

    speculates = False
    plant_call = "plant"
    review_calls: tuple[str, ...] = ()

    def for_step(self, batch: Batch) -> "TreeSizer":
        """Returns the sizer of the step that is about to start: this one, unless speculation is paused."""
        return self

    def plant(self, batch: Batch, fixed_trees: list[FixedTree], calls: Calls) -> None:
        """Starts the trees of a batch that has been written to the state."""
        calls.run(self.plant_call, len(batch), "draft")

    def wants_drafter(self, backlog: int) -> bool:
        """Says whether the drafter should run in this step, given the tokens that it would have to read first."""
        return False

    def wants_deeper(self) -> bool:
        """Says whether the drafter should run on the beam that its last level left."""
        return False

    def review(self, batch: Batch, drafted: Drafted, calls: Calls) -> None:
        """Follows the step's other calls."""
        for entry_point in self.review_calls:
            calls.run(entry_point, len(batch), "draft")

    def record_seconds(self, drafted: Drafted, step_seconds: float) -> None:
        """Takes the time of a step that has ended."""

    def record_yield(self, batch: Batch, tokens: int, seconds: float) -> None:
        """Takes the tokens of a step that only decoded, and the time from the end of the step before it to its own."""

    def plain_seconds(self, batch: Batch) -> float | None:
        """Estimates the time of a plain step, after a step of that batch of one sequence."""
        return None


class LibraryPlanner(TreeSizer):
    """The host's side of the planner in the library: it hands over settings and times, and reads decisions."""

    speculates = True
    plant_call = "price_and_plant"
    review_calls = ("review",)

    def __init__(self, library: Library, policy: DraftPolicy) -> None:
        self._state = library.state
        self._prices_plain_steps = not library.asynchronous  # where they are timed as speculative ones are
        present(self._state.tree_rows)[0] = policy.rows or 0
        present(self._state.draft_forced)[0] = policy.forced
        library.call("reset_planner", 0)

    def wants_drafter(self, backlog: int) -> bool:
        return backlog <= int(present(self._state.backlog_limit)[0])

    def wants_deeper(self) -> bool:
        return bool(present(self._state.draft_deeper)[0])

    def record_seconds(self, drafted: Drafted, step_seconds: float) -> None:
        seconds = present(self._state.step_seconds)
        seconds[Timed.LEVELS] = drafted.level_seconds
        seconds[Timed.REST] = step_seconds - drafted.level_seconds - drafted.catch_up_seconds

    def plain_seconds(self, batch: Batch) -> float | None:
        seconds = float(present(self._state.plain_seconds)[0]) if self._prices_plain_steps else 0.0
        return seconds if seconds > _UNTIMED_SECONDS else None


def fixed_tree(job: Job) -> FixedTree:
    return job.options.medusa_choices if isinstance(job, Generation) else ()
