"""The routes whose work runs on a model's loop."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from typing import Any

from fastapi import Response
from starlette.types import Send

from gorgon.formats.embedder import Task
from gorgon.protocol.async_api import Doorbell
from gorgon.protocol.exchange import Exchange
from gorgon.protocol.pieces import json_pieces
from gorgon.server.dialects import Dialect
from gorgon.server.errors import HttpError
from gorgon.server.model_route import HUNG_UP, Call, Handler, ModelRoute, Services
from gorgon.server.models import LoadedModel

_WRITE_INTERVAL = 0.02  # seconds; each write takes a core from the model, so quicker steps share one
_WRITE_BYTES = 1 << 18  # of a whole response; one that is longer goes out in several writes, with no declared length
# Agents give up on a stream that a queue or a prefill keeps quiet. It is checked this often, and gets a sign of life
# if it has been quiet for half as long.
_KEEP_ALIVE_SECONDS = 15.0
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class GenerationRoute(ModelRoute):
    def __init__(
        self, services: Services, dialect: Dialect, open_exchange: Handler[Exchange], task: Task = "generate"
    ) -> None:
        super().__init__(services, dialect, task)
        self._open_exchange = open_exchange

    async def _answer(self, call: Call, model: LoadedModel, fields: Mapping[str, Any]) -> int:
        defaults = self._services.settings.request_defaults
        exchange = await self._services.prepare(lambda: self._open_exchange(model.engine, fields, defaults))
        exchange.model = model.name
        call.exchange = exchange
        doorbell = Doorbell(exchange.cancel)
        hang_up = asyncio.ensure_future(call.receive())  # after the body, a disconnection is all that can come
        hang_up.add_done_callback(lambda _: doorbell.ring())
        try:
            exchange.start(doorbell.ring, _WRITE_INTERVAL)
            if exchange.streams:
                return await self._stream(model, exchange, doorbell, hang_up, call.send)
            while not exchange.finished:
                await doorbell.wait()
                exchange.advance()  # first, so that the metrics count the tokens of an abandoned answer
                if hang_up.done():
                    return HUNG_UP
            return await _send_whole(call, exchange, hang_up)
        finally:
            hang_up.cancel()
            exchange.cancel()

    async def _stream(
        self, model: LoadedModel, exchange: Exchange, doorbell: Doorbell, hang_up: asyncio.Future[Any], send: Send
    ) -> int:
        """While the client does not read, `send` waits. Deltas then pile up, until the exchange pauses its jobs."""
        dialect = self._dialect

        def next_events() -> bytes:
            return dialect.events(exchange.advance())

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        last_write = time.monotonic()
        clock = asyncio.ensure_future(_ring_regularly(doorbell))
        try:
            while True:
                await doorbell.wait()
                if hang_up.done():
                    return HUNG_UP
                events = await asyncio.to_thread(next_events) if exchange.behind else next_events()
                if exchange.finished:
                    await send({"type": "http.response.body", "body": events + dialect.end_of_stream})
                    return 200
                if not events and time.monotonic() - last_write >= _KEEP_ALIVE_SECONDS / 2:
                    events = dialect.events(dialect.keep_alive_chunks(exchange))
                if events:
                    last_write = time.monotonic()
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except Exception as error:
            failure = HttpError.of(error, model.engine.closed)
            await send({"type": "http.response.body", "body": dialect.events(dialect.error_chunks(failure, exchange))})
            return failure.status
        finally:
            clock.cancel()


async def _ring_regularly(doorbell: Doorbell) -> None:
    while True:
        await asyncio.sleep(_KEEP_ALIVE_SECONDS)
        doorbell.ring()


async def _send_whole(call: Call, exchange: Exchange, hang_up: asyncio.Future[Any]) -> int:
    """Encodes the response on a thread, no faster than the client reads it."""
    writes = _writes(exchange)
    body, more = await asyncio.to_thread(next, writes)
    if not more:
        await Response(body, media_type="application/json")(call.scope, call.receive, call.send)
        return 200
    await call.send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
    while not hang_up.done():
        await call.send({"type": "http.response.body", "body": body, "more_body": more})
        if not more:
            return 200
        body, more = await asyncio.to_thread(next, writes)
    return HUNG_UP


def _writes(exchange: Exchange) -> Iterator[tuple[bytes, bool]]:
    """Yields the bytes of each write of a whole response, and whether another follows."""
    body = bytearray()
    for piece in json_pieces(exchange.response()):
        if len(body) >= _WRITE_BYTES:
            yield bytes(body), True
            body.clear()
        body += piece
    yield bytes(body), False
