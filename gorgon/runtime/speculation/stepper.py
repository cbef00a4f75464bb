"""One step of the one loop: draft, verify, accept, commit."""

import time
from typing import NamedTuple

import numpy as np

from gorgon.formats.state import PLANNER
from gorgon.runtime.backends.base import Library
from gorgon.runtime.jobs import Hints, Job
from gorgon.runtime.speculation.calls import Calls
from gorgon.runtime.speculation.drafting import DraftStage
from gorgon.runtime.speculation.fixed_policy import FixedPolicy
from gorgon.runtime.speculation.policy import Batch, DraftPolicy, LibraryPlanner, TreeSizer
from gorgon.runtime.text.grammar import Constraint
from gorgon.runtime.trace import Trace


class _ConstrainedTree(NamedTuple):
    """The chosen tree of a batch entry that a grammar binds. Node 0 is its root."""

    entry: int
    constraint: Constraint
    root_output: int
    tokens: list[int]
    parents: list[int]


class Stepper:
    def __init__(self, library: Library, policy: DraftPolicy, trace: Trace | None) -> None:
        drafter = library.manifest.drafter
        self.library = library
        self.policy = policy
        self.trace = trace
        self.steps = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._observes = policy.drafter and drafter is not None and not drafter.reads_text
        self._calls = Calls(library, trace)
        self._sizer = _choose_sizer(library, policy)
        self._draft_stage = DraftStage(library, policy, self._sizer, self._calls)

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The time of each stage, over the steps that only decoded."""
        return self._calls.stage_seconds

    def step(self, batch: Batch) -> list[list[int]]:
        """Returns each job's new tokens."""
        began = time.perf_counter()
        state = self.library.state
        calls = self._calls
        sequences = len(batch)
        calls.decoding_only = all(job.decoding for job, _ in batch)
        for job, _ in batch:
            self._write_slot(job)
        drafted = self._draft_stage.run(batch, {job: self.hints(job) for job, _ in batch if job.decoding})
        rows = int(state.row_count[0])

        # The trees are read first, so that an asynchronous device verifies while the host computes the masks.
        constrained_trees = self._constrained_trees(batch)
        calls.run("verify", sequences)
        for tree in constrained_trees:
            self._write_masks(tree)
        calls.run("accept", sequences)
        if any(job.calls_score for job, _ in batch):
            calls.run("score", sequences)
        calls.run("commit", sequences)
        if self._observes:
            calls.run("observe", sequences, "draft")
        self._sizer.review(batch, drafted, calls)
        calls.finish()
        counts = state.accepted_count[:sequences].tolist()
        self._sizer.record_seconds(drafted, time.perf_counter() - began)

        self.steps += 1
        self.drafted_tokens += rows - sum(chain for _, chain in batch)
        self.accepted_tokens += sum(count - 1 for count in counts if count)
        if self.trace:
            levels = drafted.levels
            self.trace.span("step", began, sequences=sequences, rows=rows, draft_levels=levels, tokens=sum(counts))
        return [state.accepted_tokens[entry, :count].tolist() for entry, count in enumerate(counts)]

    def hints(self, job: Job) -> Hints:
        """Returns the nodes that the host drafts in place of the drafter: the tokens that a grammar forces."""
        if not (job.constraint and self._draft_stage.budget(job)):
            return []
        forced = job.constraint.forced_tokens()[: self.library.manifest.limits.depth]
        if self.policy.drafter and len(forced) == 1:  # a drafter usually foresees that token, and more after it
            return []
        return [(token, parent) for parent, token in enumerate(forced)]

    def _write_slot(self, job: Job) -> None:
        state = self.library.state
        if not job.decoding and job.computed == job.reused:
            job.configure(self.library)
            job.drafted = 0
        state.length_limit[job.slot] = job.step_limit
        state.page_table[job.slot, : len(job.pages)] = job.pages
        if pages := job.window_pages:
            state.window_table[job.slot, job.window_start : job.window_start + len(pages)] = pages

    def _constrained_trees(self, batch: Batch) -> list[_ConstrainedTree]:
        state = self.library.state
        trees = []
        for entry, (job, chain) in enumerate(batch):
            if job.constraint and job.outputs(chain):
                root = int(state.root_row[entry])
                rows = slice(root, root + int(state.tree_size[entry]))
                tokens = state.row_token[rows].tolist()
                parents = (state.row_parent[rows] - root).tolist()
                trees.append(_ConstrainedTree(entry, job.constraint, int(state.root_output[entry]), tokens, parents))
        return trees

    def _write_masks(self, tree: _ConstrainedTree) -> None:
        state = self.library.state
        began = time.perf_counter()
        masks = np.zeros((len(tree.tokens), state.token_mask.shape[1]), np.int32)
        if not tree.constraint.fill_masks(tree.tokens, tree.parents, masks):
            state.tree_size[tree.entry] = 1
        self._calls.add_host_work("masks", "accept", began)
        state.token_mask[tree.root_output : tree.root_output + len(masks)] = masks


def _choose_sizer(library: Library, policy: DraftPolicy) -> TreeSizer:
    if not policy.speculates:
        return TreeSizer()
    if PLANNER in library.manifest.capabilities:
        return LibraryPlanner(library, policy)
    return FixedPolicy(library, policy)
