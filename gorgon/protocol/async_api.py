"""The OpenAI-shaped calls for asyncio, and the bridge from the loop's thread that they stand on."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic, Literal, Self, TypeVar, overload

from gorgon.protocol.api import request_fields
from gorgon.protocol.exchange import EngineInterface, Exchange
from gorgon.protocol.openai.chat import ChatCompletionExchange
from gorgon.protocol.openai.completion import CompletionExchange
from gorgon.protocol.openai.objects import ChatCompletion, ChatCompletionChunk, Completion, Response
from gorgon.support.fork import Owner

_Whole = TypeVar("_Whole")
_Chunk = TypeVar("_Chunk")


class Doorbell:
    """Wakes a coroutine from another thread. Rings that come before it has woken cost nothing."""

    def __init__(self, when_abandoned: Callable[[], None]) -> None:
        """`when_abandoned` is called if the event loop has closed."""
        self._loop = asyncio.get_running_loop()
        self._event = asyncio.Event()
        self._when_abandoned = when_abandoned
        self._rung = False

    def ring(self) -> None:
        if self._loop.is_closed():
            self._when_abandoned()
        elif not self._rung:
            self._rung = True
            try:
                self._loop.call_soon_threadsafe(self._event.set)
            except RuntimeError:
                self._when_abandoned()

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()
        self._rung = False


class AsyncStream(Generic[_Chunk]):
    """The pieces of an answer. Closing or dropping it cancels the request at once, with no turn of the event loop."""

    def __init__(self, pieces: AsyncGenerator[_Chunk, None], cancel: Callable[[], None]) -> None:
        self._pieces = pieces
        self._owner = Owner()
        self._cancel = weakref.finalize(self, cancel)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _Chunk:
        if not self._cancel.alive:
            raise StopAsyncIteration
        self._owner.check()
        return await anext(self._pieces)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Cancels the request. Any task may call this; one that is reading sees the stream end."""
        self._cancel()

    close = aclose  # OpenAI's name


class _Endpoint(Generic[_Whole, _Chunk]):
    _exchange: type[ChatCompletionExchange] | type[CompletionExchange]
    _whole: type[Response]
    _chunk: type[Response]

    def __init__(self, engine: EngineInterface) -> None:
        self._engine = engine

    @overload
    async def create(self, *, stream: Literal[True], **fields: Any) -> AsyncStream[_Chunk]: ...

    @overload
    async def create(self, *, stream: Literal[False] | None = None, **fields: Any) -> _Whole: ...

    async def create(self, **fields: Any) -> Any:
        """Takes the fields of the HTTP request as keywords."""
        exchange: Exchange = await asyncio.to_thread(self._exchange, self._engine, request_fields(fields), {})
        doorbell = Doorbell(exchange.cancel)

        def cancel() -> None:
            exchange.cancel()
            doorbell.ring()

        stream = AsyncStream(_chunks(exchange, self._chunk, doorbell), cancel)
        exchange.start(doorbell.ring)
        if exchange.streams:
            return stream
        async with stream:
            await anext(stream, None)  # has no chunks, and ends with the answer
        return await asyncio.to_thread(lambda: self._whole.model_validate(exchange.response()))


class AsyncChatCompletions(_Endpoint[ChatCompletion, ChatCompletionChunk]):
    _exchange = ChatCompletionExchange
    _whole = ChatCompletion
    _chunk = ChatCompletionChunk


class AsyncCompletions(_Endpoint[Completion, Completion]):
    _exchange = CompletionExchange
    _whole = Completion
    _chunk = Completion


class AsyncChat:
    def __init__(self, engine: EngineInterface) -> None:
        self.completions = AsyncChatCompletions(engine)


async def _chunks(exchange: Exchange, chunk_type: type[Response], doorbell: Doorbell) -> AsyncGenerator[Any, None]:
    try:
        while not (exchange.finished or exchange.cancelled):
            await doorbell.wait()
            for chunk in exchange.advance():
                yield chunk_type.model_validate(chunk)
    finally:
        exchange.cancel()
