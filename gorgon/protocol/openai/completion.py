"""The exchange behind /v1/completions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gorgon.protocol.exchange import EngineInterface, Exchange, Json, refuse_if_hopeless
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.fill_in import FillIn
from gorgon.protocol.openai.envelope import Envelope
from gorgon.protocol.openai.requests import CompletionRequest
from gorgon.protocol.tokens import Token, TokenLog, completion_logprobs, token_sources
from gorgon.runtime.jobs import PromptScoring, Sink
from gorgon.runtime.results import Delta, TokenLogprobs
from gorgon.runtime.text.tokenizer import Tokenizer


class CompletionExchange(Exchange):
    def __init__(self, engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> None:
        request = CompletionRequest.parse(fields)
        super().__init__(engine, {**defaults, **request.options()}, request.n, request.stream)
        self.request = request
        self._envelope = Envelope(request, "cmpl-", "text_completion", "text_completion")
        self._echoes: dict[int, _Echo] = {}  # by choice, until they are sent
        self._logs: list[TokenLog] = []
        self._only_echoes = request.echo and self._options.get("max_tokens") == 0
        if self._only_echoes:
            self._options["max_tokens"] = 1  # an answer is prepared all the same, which checks the request
        for prompt in self._fill_in_prompts() if request.suffix else request.prompts():
            self._add_prompt(prompt)

    def start(self, wake: Callable[[], None], interval: float = 0.0) -> None:
        super().start(wake, interval)
        if self._events:  # an echo needs no job
            wake()

    def response(self) -> Json:
        return self._envelope.response(self, self._choice)

    def _fill_in_prompts(self) -> Iterator[list[int]]:
        """Yields each prompt around the request's suffix, and lets the end of the middle stop the answers."""
        request = self.request
        fill_in = FillIn(self.engine, "suffix")
        self._options = fill_in.with_stops(self._options)
        for prefix in request.prompts():
            if request.echo or not isinstance(prefix, str):
                raise InvalidField("suffix", "suffix needs a prompt that is text, and no echo; change the request")
            yield fill_in.prompt(prefix, request.suffix)

    def _add_prompt(self, prompt: str | list[int]) -> None:
        request = self.request
        tokenizer = self.engine.tokenizer
        refuse_if_hopeless(self.engine, prompt)
        echo = _Echo(tokenizer, request.logprobs) if request.echo else None
        for number in range(request.n):
            index = len(self._logs)
            sink = self._new_sink()
            sink = echo.hold(sink) if echo else sink
            job = self.engine.prepare(prompt, sink, self._choice_options(number))
            prompt = list(job.tokens)
            if echo:
                if number == 0:
                    self._jobs += echo.read(prompt)
                self._echoes[index] = echo
            if self._only_echoes:
                sink(Delta("", [], "length", prompt_tokens=len(prompt)))
            else:
                self._jobs.append(job)
            self._logs.append(TokenLog(tokenizer, prompt, len(echo.text) if echo else 0))

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
        part = self._choice(index, delta)
        has_tokens = part.get("token_sources") or (part["logprobs"] and part["logprobs"]["tokens"])
        return self._envelope.chunks(self, [part] if part["text"] or delta.finish_reason or has_tokens else [])

    def _choice(self, index: int, delta: Delta) -> Json:
        request = self.request
        echo = self._echoes.pop(index, None)
        text = echo.text + delta.text if echo else delta.text
        choice: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": delta.finish_reason}
        if request.logprobs is not None or request.token_sources:
            tokens = (echo.tokens if echo else []) + self._logs[index].take(delta)
            if request.logprobs is not None:
                choice["logprobs"] = completion_logprobs(self.engine.tokenizer, tokens)
            if request.token_sources:
                choice["token_sources"] = token_sources(tokens)
        return choice


class _Echo:
    """A prompt that precedes its answers. If it is to be scored, their deltas wait until it is."""

    def __init__(self, tokenizer: Tokenizer, top: int | None) -> None:
        self.text = ""
        self.tokens: list[Token] = []
        self._tokenizer = tokenizer
        self._top = top
        self._scored = 0
        self._waiting: dict[Sink, list[Delta | Exception]] = {}

    def hold(self, sink: Sink) -> Sink:
        """Returns a sink that holds an answer's events back until the prompt has been scored."""
        if self._top is None:
            return sink
        held: list[Delta | Exception] = []
        self._waiting[sink] = held
        return lambda event: held.append(event) if self._waiting else sink(event)

    def read(self, prompt: list[int]) -> list[PromptScoring]:
        """Returns the job that scores the prompt, if one is needed."""
        log = TokenLog(self._tokenizer)
        self.tokens = [log.add(token, "prompt", None) for token in prompt]
        self.text = "".join(token.text for token in self.tokens)
        return [] if self._top is None else [PromptScoring(list(prompt), self._take, self._top)]

    def _take(self, event: list[TokenLogprobs] | Exception | None) -> None:
        if isinstance(event, list):
            for logprobs in event:
                self._scored += 1
                self.tokens[self._scored] = replace(self.tokens[self._scored], logprobs=logprobs)
            return
        waiting = self._waiting
        self._waiting = {}
        for sink, held in waiting.items():
            for delta in held if event is None else [event]:
                sink(delta)
