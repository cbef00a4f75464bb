"""The two routes that generate. They are plain ASGI, which costs least per token and sees a client hang up."""

import asyncio
import time
from collections.abc import Iterable
from typing import Any

import pydantic_core
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from gorgon.engine import Engine
from gorgon.protocol.async_api import Doorbell
from gorgon.protocol.chat import ChatExchange
from gorgon.protocol.completion import CompletionExchange
from gorgon.protocol.exchange import Exchange
from gorgon.server.errors import HttpError
from gorgon.server.guards import check_caller, parse_body, read_body
from gorgon.server.metrics import Metrics
from gorgon.server.settings import Settings

_HUNG_UP = 499  # nginx's status for a client that closed the connection
_WRITE_INTERVAL = 0.02  # seconds; each write takes a core from the model, so quicker steps share one
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class GenerationRoute:
    def __init__(
        self, kind: type[ChatExchange] | type[CompletionExchange], engine: Engine, settings: Settings, metrics: Metrics
    ) -> None:
        self._kind = kind
        self._engine = engine
        self._settings = settings
        self._metrics = metrics
        self._preparing = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        exchange = None
        status = _HUNG_UP
        try:
            exchange = await self._prepare(Request(scope, receive))
            status = await self._answer(exchange, scope, receive, send)
        except Exception as error:
            failure = HttpError.of(error, self._engine.closed)
            status = failure.status
            await failure.response()(scope, receive, send)
        finally:
            if exchange:
                exchange.cancel()
            self._metrics.record(scope["path"], status, time.perf_counter() - started, exchange)

    async def _prepare(self, request: Request) -> Exchange:
        settings = self._settings
        check_caller(request, settings)
        body = await read_body(request, settings.max_body)
        # Requests that wait for a thread are a queue too. Twice the limit lets a burst fill the batch as well.
        if self._preparing >= 2 * max(settings.max_queue, self._engine.manifest.limits.sequences):
            raise HttpError(429, f"{self._preparing} requests are being read; try again later", "queue_full")
        self._preparing += 1
        try:  # on a thread, so that a long prompt or a large grammar does not hold up other streams
            exchange = await asyncio.to_thread(
                lambda: self._kind(self._engine, parse_body(body), settings.request_defaults)
            )
        finally:
            self._preparing -= 1
        exchange.model = settings.model_name or exchange.model
        return exchange

    async def _answer(self, exchange: Exchange, scope: Scope, receive: Receive, send: Send) -> int:
        """Sends the answer, whole or streamed, and returns the status for the metrics."""
        doorbell = Doorbell(exchange.cancel)
        exchange.start(doorbell.ring, _WRITE_INTERVAL)
        hang_up = asyncio.ensure_future(receive())  # after the body, a disconnection is all that can come
        hang_up.add_done_callback(lambda _: doorbell.ring())
        try:
            if exchange.request.stream:
                return await self._stream(exchange, doorbell, hang_up, send)
            while not exchange.finished:
                await doorbell.wait()
                exchange.advance()  # first, so that the metrics count the tokens of an abandoned answer
                if hang_up.done():
                    return _HUNG_UP
        finally:
            hang_up.cancel()
        body = await asyncio.to_thread(lambda: pydantic_core.to_json(exchange.response()))
        await Response(body, media_type="application/json")(scope, receive, send)
        return 200

    async def _stream(self, exchange: Exchange, doorbell: Doorbell, hang_up: asyncio.Future[Any], send: Send) -> int:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                await doorbell.wait()
                if hang_up.done():
                    return _HUNG_UP
                events = _events(exchange.advance())
                if exchange.finished:
                    await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})
                    return 200
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except Exception as error:
            failure = HttpError.of(error, self._engine.closed)
            await send({"type": "http.response.body", "body": _events([failure.body()])})
            return failure.status


def _events(chunks: Iterable[Any]) -> bytes:
    """Encodes chunks as server-sent events."""
    events = b"".join([b"data: %b\n\n" % pydantic_core.to_json(chunk) for chunk in chunks])
    if not events.isascii():  # some clients split lines as Python's `splitlines` does
        for character in "\x85\u2028\u2029":
            events = events.replace(character.encode(), b"\\u%04x" % ord(character))
    return events
