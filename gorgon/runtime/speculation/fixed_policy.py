"""Sizes the trees of a library that has no planner. It measures nothing, so its steps are the same on every run.

`generate` copies the constants to C, where fixed_policy.c does the same for one sequence.
"""

import numpy as np

from gorgon.formats.state import NodeSource
from gorgon.runtime.backends.base import Library
from gorgon.runtime.speculation.calls import Calls
from gorgon.runtime.speculation.policy import Batch, Drafted, DraftPolicy, FixedTree, TreeSizer

# A row costs `load / (load + cheap rows)` tokens, where the load counts the batch's sequences and their context.
ROWS_PER_CHEAP_ROW = 64  # a device whose steps may have 256 rows has 4 cheap ones, and with 2,048 it has 32
CONTEXT_PER_CHEAP_ROW = 512  # that many tokens of context, times the cheap rows, load a step like one more sequence
HIGHEST_PRICE = 0.9  # a fixed tree's nodes score 1, and must outbid every price and floor
FORBIDDING_PRICE = 1e9

# The drafter goes deeper while any node's score is above the beam's floor.
HEADS_BEAM_FLOOR = 0.25
MODEL_BEAM_FLOOR = 0.6
LEAST_BEAM_SCORE = 0.5  # over `draft_rows`, it is the floor where those are given
ROWS_PER_PROPOSAL = 2
ROWS_PER_BEAM_NODE = 4
LEAST_PROPOSALS = 4
LEAST_BEAM_WIDTH = 3

# The drafter earns credit for each token that it alone foresaw, pays for each level, and is paused when it is in debt.
TOKEN_CREDIT = 16
MOST_CREDIT = 64
HEADS_LEVEL_COST = 1
MODEL_LEVEL_COST = 7
SHORTEST_PAUSE = 8  # steps, times the cost of a level; it doubles until the drafter has all its credit back
LONGEST_PAUSE = 64
PROBE_LEVELS = 2  # that it has credit for after a pause
LONGEST_BACKLOG = 128  # tokens that a draft model may read before it drafts


class FixedPolicy(TreeSizer):
    speculates = True

    def __init__(self, library: Library, policy: DraftPolicy) -> None:
        drafter = library.manifest.drafter
        reads_text = drafter is not None and drafter.reads_text
        self._state = library.state
        self._limits = library.manifest.limits
        self._policy = policy
        self._cheap_rows = max(self._limits.rows // ROWS_PER_CHEAP_ROW, 1)
        self._row_counts = np.arange(self._limits.rows + 1)
        self._beam_floor = MODEL_BEAM_FLOOR if reads_text else HEADS_BEAM_FLOOR
        self._level_cost = MODEL_LEVEL_COST if reads_text else HEADS_LEVEL_COST
        self._credit = MOST_CREDIT
        self._next_pause = SHORTEST_PAUSE
        self._steps_to_wait = 0

    def plant(self, batch: Batch, fixed_trees: list[FixedTree], calls: Calls) -> None:
        self._set_prices(batch)
        self._set_breadth(len(batch), fixed_trees)
        super().plant(batch, fixed_trees, calls)

    def wants_drafter(self, backlog: int) -> bool:
        return not self._policy.rows and not self._steps_to_wait and backlog <= LONGEST_BACKLOG

    def wants_deeper(self) -> bool:
        return not self._policy.rows

    def review(self, batch: Batch, drafted: Drafted, calls: Calls) -> None:
        if not drafted.levels:
            self._steps_to_wait = max(self._steps_to_wait - 1, 0)
            return
        foreseen = 0
        for entry, count in enumerate(self._state.accepted_count[: len(batch)].tolist()):
            foreseen += self._state.accepted_sources[entry, :count].tolist().count(NodeSource.DRAFTER)
        self._credit += foreseen * TOKEN_CREDIT - drafted.levels * len(batch) * self._level_cost
        if self._credit >= MOST_CREDIT:
            self._credit = MOST_CREDIT
            self._next_pause = SHORTEST_PAUSE
        elif self._credit < 0:
            self._credit = PROBE_LEVELS * self._level_cost
            self._steps_to_wait = self._next_pause * self._level_cost
            self._next_pause = min(2 * self._next_pause, LONGEST_PAUSE)

    def _set_prices(self, batch: Batch) -> None:
        state = self._state
        if self._policy.rows:
            price = 0.0
            state.beam_floor[0] = LEAST_BEAM_SCORE / self._policy.rows
        else:
            context = sum(job.computed for job, _ in batch)
            load = len(batch) + context // (CONTEXT_PER_CHEAP_ROW * self._cheap_rows)
            price = min(load / (load + self._cheap_rows), HIGHEST_PRICE)
            state.beam_floor[0] = min(max(2 * price, self._beam_floor), HIGHEST_PRICE)
        prices = price * self._row_counts
        if self._policy.forced:
            prices[sum(rows for _, rows in batch)] = FORBIDDING_PRICE
        state.row_price[:] = prices
        state.node_floor[0] = 0.0 if self._policy.forced else price

    def _set_breadth(self, sequences: int, fixed_trees: list[FixedTree]) -> None:
        fixed_width = max((path[-1] + 1 for tree in fixed_trees for path in tree), default=0)
        breadth = self._policy.rows or self._cheap_rows // sequences
        proposals = max(breadth // ROWS_PER_PROPOSAL, LEAST_PROPOSALS, fixed_width)
        self._state.proposals[0] = min(proposals, self._limits.proposals)
        self._state.beam_width[0] = max(breadth // ROWS_PER_BEAM_NODE, LEAST_BEAM_WIDTH)
