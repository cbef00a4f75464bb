"""What a request must pass before any work is done for it."""

import asyncio
import ipaddress
import secrets
from typing import Any
from urllib.parse import urlsplit

import pydantic_core
from fastapi import Request
from starlette.requests import ClientDisconnect

from gorgon.server.errors import HttpError
from gorgon.server.settings import Settings

MAX_NESTING = 64
_BODY_SECONDS = 60


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_caller(request: Request, settings: Settings) -> None:
    """Checks the API key if there is one, and otherwise the origin of a browser's request."""
    headers = request.headers
    if settings.api_key is not None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(secrets.compare_digest(key.strip().encode("latin-1"), settings.api_key.encode()) for key in keys):
            fault = "wrong" if any(keys) else "missing"
            message = f"the API key is {fault}; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise HttpError(401, message, "invalid_api_key")
    # Without CORS a foreign page cannot read an answer, but its browser still sends the request.
    elif (origin := headers.get("origin")) and not _may_call(origin, headers.get("host", ""), settings):
        raise HttpError(403, f"pages from {origin[:100]} may not call this server; start it with --allow-origin")


def _may_call(origin: str, host: str, settings: Settings) -> bool:
    if origin in settings.allowed_origins or "*" in settings.allowed_origins:
        return True
    try:
        page = urlsplit(origin)
    except ValueError:
        return False
    # A foreign name that resolves to this machine would otherwise pass for our own page.
    return page.netloc == host and (is_loopback(page.hostname or "") or not is_loopback(settings.host))


async def read_body(request: Request, limit: int) -> bytearray:
    too_large = HttpError(413, f"the body is over {limit} bytes; send less, or raise --max-body", "body_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive within {_BODY_SECONDS} seconds; send it again") from None
    except ClientDisconnect:
        raise HttpError(400, "the connection closed inside the body; send it again") from None
    return body


def parse_body(body: bytearray) -> Any:
    """Parses JSON that is nested at most `MAX_NESTING` deep."""
    too_deep = HttpError(400, f"the body is nested more than {MAX_NESTING} deep; flatten it")
    try:
        value = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        invalid = HttpError(400, f"the body is not valid JSON ({error}); correct it")
        raise (too_deep if "recursion limit" in str(error) else invalid) from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep
