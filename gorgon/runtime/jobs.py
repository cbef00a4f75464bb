"""The kinds of work that the loop does for a caller: generating an answer, and reading or scoring a text."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from gorgon.formats.state import IMAGE_ROW, SCORING
from gorgon.runtime.backends.base import Library
from gorgon.runtime.backlog import Backlog
from gorgon.runtime.images.base import PromptImage
from gorgon.runtime.options import Options
from gorgon.runtime.results import SOURCES, Delta, TokenLogprobs
from gorgon.runtime.scheduling.sequence import Sequence
from gorgon.runtime.state_view import StateView
from gorgon.runtime.text.grammar import Constraint
from gorgon.runtime.text.text_stream import TextStream

Sink: TypeAlias = Callable[[Any], None]  # takes results or an exception, on the loop's thread
Hints: TypeAlias = list[tuple[int, int]]  # token and parent; the root is node 0, hint i is node i + 1

_SCORING_CHUNK = 64  # rows in one step, which bounds the memory that their logits take
_PROMPT_LOGPROBS = ("prompt_logprobs", "prompt_top_tokens", "prompt_top_logprobs")


class Job(Sequence, ABC):
    """A sequence with a caller, who hears of its results through `sink`."""

    calls_score = False  # whether its steps need the entry point `score`

    def __init__(self, tokens: list[int], sink: Sink, images: Iterable[PromptImage] = ()) -> None:
        super().__init__(tokens, tuple(images))
        self.sink = sink
        self.prompt_length = len(tokens)
        self.length_limit = len(tokens)  # of the prompt and the answer together
        self.done = False
        self.cancelled = False  # the only attribute that another thread may set
        self.backlog: Backlog | None = None  # of its request, if that is to pause for a slow reader
        self.listed_pages = (0, 0)  # the ends of its page table and its window table, as far as its slot has them
        self.wants_logprobs = False  # of the tokens that are sampled
        self.constraint: Constraint | None = None
        self.submitted = time.perf_counter()

    @property
    def step_limit(self) -> int:
        """The most tokens that the job may have after the next step."""
        return min(self.length_limit, self.horizon or self.length_limit)

    @property
    def can_run_ahead(self) -> bool:
        """Whether its next step may start before `collect` has seen the last."""
        return False

    def configure(self, library: Library) -> None:
        """Writes the job's text and settings to its slot."""
        state = library.state
        tokens = np.array(self.tokens, np.int32)
        for image in self.images:
            tokens[image.positions] = IMAGE_ROW
        state.tokens[self.slot, : len(tokens)] = tokens
        if state.rope_shift is not None:
            state.rope_shift[self.slot] = sum(image.rope_shift for image in self.images)
        state.prompt_length[self.slot] = self.prompt_length
        state.state_table[self.slot] = max(self.state, 0)
        state.masked[self.slot] = self.constraint is not None
        state.choice_count[self.slot] = 0
        state.logprob_count[self.slot] = 0

    def fail(self, error: Exception) -> None:
        self.done = True
        with contextlib.suppress(Exception):  # a broken sink must not stop the other jobs
            self.sink(error)

    @abstractmethod
    def outputs(self, rows: int) -> int:
        """Returns how many of the next `rows`, counted from their end, need logits."""

    @abstractmethod
    def collect(self, library: Library, results: StateView, entry: int, sampled: list[int]) -> None:
        """Sends the caller what the step yielded for this job, which was that batch entry.

        If the job `can_run_ahead`, only `results` are still that step's, and the library may be at the next.
        """


class Scoring(Job):
    """Sends the rows of the named tensors side by side, a chunk at a time, and then None."""

    def __init__(
        self, tokens: list[int], sink: Sink, tensors: tuple[str, ...], images: Iterable[PromptImage] = ()
    ) -> None:
        super().__init__(tokens, sink, images)
        self.shares_prefix = False  # a cached prefix would yield no rows
        self.chunk_limit = _SCORING_CHUNK if "logits" in tensors else None
        self._tensors = tensors
        self._sent = 0  # rows; a preempted job computes them again

    def outputs(self, rows: int) -> int:
        return rows if "logits" in self._tensors and not self.priming else 0

    def collect(self, library: Library, results: StateView, entry: int, sampled: list[int]) -> None:
        unsent = self.computed - self._sent
        if unsent > 0:
            self.sink(self._results(library, entry, unsent))
            self._sent = self.computed
        if not self.pending:
            self.done = True
            self.sink(None)

    def _results(self, library: Library, entry: int, count: int) -> Any:
        """Returns what is sent for the entry's last `count` rows."""
        parts = [library[name][_last_rows(library.state, name, entry, count)] for name in self._tensors]
        return np.concatenate(parts, axis=1)


class PromptScoring(Scoring):
    """Sends the `TokenLogprobs` of every token but the first, a list at a time, and then None."""

    def __init__(self, tokens: list[int], sink: Sink, alternatives: int) -> None:
        super().__init__(tokens, sink, ("logits",))
        self._alternatives = alternatives
        self._token_limit = 0

    def configure(self, library: Library) -> None:
        super().configure(library)
        self.calls_score = SCORING in library.manifest.capabilities
        self._token_limit = int(library.state.token_limit[0])
        self._alternatives = min(self._alternatives, self._token_limit)
        library.state.logprob_count[self.slot] = self._alternatives + 1

    def _results(self, library: Library, entry: int, count: int) -> list[TokenLogprobs]:
        outputs = _last_rows(library.state, "logits", entry, count)
        tokens = self.tokens[self._sent + 1 : self.computed + 1]  # none follows the prompt's last row
        if not self.calls_score:
            rows = library["logits"][outputs][: len(tokens), : self._token_limit]
            return [_logprobs_of(token, row, self._alternatives) for token, row in zip(tokens, rows, strict=True)]
        own, top_ids, top_values = (library[name][outputs][: len(tokens)] for name in _PROMPT_LOGPROBS)
        own = np.where(np.less(tokens, self._token_limit), own, -np.inf)
        return _listed_logprobs(tokens, own, top_ids, top_values, self._alternatives)


def _last_rows(state: StateView, name: str, entry: int, count: int) -> slice:
    """The logits have a row for each output, and the other tensors one for each row of the step."""
    roots = state.root_output if name == "logits" else state.root_row
    end = roots[entry] + 1
    return slice(end - count, end)


def _logprobs_of(token: int, logits: np.ndarray, alternatives: int) -> TokenLogprobs:
    """Stands in for `score` in a library that lacks it."""
    logprobs = logits.astype(np.float64) - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    best = np.argpartition(-logprobs, min(alternatives, len(logits) - 1))[:alternatives].tolist()
    top = sorted(((rival, float(logprobs[rival])) for rival in best), key=lambda pair: (-pair[1], pair[0]))
    return TokenLogprobs(token, float(logprobs[token]) if token < len(logits) else -np.inf, tuple(top))


def _listed_logprobs(
    tokens: list[int], own: np.ndarray, top_ids: np.ndarray, top_values: np.ndarray, alternatives: int
) -> list[TokenLogprobs]:
    """Takes whole rows of the library's lists and cuts them, since an index must select one run of memory."""
    columns = (own.tolist(), top_ids[:, :alternatives].tolist(), top_values[:, :alternatives].tolist())
    return [
        TokenLogprobs(token, logprob, tuple(zip(ids, values, strict=True)))
        for token, logprob, ids, values in zip(tokens, *columns, strict=True)
    ]


class Generation(Job):
    """Sends a `Delta` after each step that yields tokens."""

    def __init__(
        self,
        prompt: list[int],
        sink: Sink,
        options: Options,
        context: int,
        stop_ids: frozenset[int],
        text: TextStream,
        constraint: Constraint | None,
        images: Iterable[PromptImage] = (),
    ) -> None:
        super().__init__(prompt, sink, images)
        self.options = options
        self.constraint = constraint
        self.wants_logprobs = options.logprobs is not None
        self.length_limit = min(context, len(prompt) + (options.max_tokens or context))
        self._text = text
        # A finished grammar allows only an end token, so that cannot be ignored.
        self._stop_ids = frozenset() if options.ignore_eos and not constraint else stop_ids
        self._decode_steps = 0
        self._cached_tokens = 0  # at the first token; a preemption changes `reused`
        self._first_token_time = 0.0

    @property
    def can_run_ahead(self) -> bool:
        """A grammar needs each token for the next mask. A stop that is found too late only wastes a step."""
        return not self.constraint and len(self.tokens) < self.length_limit and self.tokens[-1] not in self._stop_ids

    def configure(self, library: Library) -> None:
        super().configure(library)
        self._configure_sampler(library.state)
        self._configure_stops(library.state)
        if self.options.medusa_choices:
            self._configure_fixed_tree(library.state)

    def outputs(self, rows: int) -> int:
        return 1 if rows == self.pending else 0

    def collect(self, library: Library, results: StateView, entry: int, sampled: list[int]) -> None:
        if not sampled:
            return
        if self.constraint:
            self.constraint.advance(sampled)
        now = time.perf_counter()
        if self._first_token_time:
            self._decode_steps += 1
        else:
            self._first_token_time = now
            self._cached_tokens = self.reused
        text, count, finish_reason = self._detokenize(sampled)
        self.done = finish_reason is not None
        if self.done and self.constraint:
            self.constraint.close()
        delta = Delta(
            text=text,
            token_ids=sampled[:count],
            finish_reason=finish_reason,
            logprobs=self._logprobs(results, entry, sampled[:count]),
            sources=[SOURCES[flags] for flags in results.accepted_sources[entry, :count].tolist()],
            steps=self._decode_steps,
            prompt_tokens=self.prompt_length,
            cached_tokens=self._cached_tokens,
            prefill_seconds=self._first_token_time - self.submitted,
            decode_seconds=now - self._first_token_time,
            stop_string=self._text.matched_stop,
        )
        self.sink(delta)

    def _configure_sampler(self, state: StateView) -> None:
        options = self.options
        slot = self.slot
        state.temperature[slot] = options.temperature
        state.top_k[slot] = options.top_k
        state.top_p[slot] = options.top_p
        state.min_p[slot] = options.min_p
        state.repetition_penalty[slot] = options.repetition_penalty
        state.presence_penalty[slot] = options.presence_penalty
        state.frequency_penalty[slot] = options.frequency_penalty
        state.seed[slot] = np.array([options.seed % 2**64], np.uint64).view(np.int32)
        state.logprob_count[slot] = 0 if options.logprobs is None else options.logprobs + 1
        state.typical[slot] = options.acceptance == "typical"
        biases = options.logit_bias
        state.bias_count[slot] = len(biases)
        state.bias_ids[slot, : len(biases)] = list(biases)
        state.bias_values[slot, : len(biases)] = list(biases.values())

    def _configure_stops(self, state: StateView) -> None:
        """The library's list may be cut short, since it only ends accepted runs early; `collect` stops an answer."""
        stops = sorted(self._stop_ids)[: state.stop_ids.shape[1]]
        state.stop_count[self.slot] = len(stops)
        state.stop_ids[self.slot, : len(stops)] = stops

    def _configure_fixed_tree(self, state: StateView) -> None:
        paths = [(), *self.options.medusa_choices]  # the root's is empty
        parents_and_ranks = [(paths.index(path[:-1]), path[-1]) for path in paths[1:]]
        state.choice_count[self.slot] = len(paths)
        state.choices[self.slot, 1 : len(paths)] = parents_and_ranks

    def _detokenize(self, sampled: list[int]) -> tuple[str, int, str | None]:
        """Returns the new text, how many of the tokens belong to the answer, and why it ended if it did."""
        text = ""
        for count, token in enumerate(sampled, 1):
            if token not in self._stop_ids:
                text += self._text.push(token)
            if token in self._stop_ids or self._text.stopped:
                return text + self._text.finish(), count, "stop"
        if len(self.tokens) >= self.length_limit:
            return text + self._text.finish(), len(sampled), "length"
        return text, len(sampled), None

    def _logprobs(self, state: StateView, entry: int, tokens: list[int]) -> list[TokenLogprobs]:
        wanted = self.options.logprobs
        if wanted is None:
            return []
        new = (entry, slice(len(tokens)))
        return _listed_logprobs(
            tokens, state.accepted_logprobs[new], state.top_tokens[new], state.top_logprobs[new], wanted
        )
