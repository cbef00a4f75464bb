"""One step of the one loop: draft, verify, accept, commit."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gorgon.formats.state import PLANNER
from gorgon.runtime.backends.base import Layout, Library
from gorgon.runtime.encoding import EncoderPass
from gorgon.runtime.jobs import Hints, Job
from gorgon.runtime.speculation.calls import Calls, TimedCall
from gorgon.runtime.speculation.common_steps import prepare_common_steps
from gorgon.runtime.speculation.drafting import DraftStage
from gorgon.runtime.speculation.fixed_policy import FixedPolicy
from gorgon.runtime.speculation.pausing import PausingPlanner
from gorgon.runtime.speculation.policy import Batch, Drafted, DraftPolicy, LibraryPlanner, TreeSizer
from gorgon.runtime.speculation.supplied_rows import SuppliedRows
from gorgon.runtime.state_view import StateView
from gorgon.runtime.text.grammar import Constraint
from gorgon.runtime.trace import Trace


class _ConstrainedTree(NamedTuple):
    """The chosen tree of a batch entry that a grammar binds. Node 0 is its root."""

    entry: int
    constraint: Constraint
    root_output: int
    tokens: list[int]
    parents: list[int]


@dataclass(eq=False)
class Step:
    """A step that has started. An asynchronous device may be working on it until `Stepper.finish`."""

    batch: Batch
    decoding_only: bool
    has_trees: bool  # without, each job that decodes gains exactly one token
    sizer: TreeSizer
    layout: Layout
    drafted: Drafted
    began: float
    verify_began: float
    calls: list[TimedCall]
    results: Callable[[], StateView]
    follows: bool  # whether the step before it only decoded too, so that all the time since then is this one's
    new_tokens: list[list[int]] | None = None  # of each job, once the step has finished


class Stepper:
    def __init__(self, library: Library, policy: DraftPolicy, trace: Trace | None) -> None:
        drafter = library.manifest.drafter
        self.library = library
        self.policy = policy
        self.trace = trace
        self.steps = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self.plain_step_seconds: float | None = None
        self._observes = policy.drafter and drafter is not None and not drafter.reads_text
        self._calls = Calls(library, trace)
        self._sizer = _choose_sizer(library, policy)
        self._draft_stage = DraftStage(library, policy, self._calls)
        self._supplied_rows = SuppliedRows(library)
        self._unfinished: Step | None = None  # the latest step, until it finishes
        self._last_decoded = False  # whether the latest step only decoded
        self._last_ended = 0.0
        if policy.learning:
            policy.learning.start(library)
        prepare_common_steps(library, policy, self._sizer, self._observes, self._calls.timed)

    def close(self) -> None:
        try:
            if self.policy.learning:
                self.policy.learning.end(self.library)
        finally:
            self.library.close()
            if self.trace:
                self.trace.close()

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The time of each stage, over the steps that only decoded."""
        return self._calls.stage_seconds

    def start(self, batch: Batch) -> Step:
        """Makes all of a step's calls. A step without trees is queued behind the last one, finished or not."""
        self.library.check_files()
        with self.library.turn:
            return self._start(batch)

    def encode(self, encoder_pass: EncoderPass) -> np.ndarray:
        """Runs the encoder between two steps, neither of which is charged its time. The last must have finished."""
        self._last_decoded = False
        self.library.check_files()
        began = time.perf_counter()
        with self.library.turn:
            rows = self.library.encode(encoder_pass)
        if self.trace:
            self.trace.span("encode", began, rows=sum(encoder_pass.lengths))
        return rows

    def _start(self, batch: Batch) -> Step:
        sizer = self._sizer.for_step(batch)
        hints = self._hints_of_trees(batch, sizer)
        if hints and self._unfinished:
            self.finish(self._unfinished)
        began = time.perf_counter()
        decoding_only = all(job.decoding for job, _ in batch)
        self._calls.decoding_only = decoding_only
        for job, _ in batch:
            self._write_slot(job)
        self._supplied_rows.write(batch)
        if hints:
            layout, drafted = self._draft_stage.run(batch, hints, sizer)
        else:
            layout, drafted = self._draft_stage.run_plain(batch, sizer), Drafted()
        verify_began = time.perf_counter()
        self._verify_and_commit(batch)
        sizer.review(batch, drafted, self._calls)
        results = self.library.fetch_results(len(batch), any(job.wants_logprobs for job, _ in batch))
        if self.policy.learns and sizer.speculates:  # an asynchronous device does this while the host takes the results
            self._calls.run("learn", len(batch), "draft")
            self.library.flush()
        self.library.known_layout = None
        step = Step(
            batch,
            decoding_only,
            has_trees=bool(hints),
            sizer=sizer,
            layout=layout,
            drafted=drafted,
            began=began,
            verify_began=verify_began,
            results=results,
            calls=self._calls.take_pending(),
            follows=self._last_decoded,
        )
        self._unfinished = step
        self._last_decoded = decoding_only
        return step

    def finish(self, step: Step) -> list[list[int]]:
        """Waits for a step, and returns each job's new tokens. A job that has ended meanwhile gets none."""
        if step.new_tokens is None:
            results = step.results()
            counts = results.accepted_count[: len(step.batch)].tolist()
            step.new_tokens = [
                [] if job.done else results.accepted_tokens[entry, : counts[entry]].tolist()
                for entry, (job, _) in enumerate(step.batch)
            ]
            self._account(step, [len(tokens) for tokens in step.new_tokens])
        if step is self._unfinished:
            self._unfinished = None
        return step.new_tokens

    def hints(self, job: Job) -> Hints:
        """Returns the nodes that the host drafts in place of the drafter: the tokens that a grammar forces."""
        if not (job.constraint and self._draft_stage.budget(job)):
            return []
        forced = job.constraint.forced_tokens()[: self.library.manifest.limits.depth]
        if self.policy.drafter and len(forced) == 1:  # a drafter usually foresees that token, and more after it
            return []
        return [(token, parent) for parent, token in enumerate(forced)]

    def _hints_of_trees(self, batch: Batch, sizer: TreeSizer) -> dict[Job, Hints]:
        """Returns the hints, if any, of each job that gets a tree in this step."""
        hints = {job: self.hints(job) for job, _ in batch if job.decoding}
        return {job: own for job, own in hints.items() if own or (sizer.speculates and self._draft_stage.budget(job))}

    def _verify_and_commit(self, batch: Batch) -> None:
        calls = self._calls
        sequences = len(batch)
        # The trees are read first, so that an asynchronous device verifies while the host computes the masks.
        constrained_trees = self._constrained_trees(batch)
        calls.run("verify", sequences)
        for tree in constrained_trees:
            self.library.flush()
            self._write_masks(tree)
        calls.run("accept", sequences)
        if any(job.calls_score for job, _ in batch):
            calls.run("score", sequences)
        calls.run("commit", sequences)
        if self._observes:
            calls.run("observe", sequences, "draft")

    def _account(self, step: Step, counts: list[int]) -> None:
        """A step that was queued behind another begins when that one ends."""
        batch = step.batch
        began = max(step.began, self._last_ended)
        self._calls.account(step.calls, not_before=began)
        ended = time.perf_counter()
        step.sizer.record_seconds(step.drafted, ended - began)
        if step.decoding_only and all(counts):
            since = self._last_ended if step.follows else began
            step.sizer.record_yield(batch, sum(counts), ended - since - step.drafted.catch_up_seconds)
            if len(batch) == 1:
                self.plain_step_seconds = self._sizer.plain_seconds(batch)
        if step.decoding_only and not self._calls.timed:  # the stages after the draft ran as one
            verify_began = max(step.verify_began, began)
            self.stage_seconds["draft"] += verify_began - began
            self.stage_seconds["verify"] += ended - verify_began
            for stage in ("accept", "commit"):  # which callers may ask for by name
                self.stage_seconds.setdefault(stage, 0.0)
        self._last_ended = ended

        rows = step.layout.rows
        self.steps += 1
        self.drafted_tokens += rows - sum(chain for _, chain in batch)
        self.accepted_tokens += sum(count - 1 for count in counts if count)
        if self.trace:
            details = {"sequences": len(batch), "rows": rows, "draft_levels": step.drafted.levels}
            self.trace.span("step", began, ended=ended, **details, tokens=sum(counts))

    def _write_slot(self, job: Job) -> None:
        state = self.library.state
        if not job.decoding and job.computed == job.reused:
            job.configure(self.library)
            job.listed_pages = (0, 0)
        state.length_limit[job.slot] = job.step_limit
        window_end = job.window_start + len(job.window_pages)
        if job.listed_pages != (len(job.pages), window_end):
            job.listed_pages = (len(job.pages), window_end)
            state.page_table[job.slot, : len(job.pages)] = job.pages
            if job.window_pages:
                state.window_table[job.slot, job.window_start : window_end] = job.window_pages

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
    if PLANNER not in library.manifest.capabilities:
        return FixedPolicy(library, policy)
    if library.asynchronous and not (policy.forced or policy.rows):
        return PausingPlanner(library, policy)
    return LibraryPlanner(library, policy)
