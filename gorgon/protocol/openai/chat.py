"""The exchange behind /v1/chat/completions."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gorgon.protocol.chat import ChatExchange
from gorgon.protocol.exchange import EngineInterface, Json
from gorgon.protocol.openai.chat_request import ChatCompletionRequest
from gorgon.protocol.openai.envelope import Envelope
from gorgon.protocol.reading import CallPiece, Reading
from gorgon.protocol.tokens import TokenLog, chat_logprobs, token_sources
from gorgon.runtime.results import Delta, Output


class ChatCompletionExchange(ChatExchange):
    def __init__(self, engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> None:
        request = ChatCompletionRequest.parse(fields)
        super().__init__(engine, request.inner(), defaults)
        self.request = request
        self._envelope = Envelope(request, "chatcmpl-", "chat.completion", "chat.completion.chunk")
        self._logs = [TokenLog(engine.tokenizer, self._prefill) for _ in range(request.n)]
        self._opened: set[int] = set()  # the choices whose first chunk, with the role, has been sent

    def response(self) -> Json:
        return self._envelope.response(self, self._choice)

    def _read(self, index: int, delta: Delta) -> Reading:
        reading = super()._read(index, delta)
        if self.request.reasoning.exclude:
            reading = replace(reading, reasoning="")
        if self.request.functions and reading.finish_reason == "tool_calls":
            reading = replace(reading, finish_reason="function_call")
        return reading

    def _chunks(self, index: int, delta: Delta) -> list[Json]:
        parts = []
        if index not in self._opened:
            self._opened.add(index)
            parts.append(_part(index, {"role": "assistant", "content": ""}))
        reading = self._read(index, delta)
        news = {"reasoning_content": reading.reasoning, "content": reading.content} | self._calls(reading.calls)
        change = {name: new for name, new in news.items() if new}
        details = self._token_details(index, delta)
        if change or details:
            parts.append(_part(index, change or {"content": ""}) | details)
        if reading.finish_reason:
            parts.append(_part(index, {}) | {"finish_reason": reading.finish_reason})
        return self._envelope.chunks(self, parts)

    def _choice(self, index: int, output: Output) -> Json:
        reading = self._read(index, output)
        message: Json = {"role": "assistant", "content": reading.content}
        if reading.reasoning:
            message["reasoning_content"] = reading.reasoning
        if reading.calls:
            message |= {"content": reading.content or None, **self._calls(reading.calls)}
        choice = {"index": index, "message": message, "logprobs": None, "finish_reason": reading.finish_reason}
        return choice | self._token_details(index, output)

    def _calls(self, pieces: list[CallPiece]) -> Json:
        """Returns the field that carries calls. A request with `functions` gets one call, in the older shape."""
        if self.request.functions:
            return {"function_call": _call(pieces[0])["function"] if pieces else None}
        return {"tool_calls": [({"index": piece.index} if self.streams else {}) | _call(piece) for piece in pieces]}

    def _token_details(self, index: int, delta: Delta) -> Json:
        """Returns the fields `logprobs` and `token_sources`, as far as the request asks for them."""
        request = self.request
        details: Json = {}
        wants_logprobs = request.top_count is not None
        if wants_logprobs or request.token_sources:
            tokens = self._logs[index].take(delta)
            if wants_logprobs and (tokens or not request.stream):
                details["logprobs"] = chat_logprobs(self.engine.tokenizer, tokens)
            if request.token_sources and (tokens or not request.stream):
                details["token_sources"] = token_sources(tokens)
        return details


def _part(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
