"""One request on its way through the engine. It never waits, so threads, coroutines and HTTP all drive the same one."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from gorgon.errors import PromptTooLong
from gorgon.runtime.jobs import Job, Sink
from gorgon.runtime.results import Delta, Output
from gorgon.runtime.text.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]

_HUGE_PROMPT = 1 << 16  # characters or token ids


class EngineInterface(Protocol):
    """What the protocol needs of an `Engine`."""

    name: str
    tokenizer: Tokenizer
    context_window_size: int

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
    """

    def __init__(self, engine: EngineInterface, options: Mapping[str, Any], choices: int, stream: bool) -> None:
        """`options` are the engine's request options. Each prompt gets that many `choices`."""
        self.engine = engine
        self.streams = stream
        self.model = engine.name
        self.created = int(time.time())
        self.outputs: dict[int, Output] = {}  # of the choices that have ended
        self.cancelled = False
        self._options = dict(options)
        if self._options.get("response_format", {}).get("type") == "text":  # has overridden any default
            del self._options["response_format"]
        if "temperature" not in engine.tokenizer.generation_defaults:
            self._options.setdefault("temperature", 1.0)
        self._choices = choices
        self._jobs: list[Job] = []
        self._deltas: list[list[Delta]] = []
        self._events: deque[tuple[int, Delta | Exception]] = deque()
        self._wake: Callable[[], None] = lambda: None
        self._interval = 0.0
        self._due = math.inf

    @property
    def finished(self) -> bool:
        return len(self.outputs) == len(self._deltas)

    def start(self, wake: Callable[[], None], interval: float = 0.0) -> None:
        """Submits the jobs.

        `wake` is called, on any thread, as each choice ends. For a stream it is also called after steps, at least
        `interval` seconds apart.
        """
        self._wake = wake
        self._interval = interval
        self._due = 0.0 if self.streams else math.inf
        self.engine.submit(*self._jobs)

    def cancel(self) -> None:
        self.cancelled = True
        jobs = self._jobs
        self._jobs = []  # their sinks refer to this object, so keeping them would make a cycle
        for job in jobs:
            job.cancelled = True

    def advance(self) -> list[Json]:
        """Takes in what has arrived, and returns the chunks that a stream owes for it. Raises what a job raised."""
        chunks = []
        while self._events:
            index, delta = self._events.popleft()
            if isinstance(delta, Exception):
                raise delta
            self._deltas[index].append(delta)
            if delta.finish_reason:
                self.outputs[index] = Output.join(self._deltas[index])
            if self.streams:
                chunks += self._chunks(index, delta)
        return chunks

    def response(self) -> Json:
        """Returns the whole answer, once it is `finished`."""
        raise NotImplementedError

    def usage(self) -> Usage:
        """Returns the counts of tokens so far. The `n` choices of a prompt count it once."""
        prompts = [deltas[-1] for deltas in self._deltas[:: self._choices] if deltas]
        return Usage(
            prompt_tokens=sum(delta.prompt_tokens for delta in prompts),
            cached_tokens=sum(delta.cached_tokens for delta in prompts),
            answer_tokens=sum(len(delta.token_ids) for deltas in self._deltas for delta in deltas),
        )

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
        """Returns the chunks that stream a step of a choice. For the last step of all, `finished` is already true."""
        raise NotImplementedError

    def _new_sink(self) -> Sink:
        """Adds a choice, and returns the sink for its job."""
        index = len(self._deltas)
        self._deltas.append([])

        def sink(event: Delta | Exception) -> None:
            self._events.append((index, event))
            if isinstance(event, Exception) or event.finish_reason:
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
    context = engine.context_window_size
    count = 0
    for start in range(0, len(prompt), _HUGE_PROMPT):
        piece = prompt[start : start + _HUGE_PROMPT]
        count += len(engine.tokenizer.encode(piece) if isinstance(piece, str) else piece)
        if count > 2 * context:  # the margin covers what slicing adds
            estimate = count * len(prompt) // (start + len(piece))
            raise PromptTooLong(
                f"the prompt has about {estimate} tokens and the context holds {context}; shorten the prompt"
            )
