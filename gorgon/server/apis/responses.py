"""The routes of the Responses API."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, cast

import pydantic_core
from fastapi import Request, Response
from pydantic import Field
from starlette.routing import Route

from gorgon.protocol.exchange import Exchange, Json
from gorgon.protocol.fields import Fields, InvalidField
from gorgon.protocol.responses.conversation import count_input_tokens
from gorgon.protocol.responses.exchange import ResponseExchange
from gorgon.protocol.responses.store import ResponseStore
from gorgon.server.dialects import Dialect
from gorgon.server.errors import HttpError
from gorgon.server.generation import GenerationRoute
from gorgon.server.guards import check_caller
from gorgon.server.model_route import QueryRoute, Services


class ResponsesDialect(Dialect):
    end_of_stream = b""
    names_events = True

    def error_chunks(self, error: HttpError, exchange: Exchange) -> list[Json]:
        return cast(ResponseExchange, exchange).fail(error.body()["error"])

    def keep_alive_chunks(self, exchange: Exchange) -> list[Json]:
        return cast(ResponseExchange, exchange).keep_alive()


class _Page(Fields):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def routes(services: Services) -> list[Route]:
    dialect = ResponsesDialect()
    store = ResponseStore()
    create = GenerationRoute(services, dialect, partial(ResponseExchange, store))
    count = QueryRoute(services, dialect, partial(count_input_tokens, store))

    def stored_route(path: str, method: str, answer: Callable[[ResponseStore, str, Mapping[str, str]], bytes]) -> Route:
        async def endpoint(request: Request) -> Response:
            check_caller(request, services.settings)
            try:
                body = await services.prepare(partial(answer, store, request.path_params["id"], request.query_params))
            except InvalidField as error:
                raise HttpError.of(error, engine_closed=False) from None
            return Response(body, media_type="application/json")

        return Route(path, endpoint, methods=[method])

    return [
        Route("/responses", create, methods=["POST"]),
        Route("/responses/input_tokens", count, methods=["POST"]),
        stored_route("/responses/{id}", "GET", _retrieve),
        stored_route("/responses/{id}", "DELETE", _delete),
        stored_route("/responses/{id}/input_items", "GET", _list_input_items),
    ]


def _retrieve(store: ResponseStore, response_id: str, query: Mapping[str, str]) -> bytes:
    if query.get("stream", "false").lower() != "false":
        raise InvalidField("stream", "a stored response cannot be streamed again; leave stream out")
    return store.get(response_id).body


def _delete(store: ResponseStore, response_id: str, query: Mapping[str, str]) -> bytes:
    store.delete(response_id)
    return pydantic_core.to_json({"id": response_id, "object": "response.deleted", "deleted": True})


def _list_input_items(store: ResponseStore, response_id: str, query: Mapping[str, str]) -> bytes:
    page = _Page.parse(query)
    items = store.get(response_id).turn.input_items()
    ids = list(reversed(items) if page.order == "desc" else items)
    if page.after is not None:
        if page.after not in items:
            raise InvalidField("after", f"the response has no input item {page.after[:100]!r}; give a page's last_id")
        ids = ids[ids.index(page.after) + 1 :]
    listed = ids[: page.limit]
    return pydantic_core.to_json(
        {
            "object": "list",
            "data": [pydantic_core.from_json(items[item_id]) for item_id in listed],
            "first_id": listed[0] if listed else None,
            "last_id": listed[-1] if listed else None,
            "has_more": len(ids) > page.limit,
        }
    )
