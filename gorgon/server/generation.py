"""The routes that generate."""

import asyncio
from collections.abc import Mapping
from typing import Any

import pydantic_core
from fastapi import Response
from starlette.types import Send

from gorgon.protocol.async_api import Doorbell
from gorgon.protocol.exchange import Exchange
from gorgon.server.dialects import Dialect
from gorgon.server.errors import HttpError
from gorgon.server.model_route import HUNG_UP, Call, Handler, ModelRoute, Services
from gorgon.server.models import LoadedModel

_WRITE_INTERVAL = 0.02  # seconds; each write takes a core from the model, so quicker steps share one
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class GenerationRoute(ModelRoute):
    def __init__(self, services: Services, dialect: Dialect, open_exchange: Handler[Exchange]) -> None:
        super().__init__(services, dialect)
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
        finally:
            hang_up.cancel()
            exchange.cancel()
        body = await asyncio.to_thread(lambda: pydantic_core.to_json(exchange.response()))
        await Response(body, media_type="application/json")(call.scope, call.receive, call.send)
        return 200

    async def _stream(
        self, model: LoadedModel, exchange: Exchange, doorbell: Doorbell, hang_up: asyncio.Future[Any], send: Send
    ) -> int:
        dialect = self._dialect
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while True:
                await doorbell.wait()
                if hang_up.done():
                    return HUNG_UP
                events = dialect.events(exchange.advance())
                if exchange.finished:
                    await send({"type": "http.response.body", "body": events + dialect.end_of_stream})
                    return 200
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
        except Exception as error:
            failure = HttpError.of(error, model.engine.closed)
            await send({"type": "http.response.body", "body": dialect.events(dialect.error_chunks(failure, exchange))})
            return failure.status
