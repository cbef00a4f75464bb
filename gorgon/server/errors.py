"""Failures, in the shape that OpenAI's clients read."""

import json
import logging
from typing import Any

from fastapi import Response

from gorgon.errors import FileOverwritten, GorgonError, PromptTooLong, QueueFull
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.responses.store import NotStored

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
}


class HungUp(Exception):
    """The client has gone, so its request ends without an answer."""


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self._code = code
        self._param = param

    @classmethod
    def of(cls, error: Exception, engine_closed: bool) -> "HttpError":
        match error:
            case HttpError():
                return error
            case QueueFull():
                return cls(429, str(error), "queue_full")
            case PromptTooLong():
                return cls(400, str(error), "context_length_exceeded")
            case NotStored(param="previous_response_id"):  # as OpenAI has it; clients then send the whole chat
                return cls(400, str(error), "previous_response_not_found", error.param)
            case NotStored():
                return cls(404, str(error), param=error.param)
            case InvalidField():
                return cls(400, str(error), param=error.param)
            case FileOverwritten():
                logging.getLogger(__name__).error("%s", error, extra={"label": "error"})
                return cls(503, str(error), "model_overwritten")
            case GorgonError() if engine_closed:
                return server_stopped()
            case GorgonError():
                return cls(400, str(error))
        logging.getLogger("uvicorn.error").error("A request failed", exc_info=error)
        return cls(500, f"the request failed with {type(error).__name__}; see the server's log")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code}}

    def response(self, body: dict[str, Any] | None = None) -> Response:
        """`body` is for a protocol whose errors have another shape."""
        return Response(json.dumps(body or self.body()), self.status, _HEADERS.get(self.status), "application/json")


def server_stopped() -> HttpError:
    return HttpError(503, "the server stopped before the answer was finished; send the request again")
