"""What a request must pass before any work is done for it."""

import asyncio
import ipaddress
import secrets
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pydantic_core
from fastapi import Request
from starlette.requests import ClientDisconnect

from gorgon.protocol.request import without_images
from gorgon.server.errors import HttpError
from gorgon.server.settings import MAX_BODY, Settings

MAX_NESTING = 64
_BODY_SECONDS = 60
_BYTES_PER_VALUE = 64  # of the limit on a body's size, for each value that it may hold
_TOKEN_FIELDS = ("prompt", "tokens", "input")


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


def _too_large(limit: int, flag: str) -> HttpError:
    return HttpError(413, f"the body is over {limit} bytes; send less, or raise {flag}", "body_too_large")


async def read_body(request: Request, settings: Settings, takes_images: bool) -> bytearray:
    limit = settings.max_body + (settings.max_image_body if takes_images else 0)
    too_large = _too_large(limit, "--max-body or --max-image-body" if takes_images else "--max-body")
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


def parse_body(body: bytearray, max_body: int) -> Any:
    """Parses JSON that is nested at most `MAX_NESTING` deep, within the bytes and values that `max_body` allows.

    Parsing and validating hold the GIL, and take a hundred bytes or more for each value, however short it is.
    """
    most = max(max_body, MAX_BODY) // _BYTES_PER_VALUE
    too_many = HttpError(413, f"the body has over {most} values; send fewer, or raise --max-body", "body_too_large")
    too_deep = HttpError(400, f"the body is nested more than {MAX_NESTING} deep; flatten it")
    text = without_images(body) if len(body) > max_body else body
    if len(text) > max_body:
        raise _too_large(max_body, "--max-body")
    if len(text) > most and _fewest_values(text) > most:
        raise too_many
    try:
        value = pydantic_core.from_json(body, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        invalid = HttpError(400, f"the body is not valid JSON ({error}); correct it")
        raise (too_deep if "recursion limit" in str(error) else invalid) from None
    token_lists = set(map(id, _token_lists(value)))
    values = 1
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list) and id(item) not in token_lists]
        if not containers:
            return value
        values += sum(map(len, containers))
        if values > most:
            raise too_many
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise too_deep


def _fewest_values(body: bytes | bytearray) -> int:
    """Returns a lower bound on the values in JSON, from its strings, keys and brackets, without parsing it."""
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = text == ord('"')
    syntax = text[~np.logical_xor.accumulate(quotes)].tobytes()  # of each string, only the closing quote is left
    keys = syntax.count(b":")
    return max(keys, syntax.count(b'"') - keys + syntax.count(b"[") + syntax.count(b"{"))


def _token_lists(fields: Any) -> Iterator[list[int]]:
    """Yields a request's lists of token ids, which are cheap enough not to count."""
    for name in _TOKEN_FIELDS if isinstance(fields, dict) else ():
        given = fields.get(name)
        is_batch = isinstance(given, list) and given and isinstance(given[0], list)
        for ids in given if is_batch else [given]:
            if isinstance(ids, list) and all(type(token) is int for token in ids):
                yield ids
