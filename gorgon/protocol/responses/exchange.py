"""The exchange behind /v1/responses."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import pydantic_core

from gorgon.protocol.chat import ChatExchange
from gorgon.protocol.exchange import EngineInterface, Json
from gorgon.protocol.reading import Reading
from gorgon.protocol.responses.conversation import Conversation
from gorgon.protocol.responses.items import Status
from gorgon.protocol.responses.objects import new_id
from gorgon.protocol.responses.output import CALL_WRITERS, Events, ItemWriter, MessageWriter, ThoughtWriter
from gorgon.protocol.responses.requests import ResponseRequest
from gorgon.protocol.responses.store import ResponseStore, StoredResponse
from gorgon.protocol.tokens import Token, TokenLog, chat_logprobs
from gorgon.runtime.results import Delta
from gorgon.runtime.text.text_stream import TextStream

_Writer = TypeVar("_Writer", bound=ItemWriter)


class ResponseExchange(ChatExchange):
    """A response is written the same way whether or not it is streamed, so the two cannot differ."""

    max_logprobs = 40_000  # its last events repeat them all, and each is encoded at once

    def __init__(self, store: ResponseStore, engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> None:
        request = ResponseRequest.parse(fields)
        self._conversation = Conversation(request, store)
        super().__init__(engine, self._conversation.inner(engine, defaults), defaults)
        self._keeps_logprobs = True
        self._request = request
        self._store = store
        self._id = new_id("resp")
        self._echo = request.echo()
        self._stream = Events(request.stream)
        self._output: list[Json] = []  # the items that are done
        self._writer: ItemWriter | None = None
        self._token_texts = TextStream(engine.tokenizer, ())
        self._log = TokenLog(engine.tokenizer) if request.wants_logprobs else None
        self._unwritten: list[Token] = []  # logged, but their text has not reached an item
        self._tokens_read = 0
        self._reasoning_tokens = 0
        self._result: Json = {}

    def start(self, wake: Callable[[], None], interval: float = 0.0) -> None:
        super().start(wake, interval)
        if self.streams:  # the client hears of the response before the prefill, which may take minutes
            opening = self._snapshot("in_progress")
            self._stream.add("response.created", response=opening)
            self._stream.add("response.in_progress", response=opening)
            wake()

    def advance(self) -> list[Json]:
        super().advance()
        return self._stream.take()

    def response(self) -> Json:
        if not self._result:
            self._chunks(0, self.outputs[0])
        return self._result

    def keep_alive(self) -> list[Json]:
        """Repeats that the response is in progress, for as long as its output is empty."""
        if not (self._output or self._writer):
            self._stream.add("response.in_progress", response=self._snapshot("in_progress"))
        return self._stream.take()

    def fail(self, error: Json) -> list[Json]:
        """Returns the events that end a stream with an error, which has OpenAI's `message`, `code` and `param`."""
        self._close_item("incomplete")
        message = error["message"]
        self._stream.add("error", message=message, code=error["code"] or error["type"], param=error["param"])
        code = "server_error" if error["type"] == "server_error" else "invalid_prompt"
        self._end("failed", error={"code": code, "message": message})
        return self._stream.take()

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
        """Leaves the events for `advance` to take, so that an error in a later step loses none."""
        for piece in self._by_token(delta):
            self._tokens_read += len(piece.token_ids)
            if self._log:
                self._unwritten += self._log.take(piece)
            self._write(self._read(index, piece))
        return []

    def _by_token(self, delta: Delta) -> Iterator[Delta]:
        """Splits a step, as it may span a thought's end and the API counts and scores the two sides apart."""
        start = 0
        last = max(len(delta.token_ids) - 1, 0)
        for number in range(last + 1):
            one = slice(number, number + 1)
            end = start + sum(len(self._token_texts.push(token)) for token in delta.token_ids[one])
            yield replace(
                delta,
                text=delta.text[start : end if number < last else None],
                token_ids=delta.token_ids[one],
                logprobs=delta.logprobs[one],
                sources=delta.sources[one],
                finish_reason=None if number < last else delta.finish_reason,
            )
            start = end

    def _write(self, reading: Reading) -> None:
        if reading.reasoning:
            self._write_thought(reading.reasoning)
        if reading.content:
            self._write_text(reading.content)
        for piece in reading.calls:
            if piece.name is not None:
                callee = self._conversation.toolbox[piece.name]
                self._open_item(CALL_WRITERS[callee.type], callee)
            if piece.arguments and self._writer:
                self._writer.write(piece.arguments)
        if reading.finish_reason == "length":
            self._close_item("incomplete")
            self._end("incomplete", incomplete_details={"reason": "max_output_tokens"})
        elif reading.finish_reason:
            if self._writer is None or isinstance(self._writer, ThoughtWriter):
                self._open_item(MessageWriter)  # an agent asks again until it gets a message or a call
            is_whole = isinstance(self._writer, MessageWriter) or reading.finish_reason == "tool_calls"
            self._close_item("completed" if is_whole else "incomplete")
            self._end("completed", completed_at=int(time.time()))

    def _write_thought(self, text: str) -> None:
        request = self._request
        writer = self._writer
        if not isinstance(writer, ThoughtWriter):
            as_summary = bool(request.reasoning.summary or request.reasoning.generate_summary)
            writer = self._open_item(ThoughtWriter, as_summary, "reasoning.encrypted_content" in request.include)
        writer.write(text)
        self._reasoning_tokens = self._tokens_read

    def _write_text(self, text: str) -> None:
        writer = self._writer
        tokens = self._unwritten
        self._unwritten = []
        if not isinstance(writer, MessageWriter):
            if writer:
                tokens = _spelling(tokens, text)
            writer = self._open_item(MessageWriter)
        writer.write(text, chat_logprobs(self.engine.tokenizer, tokens)["content"])

    def _open_item(self, kind: Callable[..., _Writer], *arguments: Any) -> _Writer:
        self._close_item("completed")
        writer = kind(self._stream, len(self._output), *arguments)
        self._writer = writer
        return writer

    def _close_item(self, status: Status) -> None:
        if self._writer:
            self._output.append(self._writer.close(status))
            self._writer = None

    def _end(self, status: str, **details: Any) -> None:
        """Stores the response before its last event, on which a client may at once ask for the next."""
        response = self._snapshot(status) | {"output": self._output, "usage": self._usage()} | details
        if self._request.store:
            stored = StoredResponse(pydantic_core.to_json(response), self._conversation.turn(self._output))
            response["store"] = self._store.add(self._id, stored)
        self._result = response
        self._stream.add(f"response.{status}", response=response)

    def _snapshot(self, status: str) -> Json:
        sampling = {**self.engine.tokenizer.generation_defaults, **self._options}
        return self._echo | {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "completed_at": None,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "temperature": sampling.get("temperature"),
            "top_p": sampling.get("top_p", 1.0),
            "input_transformations": [
                {"type": "reasoning", "id": item_id, "action": "removed", "reason": "model_mismatch"}
                for item_id in self._conversation.unreadable_ids
            ],
        }

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.answer_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.answer_tokens,
        }


def _spelling(tokens: list[Token], text: str) -> list[Token]:
    """Returns the last tokens, which spell the start of a message, without those of the item before it."""
    start = len(tokens)
    missing = len(text)
    while start and (missing > 0 or not tokens[start - 1].text):  # one without text begins the next one's character
        start -= 1
        missing -= len(tokens[start].text)
    return tokens[start:]
