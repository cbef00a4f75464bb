"""What every route that needs a model does before and after its own work."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import pydantic_core
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from gorgon.engine import Engine
from gorgon.formats.embedder import Task, check_task
from gorgon.protocol.exchange import Exchange, Json
from gorgon.protocol.fields import request_object
from gorgon.server.dialects import Dialect
from gorgon.server.errors import HttpError, HungUp
from gorgon.server.guards import check_caller, parse_body, read_body
from gorgon.server.log import Outcome
from gorgon.server.metrics import Metrics
from gorgon.server.models import LoadedModel, Models
from gorgon.server.settings import Settings

HUNG_UP = 499  # nginx's status for a client that closed the connection
_BATCH_SEQUENCES = 64  # as many as a library runs at once

_Result = TypeVar("_Result")
# Takes the engine, the request's fields and the server's defaults for request options.
Handler: TypeAlias = Callable[[Engine, Any, Mapping[str, Any]], _Result]


@dataclass
class Services:
    """What the routes of one server share."""

    settings: Settings
    models: Models
    metrics: Metrics
    preparing: int = 0  # requests that are on a thread, or waiting for one

    async def prepare(self, work: Callable[[], _Result]) -> _Result:
        """Runs on a thread, so that a long prompt or a large grammar does not hold up other streams."""
        # Requests that wait for a thread are a queue too. Twice the limit lets a burst fill the batch as well.
        if self.preparing >= 2 * max(self.settings.max_queue, _BATCH_SEQUENCES):
            raise HttpError(429, f"{self.preparing} requests are being read; try again later", "queue_full")
        self.preparing += 1
        try:
            return await asyncio.to_thread(work)
        finally:
            self.preparing -= 1


@dataclass
class Call:
    """One HTTP request, and what is known of it so far."""

    scope: Scope
    receive: Receive
    send: Send
    model: LoadedModel | None = None
    exchange: Exchange | None = None


class ModelRoute:
    """Plain ASGI, which costs least per token and sees a client hang up."""

    def __init__(self, services: Services, dialect: Dialect, task: Task | None = None) -> None:
        """`task` is what the model must be able to do, if anything."""
        self._task = task
        self._services = services
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services = self._services
        started = time.perf_counter()
        call = Call(scope, receive, send)
        outcome = Outcome.of(scope)
        status = HUNG_UP
        try:
            request = Request(scope, receive)
            check_caller(request, services.settings)
            takes_images = any(model.sees_images is not False for model in services.models.all)
            body = await read_body(request, services.settings, takes_images)
            fields = await services.prepare(lambda: request_object(parse_body(body, services.settings.max_body)))
            chosen = services.models.choose(fields.get("model"), self._task or "generate")
            outcome.model = chosen.name
            if self._task:
                check_task(chosen.name, chosen.tasks, self._task)  # before a load evicts another for nothing
            asked = time.perf_counter()
            async with services.models.use(chosen, receive) as model:  # after the body, only a hang-up can come
                outcome.waited = time.perf_counter() - asked
                call.model = model
                status = await self._answer(call, model, fields)
        except HungUp:
            pass
        except Exception as error:
            failure = HttpError.of(error, engine_closed=call.model is not None and call.model.engine.closed)
            status = failure.status
            if outcome.status is None:  # or else the response has begun, and only a closed connection can tell
                await self._dialect.error_response(failure)(scope, receive, send)
        finally:
            outcome.status = status
            outcome.exchange = call.exchange
            services.metrics.record(scope["path"], status, time.perf_counter() - started, call.exchange)

    async def _answer(self, call: Call, model: LoadedModel, fields: Mapping[str, Any]) -> int:
        """Sends the answer, and returns its status."""
        raise NotImplementedError


class QueryRoute(ModelRoute):
    """A route that generates nothing, such as one that counts tokens."""

    def __init__(self, services: Services, dialect: Dialect, query: Handler[Json]) -> None:
        super().__init__(services, dialect)
        self._query = query

    async def _answer(self, call: Call, model: LoadedModel, fields: Mapping[str, Any]) -> int:
        defaults = self._services.settings.request_defaults
        body = await self._services.prepare(lambda: pydantic_core.to_json(self._query(model.engine, fields, defaults)))
        await Response(body, media_type="application/json")(call.scope, call.receive, call.send)
        return 200
