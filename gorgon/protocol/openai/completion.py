"""The exchange behind /v1/completions."""

from array import array
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, islice, zip_longest
from typing import Any

from gorgon.protocol.answer import LogprobTable
from gorgon.protocol.exchange import EngineInterface, Exchange, Json, refuse_if_hopeless
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.fill_in import FillIn
from gorgon.protocol.openai.envelope import Envelope
from gorgon.protocol.openai.requests import CompletionRequest
from gorgon.protocol.tokens import Token, TokenLog, completion_logprobs, token_sources
from gorgon.runtime.jobs import PromptScoring, Sink
from gorgon.runtime.results import Delta, TokenLogprobs
from gorgon.runtime.text.text_stream import TextStream
from gorgon.runtime.text.tokenizer import Tokenizer

_ECHO_CHUNK = 2048  # tokens of a prompt in one chunk of a stream; each alternative counts as one


class CompletionExchange(Exchange):
    def __init__(self, engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> None:
        request = CompletionRequest.parse(fields)
        super().__init__(engine, {**defaults, **request.options()}, request.n, request.stream)
        self.request = request
        self._envelope = Envelope(request, "cmpl-", "text_completion", "text_completion")
        self._echoes: dict[int, Iterator[Token]] = {}  # by choice, what has yet to be sent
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
            prompt = job.tokens
            if echo:
                if number == 0:
                    self._jobs += echo.read(prompt)
                    if request.logprobs is not None:
                        self._keep_logprobs(len(prompt), request.logprobs)
                self._echoes[index] = echo.tokens()
            if self._only_echoes:
                sink(Delta("", [], "length", prompt_tokens=len(prompt)))
            else:
                self._jobs.append(job)
            self._logs.append(TokenLog(tokenizer, prompt, echo.length if echo else 0))

    def _preface(self, index: int) -> list[Json]:
        if index not in self._echoes:
            return []
        tokens = list(islice(self._echoes[index], _ECHO_CHUNK // (1 + (self.request.logprobs or 0))))
        if not tokens:
            del self._echoes[index]
            return []
        return self._envelope.chunks(self, [self._part(index, _text(tokens), tokens, None)])

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
        part = self._choice(index, delta)
        has_tokens = part.get("token_sources") or (part["logprobs"] and part["logprobs"]["tokens"])
        return self._envelope.chunks(self, [part] if part["text"] or delta.finish_reason or has_tokens else [])

    def _choice(self, index: int, delta: Delta) -> Json:
        tokens = list(self._echoes.pop(index, ()))
        text = _text(tokens) + delta.text if tokens else delta.text
        if self.request.logprobs is not None or self.request.token_sources:
            tokens += self._logs[index].take(delta)
        return self._part(index, text, tokens, delta.finish_reason)

    def _part(self, index: int, text: str, tokens: list[Token], finish_reason: str | None) -> Json:
        part: Json = {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}
        if self.request.logprobs is not None:
            part["logprobs"] = completion_logprobs(self.engine.tokenizer, tokens)
        if self.request.token_sources:
            part["token_sources"] = token_sources(tokens)
        return part


class _Echo:
    """A prompt that precedes its answers. If it is to be scored, their deltas wait until it is."""

    def __init__(self, tokenizer: Tokenizer, top: int | None) -> None:
        self.length = 0  # of its text
        self._tokenizer = tokenizer
        self._top = top
        self._ids = array("i")
        self._scores = LogprobTable()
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
        self._ids.extend(prompt)
        self.length = sum(map(len, map(TextStream(self._tokenizer, ()).push, prompt)))
        return [] if self._top is None else [PromptScoring(list(prompt), self._take, self._top)]

    def tokens(self) -> Iterator[Token]:
        """Yields the prompt's tokens, with the scores that have come by the time of the first."""
        log = TokenLog(self._tokenizer)
        for token, logprobs in zip_longest(self._ids, chain([None], self._scores.rows())):
            yield log.add(token, "prompt", logprobs)

    def _take(self, event: list[TokenLogprobs] | Exception | None) -> None:
        if isinstance(event, list):
            self._scores.extend(event)
            return
        waiting = self._waiting
        self._waiting = {}
        for sink, held in waiting.items():
            for delta in held if event is None else [event]:
                sink(delta)
            held.clear()


def _text(tokens: list[Token]) -> str:
    return "".join(token.text for token in tokens)
