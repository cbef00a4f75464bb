"""The routes of Anthropic's Messages API."""

from starlette.routing import Route

from gorgon.protocol.anthropic.messages import MessagesExchange, count_tokens
from gorgon.protocol.exchange import Exchange, Json
from gorgon.server.dialects import Dialect
from gorgon.server.errors import HttpError
from gorgon.server.generation import GenerationRoute
from gorgon.server.model_route import QueryRoute, Services

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_TOO_LONG = "prompt is too long: "  # agents shorten their history when they see these words
# The official client's tool runner asks the server to hold its conversation, and sends all of it once it is told this.
_NO_THREADS = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}


class _AnthropicDialect(Dialect):
    end_of_stream = b""
    names_events = True

    def error_body(self, error: HttpError) -> Json:
        details = error.body()["error"]
        opening = _TOO_LONG if details["code"] == "context_length_exceeded" else ""
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        body = {"type": kind, "message": opening + details["message"]}
        if details["param"] == "thread":
            body["details"] = _NO_THREADS
        return {"type": "error", "error": body}

    def keep_alive_chunks(self, exchange: Exchange) -> list[Json]:
        return [{"type": "ping"}]


def routes(services: Services) -> list[Route]:
    dialect = _AnthropicDialect()
    return [
        Route("/messages", GenerationRoute(services, dialect, MessagesExchange), methods=["POST"]),
        Route("/messages/count_tokens", QueryRoute(services, dialect, count_tokens), methods=["POST"]),
    ]
