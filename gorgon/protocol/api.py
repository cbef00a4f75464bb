"""`engine.chat.completions.create` and `engine.completions.create`."""

import threading
import weakref
from collections.abc import Generator
from typing import Any, Generic, Literal, Self, TypeVar, overload

from gorgon.protocol.exchange import EngineInterface, Exchange, Json
from gorgon.protocol.openai.chat import ChatCompletionExchange
from gorgon.protocol.openai.completion import CompletionExchange
from gorgon.protocol.openai.objects import ChatCompletion, ChatCompletionChunk, Completion, Response
from gorgon.support.fork import Owner

_Whole = TypeVar("_Whole")
_Chunk = TypeVar("_Chunk")


def request_fields(arguments: dict[str, Any]) -> Json:
    """Merges `extra_body` into the other fields.

    That is how OpenAI's client passes other servers' fields, so code written for it works here.
    """
    fields = dict(arguments)
    return {**(fields.pop("extra_body", None) or {}), **fields}


class Stream(Generic[_Chunk]):
    """The chunks of an answer. Closing or dropping it cancels the request."""

    def __init__(self, exchange: Exchange, chunk_type: type[Response]) -> None:
        self._cancel = weakref.finalize(self, exchange.cancel)
        self._owner = Owner()
        self._woken = threading.Event()
        self._chunks = _chunks(exchange, chunk_type, self._woken)
        exchange.start(self._woken.set)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Chunk:
        if not self._cancel.alive:
            raise StopIteration
        self._owner.check()
        return next(self._chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the request. Any thread may call this; one that is reading sees the stream end."""
        self._cancel()
        if self._owner.is_here:
            self._woken.set()


class _Endpoint(Generic[_Whole, _Chunk]):
    _exchange: type[ChatCompletionExchange] | type[CompletionExchange]
    _whole: type[Response]
    _chunk: type[Response]

    def __init__(self, engine: EngineInterface) -> None:
        self._engine = engine

    @overload
    def create(self, *, stream: Literal[True], **fields: Any) -> Stream[_Chunk]: ...

    @overload
    def create(self, *, stream: Literal[False] | None = None, **fields: Any) -> _Whole: ...

    def create(self, **fields: Any) -> Any:
        """Takes the fields of the HTTP request as keywords."""
        exchange = self._exchange(self._engine, request_fields(fields), {})
        stream = Stream[_Chunk](exchange, self._chunk)
        if exchange.streams:
            return stream
        with stream:
            next(stream, None)  # has no chunks, and ends with the answer
        return self._whole.model_validate(exchange.response())


class ChatCompletions(_Endpoint[ChatCompletion, ChatCompletionChunk]):
    _exchange = ChatCompletionExchange
    _whole = ChatCompletion
    _chunk = ChatCompletionChunk


class Completions(_Endpoint[Completion, Completion]):
    _exchange = CompletionExchange
    _whole = Completion
    _chunk = Completion


class Chat:
    def __init__(self, engine: EngineInterface) -> None:
        self.completions = ChatCompletions(engine)


def _chunks(exchange: Exchange, chunk_type: type[Response], woken: threading.Event) -> Generator[Any, None, None]:
    try:
        while not (exchange.finished or exchange.cancelled):
            woken.wait()
            woken.clear()
            yield from map(chunk_type.model_validate, exchange.advance())
    finally:
        exchange.cancel()
