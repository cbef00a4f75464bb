"""The exchange behind /v1/messages, and the count behind /v1/messages/count_tokens."""

import secrets
from collections.abc import Mapping
from typing import Any

import pydantic_core

from gorgon.errors import GorgonError
from gorgon.protocol.anthropic.requests import MessagesRequest
from gorgon.protocol.chat import ChatExchange, prompt_length
from gorgon.protocol.exchange import EngineInterface, Json
from gorgon.protocol.reading import Reading
from gorgon.runtime.results import Delta

_SIGNATURE = "unsigned"  # nothing checks it, but some clients drop a thought that has none


class MessagesExchange(ChatExchange):
    def __init__(self, engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> None:
        super().__init__(engine, MessagesRequest.parse(fields).inner(), defaults)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._blocks: _BlockEvents | None = None  # once the stream has begun

    def response(self) -> Json:
        output = self.outputs[0]
        reading = self._read(0, output)
        content = []
        if reading.reasoning:
            content.append({"type": "thinking", "thinking": reading.reasoning, "signature": _SIGNATURE})
        if reading.content:
            content.append({"type": "text", "text": reading.content})
        content += (_tool_use(call.name, _input(call.arguments)) for call in reading.calls)
        return self._message(content) | self._ending(reading, output)

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
        events = []
        if self._blocks is None:
            self._blocks = _BlockEvents()
            events.append({"type": "message_start", "message": self._message([])})
        reading = self._read(index, delta)
        events += self._blocks.take(reading)
        if reading.finish_reason:
            events.append({"type": "message_delta", "delta": self._ending(reading, delta), "usage": self._usage()})
            events.append({"type": "message_stop"})
        return events

    def _message(self, content: list[Json]) -> Json:
        message = {"id": self._id, "type": "message", "role": "assistant", "model": self.model, "content": content}
        return message | {"stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _ending(self, reading: Reading, last: Delta) -> Json:
        if reading.finish_reason == "length":
            reached = self.usage().answer_tokens == self._options.get("max_tokens")
            return {"stop_reason": "max_tokens" if reached else "model_context_window_exceeded", "stop_sequence": None}
        if reading.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        return {"stop_reason": "stop_sequence" if last.stop_string else "end_turn", "stop_sequence": last.stop_string}

    def _usage(self) -> Json:
        """Unlike OpenAI's count of the prompt, `input_tokens` leaves out those from the cache."""
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.answer_tokens,
        }


class _BlockEvents:
    """Streams an answer as content blocks, of which one is open at a time."""

    def __init__(self) -> None:
        self._index = -1
        self._open: str | None = None  # the open block's type
        self._events: list[Json] = []

    def take(self, reading: Reading) -> list[Json]:
        self._events = []
        if reading.reasoning:
            if self._open != "thinking":
                self._start({"type": "thinking", "thinking": "", "signature": ""})
            self._add({"type": "thinking_delta", "thinking": reading.reasoning})
        if reading.content:
            if self._open != "text":
                self._start({"type": "text", "text": ""})
            self._add({"type": "text_delta", "text": reading.content})
        for piece in reading.calls:
            if piece.name is not None:
                self._start(_tool_use(piece.name, {}))
            if piece.arguments:
                self._add({"type": "input_json_delta", "partial_json": piece.arguments})
        if reading.finish_reason:
            self._stop()
        return self._events

    def _start(self, block: Json) -> None:
        self._stop()
        self._index += 1
        self._open = block["type"]
        self._events.append({"type": "content_block_start", "index": self._index, "content_block": block})

    def _add(self, delta: Json) -> None:
        self._events.append({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _stop(self) -> None:
        if self._open == "thinking":
            self._add({"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            self._events.append({"type": "content_block_stop", "index": self._index})


def _input(arguments: str) -> Any:
    """A call that was cut short keeps its finished arguments, as a client that joins a stream would have it."""
    try:
        return pydantic_core.from_json(arguments or "{}", allow_partial=True)
    except ValueError as error:  # such as a model that opens brackets until max_tokens
        raise GorgonError(f"the model wrote arguments that cannot be read ({error}); ask again") from error


def _tool_use(name: str | None, arguments: Any) -> Json:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": name, "input": arguments}


def count_tokens(engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> Json:
    return {"input_tokens": prompt_length(engine, MessagesRequest.parse(fields).inner(), defaults)}
