"""One step of the one loop: draft, verify, accept, commit."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gorgon.runtime.backends.base import Library
from gorgon.runtime.jobs import Generation, Hints, Job
from gorgon.runtime.speculation.planner import Planner
from gorgon.runtime.text.grammar import Constraint
from gorgon.runtime.trace import Trace

Batch = list[tuple[Job, int]]  # each job with the number of its pending tokens to run

_BEAM_WIDTH, _PROPOSALS = 3, 4


@dataclass(frozen=True)
class DraftPolicy:
    lookup: bool = False
    drafter: bool = False
    forced: bool = False  # draft on every step, whether or not it pays
    rows: int | None = None  # per sequence, root included; None leaves it to the planner


class Stepper:
    def __init__(self, library: Library, policy: DraftPolicy, planner: Planner | None, trace: Trace | None) -> None:
        self.library, self.policy, self._planner, self.trace = library, policy, planner, trace
        self._limits, self._drafter = library.manifest.limits, library.manifest.drafter
        self.stage_seconds: dict[str, float] = defaultdict(float)  # of steps that only decode
        self.steps = self.drafted_tokens = self.accepted_tokens = 0
        self._decoding_only = False
        self._calls: list[tuple[str, str, float, Callable[[], float]]] = []  # of this step, which a GPU may still be on

    def step(self, batch: Batch) -> list[list[int]]:
        """Returns each job's new tokens."""
        library, count, began = self.library, len(batch), time.perf_counter()
        self._decoding_only = all(job.decoding for job, _ in batch)
        for job, _ in batch:
            self._write_slot(job)
        levels = self._draft(batch)
        rows = int(library.state.row_count[0])
        # A GPU verifies while the host computes the masks.
        bound = {
            entry: job.constraint for entry, (job, chain) in enumerate(batch) if job.constraint and job.outputs(chain)
        }
        trees = {entry: self._tree(entry) for entry in bound}
        self._call("verify", count)
        for entry, constraint in bound.items():
            self._write_masks(entry, constraint, *trees[entry])
        self._call("accept", count)
        self._call("commit", count)
        if self.policy.drafter and self._drafter and not self._drafter.reads_text:
            self._call("observe", count, "draft")
        self._record_calls()
        lengths = library.state.accepted_count[:count].tolist()
        if self._planner and self._decoding_only:
            self._planner.record_step(rows, levels, sum(lengths))
        self.steps += 1
        self.drafted_tokens += rows - sum(chain for _, chain in batch)
        self.accepted_tokens += sum(length - 1 for length in lengths if length)
        if self.trace:
            self.trace.span("step", began, sequences=count, rows=rows, draft_levels=levels, tokens=sum(lengths))
        accepted = library.state.accepted_tokens
        return [accepted[entry, :length].tolist() for entry, length in enumerate(lengths)]

    def _write_slot(self, job: Job) -> None:
        library = self.library
        if not job.decoding and job.computed == job.reused:
            job.configure(library)
            job.drafted = 0
        library.state.length_limit[job.slot] = job.step_limit
        library.state.page_table[job.slot, : len(job.pages)] = job.pages
        if pages := job.window_pages:
            library.state.window_table[job.slot, job.window_start : job.window_start + len(pages)] = pages

    def _tree(self, entry: int) -> tuple[int, list[int], list[int]]:
        """The root's output, and the nodes' tokens and parents."""
        state = self.library.state
        root = int(state.root_row[entry])
        rows = slice(root, root + int(state.tree_size[entry]))
        parents = state.row_parent[rows] - root
        return int(state.root_output[entry]), state.row_token[rows].tolist(), parents.tolist()

    def _write_masks(
        self, entry: int, constraint: Constraint, output: int, tokens: list[int], parents: list[int]
    ) -> None:
        library, began = self.library, time.perf_counter()
        masks = np.zeros((len(tokens), library.state.token_mask.shape[1]), np.int32)
        if not constraint.fill_masks(tokens, parents, masks):
            library.state.tree_size[entry] = 1
        seconds = time.perf_counter() - began
        library.state.token_mask[output : output + len(tokens)] = masks
        self._calls.append(("masks", "accept", began, lambda: seconds))

    def _call(self, entry: str, count: int, stage: str | None = None, level: int = 0) -> None:
        began = time.perf_counter()
        wait = self.library.call(entry, count, level)
        seconds = time.perf_counter() - began
        self._calls.append((entry, stage or entry, began, wait or (lambda: seconds)))

    def _record_calls(self) -> None:
        ended = 0.0
        for name, stage, called, wait in self._calls:
            began, seconds = max(called, ended), wait()
            ended = began + seconds
            if self._decoding_only:
                self.stage_seconds[stage] += seconds
            if self.trace:
                self.trace.span(name, began, ended=min(ended, time.perf_counter()))
        self._calls.clear()

    def hints(self, job: Job) -> Hints:
        """Returns the nodes that the host drafts in place of the drafter: the tokens that a grammar forces."""
        if not (job.constraint and self._budget(job)):
            return []
        forced = job.constraint.forced_tokens()[: self._limits.depth]
        # A drafter usually foresees a single forced token, and more after it.
        return [(token, parent) for parent, token in enumerate(forced)] if len(forced) > self.policy.drafter else []

    def _draft(self, batch: Batch) -> int:
        """Lays out the target's rows. Returns how many passes the drafter made."""
        library, count = self.library, len(batch)
        hints = {job: self.hints(job) for job, _ in batch if job.decoding}
        decoding = [job for job, _ in batch if job.decoding and not hints[job] and self._budget(job)]
        choices = [job.options.medusa_choices for job in decoding if isinstance(job, Generation)]
        fixed_depth = max((len(paths[-1]) for paths in choices if paths), default=0)
        # The levels that run whatever the planner thinks.
        least = max(fixed_depth, (self.policy.rows or 1) - 1, int(self.policy.forced))
        self._set_prices(batch, choices)
        drafting = decoding if self._should_expand(0, len(decoding), least, self._backlog(decoding)) else []
        if drafting and self._drafter and self._drafter.reads_text:
            self._catch_up(drafting)

        for entry, (job, rows) in enumerate(batch):
            self._write_entry(entry, job, job.computed, rows, job.outputs(rows))
            if job.decoding:
                library.state.batch_budget[entry] = len(hints.get(job, ())) or self._budget(job)
            if hints.get(job):
                library.state.batch_hint_count[entry] = len(hints[job])
                library.state.batch_hints[entry, : len(hints[job])] = hints[job]
            if job in drafting and self._drafter and job.step_limit - len(job.tokens) > 1:
                library.state.batch_draft_start[entry] = job.drafted if self._drafter.reads_text else job.computed
                job.drafted = len(job.tokens)
        self._call("plant", count, "draft")
        levels = self._expand(count, least) if drafting else 0
        self._call("choose", count, "draft")
        return levels

    def _write_entry(self, entry: int, job: Job, start: int, rows: int, outputs: int) -> None:
        state = self.library.state
        state.batch_slot[entry] = job.slot
        state.batch_start[entry] = start
        state.batch_chain[entry] = rows
        state.batch_outputs[entry] = outputs
        state.batch_samples[entry] = outputs > 0 and isinstance(job, Generation)
        state.batch_budget[entry] = 0
        state.batch_hint_count[entry] = 0
        state.batch_draft_start[entry] = -1

    def _budget(self, job: Job) -> int:
        if job.constraint and not job.constraint.allows_drafts:
            return 0
        if isinstance(job, Generation) and job.options.medusa_choices:
            return len(job.options.medusa_choices)
        return (self.policy.rows or self._limits.page) - 1 if self.policy.lookup or self.policy.drafter else 0

    def _set_prices(self, batch: Batch, choices: list[Sequence[tuple[int, ...]]]) -> None:
        library, rows = self.library, sum(rows for _, rows in batch)
        widest = max((path[-1] + 1 for paths in choices for path in paths), default=0)
        library.state.use_lookup[0] = self.policy.lookup
        breadth = self.policy.rows or (self._planner.cheap_rows // len(batch) if self._planner else 0)
        library.state.proposals[0] = min(max(widest, _PROPOSALS, breadth // 2), self._limits.proposals)
        library.state.beam_width[0] = max(_BEAM_WIDTH, breadth // 4)
        floor = 0.0
        if self._planner and not self.policy.rows:
            context = sum(job.computed for job, _ in batch) / len(batch)
            prices, floor = self._planner.prices(len(batch), rows, context)
            if any(choices):  # a fixed tree's nodes score 1, and must outbid every price
                prices[1:], floor = prices[0] + (prices[1:] - prices[:-1]).clip(max=0.9).cumsum(), min(floor, 0.45)
            if self.policy.forced:  # one node is verified even at a loss
                prices[rows] = 1e9
            library.state.row_price[:] = prices
        else:
            library.state.row_price[:] = 0
        library.state.node_floor[0] = 0.0 if self.policy.forced else floor
        library.state.beam_floor[0] = max(2 * floor, 0.5 / (self.policy.rows or self._limits.page))

    def _should_expand(self, level: int, score: float, least: int, backlog: int = 0) -> bool:
        if not (self.policy.drafter and self._drafter and score > 0 and level < len(self._drafter.levels)):
            return False
        return level < least or bool(
            self._planner and not self.policy.rows and self._planner.worth_expanding(level, score, backlog)
        )

    def _expand(self, count: int, least: int) -> int:
        library, level = self.library, 0
        score = float(library.state.output_count[0])
        while self._drafter and score and (level == 0 or self._should_expand(level, score, least)):
            self._call(self._drafter.levels[level], count, "draft", level)
            if self._planner:
                self._planner.record_level(level, score, float(library.state.draft_gain[0]))
            level, score = level + 1, float(library.state.beam_mass[0])
        return level

    def _backlog(self, jobs: list[Job]) -> int:
        """Tokens that a draft model must read before it can draft."""
        return sum(job.computed - job.drafted for job in jobs) if self._drafter and self._drafter.reads_text else 0

    def _catch_up(self, jobs: list[Job]) -> None:
        """Lets a draft model read the text that it has missed, all but what fits in its first level."""
        allowance = self._limits.rows // len(jobs)
        for job in jobs:
            while len(job.tokens) - job.drafted > allowance:
                rows = min(job.computed - job.drafted, self._limits.rows)
                self._write_entry(0, job, job.drafted, rows, 0)
                for entry in ("plant", "choose", "catch_up"):
                    self._call(entry, 1, "draft")
                self._record_calls()
                job.drafted += rows
