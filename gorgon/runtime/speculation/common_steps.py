"""Tells a library at load which calls the commonest steps make, so that the first answers are as fast as later ones."""

from collections.abc import Iterator
from typing import TypeAlias

from gorgon.runtime.backends.base import Layout, Library
from gorgon.runtime.speculation.pausing import PausingPlanner
from gorgon.runtime.speculation.policy import DraftPolicy, TreeSizer

_Run: TypeAlias = tuple[list[str], int, Layout]  # calls that are queued in a row, their sequences and their rows

_TREE_ROWS = (1, 2, 4, 8, 16, 32, 64)
_BEAM_ROWS = (1, 2, 4, 8)
_PROMPT_ROWS = (32, 64, 128, 16, 256, 8, 384, 512)  # the likeliest first
_BATCHES = (2, 4, 8)


def prepare_common_steps(library: Library, policy: DraftPolicy, sizer: TreeSizer, observes: bool, timed: bool) -> None:
    """Calls that are `timed` run one by one."""
    limits = library.manifest.limits
    for calls, sequences, layout in _common_runs(library, policy, sizer, observes):
        if sequences <= limits.sequences and layout.rows <= limits.rows:
            for part in [[call] for call in calls] if timed else [calls]:
                library.prepare(part, sequences, layout)


def _common_runs(library: Library, policy: DraftPolicy, sizer: TreeSizer, observes: bool) -> Iterator[_Run]:
    """The library may stop preparing at any point, so those of one sequence's answer come first."""
    drafter = library.manifest.drafter if policy.drafter else None
    forward = ["verify", "accept", "commit", *(["observe"] if observes else [])]
    plain = ["plant", "choose", *forward]
    reviewed = [*forward, *sizer.review_calls]
    decodes_plainly = not sizer.speculates or isinstance(sizer, PausingPlanner)
    if decodes_plainly:
        yield plain, 1, Layout(1, 1)
    if sizer.speculates:
        yield [sizer.plant_call, "choose"], 1, Layout(1, 1)
        yield from ((reviewed, 1, Layout(rows, rows)) for rows in _TREE_ROWS)
    if drafter:
        yield ["choose"], 1, Layout(1, 1)
        first_rows = _BEAM_ROWS if drafter.reads_text else (1,)
        yield from (([sizer.plant_call, drafter.levels[0]], 1, Layout(rows, 1)) for rows in first_rows)
        for level in dict.fromkeys(drafter.levels[1:]):
            yield from (([level], 1, Layout(rows, rows)) for rows in _BEAM_ROWS)
    yield from (([sizer.plant_call, "choose", *reviewed], 1, Layout(rows, 1)) for rows in _PROMPT_ROWS)
    if decodes_plainly:
        yield from ((plain, sequences, Layout(sequences, sequences)) for sequences in _BATCHES)
