"""`engine.chat.completions.create` and `engine.completions.create`."""

import threading
import weakref
from collections.abc import Generator
from typing import Any, Generic, Literal, Self, TypeVar, overload

from gorgon.protocol.chat import ChatExchange
from gorgon.protocol.completion import CompletionExchange
from gorgon.protocol.exchange import Backend, Exchange, Json
from gorgon.protocol.responses import ChatCompletion, ChatCompletionChunk, Completion

Whole = TypeVar("Whole")
Chunk = TypeVar("Chunk")


def request_fields(arguments: dict[str, Any]) -> Json:
    """`extra_body` is how OpenAI's client passes other servers' fields, so code written for it works here."""
    fields = dict(arguments)
    return {**(fields.pop("extra_body", None) or {}), **fields}


class Stream(Generic[Chunk]):
    """The chunks of an answer. Closing or dropping it cancels the request."""

    def __init__(self, exchange: Exchange) -> None:
        self._cancel, self._woken = weakref.finalize(self, exchange.cancel), threading.Event()
        self._chunks = _chunks(exchange, self._woken)
        exchange.start(self._woken.set)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        if not self._cancel.alive:
            raise StopIteration
        return next(self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Any thread may call this; one that is reading sees the stream end."""
        self._cancel()
        self._woken.set()


class _Endpoint(Generic[Whole, Chunk]):
    _exchange: type[ChatExchange] | type[CompletionExchange]

    def __init__(self, engine: Backend) -> None:
        self._engine = engine

    @overload
    def create(self, *, stream: Literal[True], **fields: Any) -> Stream[Chunk]: ...

    @overload
    def create(self, *, stream: Literal[False] | None = None, **fields: Any) -> Whole: ...

    def create(self, **fields: Any) -> Any:
        """Takes the fields of the HTTP request as keywords."""
        exchange = self._exchange(self._engine, request_fields(fields), {})
        stream = Stream[Chunk](exchange)
        if exchange.request.stream:
            return stream
        with stream:
            next(stream, None)  # has no chunks, and ends with the answer
        return exchange.response_type.model_validate(exchange.response())


class ChatCompletions(_Endpoint[ChatCompletion, ChatCompletionChunk]):
    _exchange = ChatExchange


class Completions(_Endpoint[Completion, Completion]):
    _exchange = CompletionExchange


class Chat:
    def __init__(self, engine: Backend) -> None:
        self.completions = ChatCompletions(engine)


def _chunks(exchange: Exchange, woken: threading.Event) -> Generator[Any, None, None]:
    try:
        while not (exchange.finished or exchange.cancelled):
            woken.wait()
            woken.clear()
            yield from map(exchange.chunk_type.model_validate, exchange.advance())
    finally:
        exchange.cancel()
