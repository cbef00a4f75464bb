"""One request on its way through the engine. It never waits, so threads, coroutines and HTTP all drive the same one."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from gorgon.errors import PromptTooLong
from gorgon.formats.embedder import Task
from gorgon.protocol.answer import Answer
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.response_format import engine_format
from gorgon.runtime.backlog import Backlog, delta_bytes
from gorgon.runtime.jobs import Job, Sink
from gorgon.runtime.results import Delta, Output
from gorgon.runtime.text.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]

_HUGE_PROMPT = 1 << 16  # characters or token ids
_ADVANCE_BYTES = 1 << 18  # of deltas in one `advance`, which is a few milliseconds of work


class EngineInterface(Protocol):
    """What the protocol needs of an `Engine`."""

    name: str
    tokenizer: Tokenizer
    context_window_size: int
    limits_formats: bool

    def check_task(self, wanted: Task) -> None: ...

    def prepare(self, prompt: Any, sink: Sink, options: Mapping[str, Any]) -> Job: ...

    def submit(self, *jobs: Job) -> None: ...


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    answer_tokens: int


class Exchange:
    """One request and its answer.

    The constructor checks and tokenises the request. After `start`, call `advance` on each wake until `finished`.
    The jobs pause while too many of their deltas wait for `advance`.
    """

    task: Task = "generate"  # that the model must have
    max_logprobs = 5_000_000  # that a request may keep, alternatives included; each takes 8 bytes

    def __init__(self, engine: EngineInterface, options: Mapping[str, Any], choices: int, stream: bool) -> None:
        """`options` are the engine's request options. Each prompt gets that many `choices`."""
        engine.check_task(self.task)
        self.engine = engine
        self.streams = stream
        self.model = engine.name
        self.created = int(time.time())
        self.outputs: dict[int, Output] = {}  # of the choices that have ended
        self.cancelled = False
        self.behind = False  # the last `advance` left work for the next
        self._options = dict(options)
        if self._options.get("response_format", {}).get("type") == "text":  # has overridden any default
            del self._options["response_format"]
        if "response_format" in self._options:
            self._options["response_format"] = engine_format(self._options["response_format"], engine.limits_formats)
        if "temperature" not in engine.tokenizer.generation_defaults:
            self._options.setdefault("temperature", 1.0)
        self._choices = choices
        self._jobs: list[Job] = []
        self._answers: list[Answer] = []
        self._backlog = Backlog()
        self._keeps_logprobs = not stream
        self._kept_logprobs = 0
        self._events: deque[tuple[int, Delta | Exception]] = deque()
        self._wake: Callable[[], None] = lambda: None
        self._interval = 0.0
        self._due = math.inf

    @property
    def finished(self) -> bool:
        return len(self.outputs) == len(self._answers)

    def start(self, wake: Callable[[], None], interval: float = 0.0) -> None:
        """Submits the jobs.

        `wake` is called, on any thread, as each choice ends and when deltas pile up. For a stream it is also called
        after steps, at least `interval` seconds apart.
        """
        self._wake = wake
        self._interval = interval
        self._due = 0.0 if self.streams else math.inf
        for job in self._jobs:
            job.backlog = self._backlog
        self.engine.submit(*self._jobs)

    def cancel(self) -> None:
        self.cancelled = True
        jobs = self._jobs
        self._jobs = []  # their sinks refer to this object, so keeping them would make a cycle
        for job in jobs:
            job.cancelled = True
        self._backlog.discard()

    def advance(self) -> list[Json]:
        """Takes in what has arrived, and returns the chunks that a stream owes for it. Raises what a job raised.

        One call does little. If that leaves it `behind`, it wakes its caller again.
        """
        chunks = []
        room = _ADVANCE_BYTES
        while self._events and room > 0:
            index, delta = self._events[0]
            if isinstance(delta, Exception):
                raise delta
            if self.streams and (preface := self._preface(index)):
                chunks += preface
                room = 0
                break
            self._events.popleft()
            room -= delta_bytes(delta)
            self._take(index, delta)
            if self.streams:
                chunks += self._chunks(index, delta)
        self.behind = room <= 0 and bool(self._events)
        if self.behind:
            self._wake()
        return chunks

    def response(self) -> Json:
        """Returns the whole answer, once it is `finished`. Its long lists may be lazy, and it can be read only once."""
        raise NotImplementedError

    def usage(self) -> Usage:
        """Returns the counts of tokens so far. The `n` choices of a prompt count it once."""
        prompts = [answer.last for answer in self._answers[:: self._choices] if answer.last]
        return Usage(
            prompt_tokens=sum(delta.prompt_tokens for delta in prompts),
            cached_tokens=sum(delta.cached_tokens for delta in prompts),
            answer_tokens=sum(len(answer.token_ids) for answer in self._answers),
        )

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
        """Returns the chunks that stream a step of a choice. For the last step of all, `finished` is already true."""
        raise NotImplementedError

    def _preface(self, index: int) -> list[Json]:
        """Returns the next few of the chunks that must precede a choice's steps, or none once all have been sent."""
        return []

    def _take(self, index: int, delta: Delta) -> None:
        self._backlog.take(delta)
        if delta.logprobs and self._keeps_logprobs:
            self._keep_logprobs(len(delta.logprobs), len(delta.logprobs[0].top))
        answer = self._answers[index]
        answer.add(delta)
        if delta.finish_reason:
            self.outputs[index] = answer.output()

    def _keep_logprobs(self, tokens: int, alternatives: int) -> None:
        self._kept_logprobs += tokens * (1 + alternatives)
        if self._kept_logprobs > self.max_logprobs:
            raise InvalidField(
                "logprobs",
                f"the response would hold over {self.max_logprobs:,} log-probabilities; "
                "ask for fewer alternatives, tokens or choices",
            )

    def _new_sink(self) -> Sink:
        """Adds a choice, and returns the sink for its job."""
        index = len(self._answers)
        self._answers.append(Answer(self._keeps_logprobs))

        def sink(event: Delta | Exception) -> None:
            self._events.append((index, event))
            if isinstance(event, Exception) or self._backlog.add(event) or event.finish_reason:
                self._wake()
            elif (now := time.perf_counter()) >= self._due:
                self._due = now + self._interval if event.text else now  # the first text must not wait
                self._wake()

        return sink

    def _choice_options(self, number: int) -> dict[str, Any]:
        """Returns the options of the choice with this number among a prompt's `n`. Each has a seed of its own."""
        seed = self._options.get("seed")
        return self._options if seed is None else self._options | {"seed": seed + number}


def refuse_if_hopeless(engine: EngineInterface, prompt: str | list[int]) -> None:
    """Refuses a prompt that is far longer than the context.

    Tokenising megabytes takes seconds and a gigabyte, so a huge prompt is counted in slices.
    """
    if len(prompt) <= _HUGE_PROMPT:
        return
    tokenizer = engine.tokenizer
    context = engine.context_window_size
    count = 0
    for start in range(0, len(prompt), _HUGE_PROMPT):
        piece = prompt[start : start + _HUGE_PROMPT]
        # A mask has many more tokens than the text that it hides.
        count += len(tokenizer.encode(tokenizer.unmasked(piece)) if isinstance(piece, str) else piece)
        if count > 2 * context:  # the margin covers what slicing adds
            estimate = count * len(prompt) // (start + len(piece))
            raise PromptTooLong(
                f"the prompt has about {estimate} tokens and the context holds {context}; shorten the prompt"
            )
