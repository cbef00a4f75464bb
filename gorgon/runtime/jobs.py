"""The two kinds of work that the loop does for a caller: generating an answer, and scoring a text."""

import time
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gorgon.runtime.backends.base import Library
from gorgon.runtime.options import Options
from gorgon.runtime.results import SOURCES, Delta, TokenLogprobs
from gorgon.runtime.scheduling.sequence import Sequence
from gorgon.runtime.text.grammar import Constraint
from gorgon.runtime.text.text_stream import TextStream

Sink: TypeAlias = Callable[[Any], None]  # takes results or an exception, on the loop's thread
Hints: TypeAlias = list[tuple[int, int]]  # token and parent; the root is node 0, hint i is node i + 1

_SCORING_CHUNK = 64  # bounds the memory that logits take


class Job(Sequence):
    def __init__(self, tokens: list[int], sink: Sink) -> None:
        super().__init__(tokens)
        self.sink, self.prompt_length = sink, len(tokens)
        self.length_limit = len(tokens)
        self.done = self.cancelled = False
        self.drafted = 0  # tokens that a draft model has read
        self.constraint: Constraint | None = None
        self.submitted = time.perf_counter()

    @property
    def step_limit(self) -> int:
        """The most tokens that the job may have after the next step."""
        return min(self.length_limit, self.horizon or self.length_limit)

    def configure(self, library: Library) -> None:
        """Writes the job's settings to its slot."""
        library.state.tokens[self.slot, : len(self.tokens)] = self.tokens
        library.state.prompt_length[self.slot] = self.prompt_length
        library.state.state_table[self.slot] = max(self.state, 0)
        library.state.masked[self.slot] = self.constraint is not None
        library.state.choice_count[self.slot] = 0

    def outputs(self, rows: int) -> int:
        """How many of the next `rows` need logits."""
        return 0

    def collect(self, library: Library, entry: int, sampled: list[int]) -> None:
        raise NotImplementedError


class Scoring(Job):
    """Sends the rows of the named tensors, a chunk at a time, then None."""

    def __init__(self, tokens: list[int], sink: Sink, tensors: tuple[str, ...]) -> None:
        super().__init__(tokens, sink)
        self._tensors, self.shares_prefix = tensors, False
        self._sent = 0  # rows; a preempted job computes them again
        self.chunk_limit = _SCORING_CHUNK if "logits" in tensors else None

    def outputs(self, rows: int) -> int:
        return rows if "logits" in self._tensors else 0

    def collect(self, library: Library, entry: int, sampled: list[int]) -> None:
        roots = [library.state.root_output if name == "logits" else library.state.root_row for name in self._tensors]
        ends = [root[entry] + 1 for root in roots]
        if (fresh := self.computed - self._sent) > 0:
            parts = [library[name][end - fresh : end] for name, end in zip(self._tensors, ends, strict=True)]
            self.sink(np.concatenate(parts, axis=1))
            self._sent = self.computed
        if not self.pending:
            self.done = True
            self.sink(None)


class Generation(Job):
    """Sends a `Delta` after each step."""

    def __init__(
        self,
        prompt: list[int],
        sink: Sink,
        options: Options,
        context: int,
        stop_ids: frozenset[int],
        text: TextStream,
        constraint: Constraint | None,
    ) -> None:
        super().__init__(prompt, sink)
        self.options, self._text, self.constraint = options, text, constraint
        self.length_limit = min(context, len(prompt) + (options.max_tokens or context))
        self._stop_ids = frozenset() if options.ignore_eos and not constraint else stop_ids
        self._steps = self._cached = 0
        self._first_token = 0.0

    def configure(self, library: Library) -> None:
        super().configure(library)
        options, slot = self.options, self.slot
        library.state.temperature[slot] = options.temperature
        library.state.top_k[slot] = options.top_k
        library.state.top_p[slot] = options.top_p
        library.state.min_p[slot] = options.min_p
        library.state.repetition_penalty[slot] = options.repetition_penalty
        library.state.presence_penalty[slot] = options.presence_penalty
        library.state.frequency_penalty[slot] = options.frequency_penalty
        library.state.seed[slot] = np.array([options.seed % 2**64], np.uint64).view(np.int32)
        library.state.logprob_count[slot] = 0 if options.logprobs is None else options.logprobs + 1
        library.state.typical[slot] = options.acceptance == "typical"
        # The library's list only ends accepted runs early; `collect` is what stops an answer.
        stops = sorted(self._stop_ids)[: library.state.stop_ids.shape[1]]
        library.state.stop_count[slot], library.state.stop_ids[slot, : len(stops)] = len(stops), stops
        library.state.bias_count[slot] = count = len(options.logit_bias)
        library.state.bias_ids[slot, :count] = list(options.logit_bias)
        library.state.bias_values[slot, :count] = list(options.logit_bias.values())
        if options.medusa_choices:
            paths = [(), *options.medusa_choices]
            library.state.choice_count[slot] = len(paths)
            library.state.choices[slot, 1 : len(paths)] = [(paths.index(path[:-1]), path[-1]) for path in paths[1:]]

    def outputs(self, rows: int) -> int:
        return int(rows == self.pending)

    def collect(self, library: Library, entry: int, sampled: list[int]) -> None:
        if not sampled:
            return
        if self.constraint:
            self.constraint.advance(sampled)
        now = time.perf_counter()
        if self._first_token:
            self._steps += 1
        else:
            self._first_token, self._cached = now, self.reused
        text, count, reason = self._read(sampled)
        self.done = reason is not None
        delta = Delta(
            text=text,
            token_ids=sampled[:count],
            finish_reason=reason,
            logprobs=self._logprobs(library, entry, sampled[:count]),
            sources=[SOURCES[code] for code in library.state.accepted_sources[entry, :count]],
            steps=self._steps,
            prompt_tokens=self.prompt_length,
            cached_tokens=self._cached,
            prefill_seconds=self._first_token - self.submitted,
            decode_seconds=now - self._first_token,
        )
        self.sink(delta)

    def _read(self, sampled: list[int]) -> tuple[str, int, str | None]:
        """The new text, how many of the tokens belong to the answer, and why it ended if it did."""
        text = ""
        for count, token in enumerate(sampled, 1):
            if token not in self._stop_ids:
                text += self._text.push(token)
            if token in self._stop_ids or self._text.stopped:
                return text + self._text.finish(), count, "stop"
        if len(self.tokens) >= self.length_limit:
            return text + self._text.finish(), len(sampled), "length"
        return text, len(sampled), None

    def _logprobs(self, library: Library, entry: int, tokens: list[int]) -> list[TokenLogprobs]:
        if (wanted := self.options.logprobs) is None:
            return []
        chosen = library.state.accepted_logprobs[entry].tolist()
        tables = (library.state.top_tokens, library.state.top_logprobs)
        top = [table[entry, : len(tokens)][:, :wanted].tolist() for table in tables]
        return [
            TokenLogprobs(token, logprob, tuple(zip(ids, values, strict=True)))
            for token, logprob, ids, values in zip(tokens, chosen, *top, strict=False)
        ]
