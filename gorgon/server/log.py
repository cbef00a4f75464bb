"""The server's log: a line for each request, on a stderr that never makes it wait."""

import contextlib
import io
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gorgon.protocol.exchange import Exchange

_logger = logging.getLogger(__name__)
_OUTCOME = "gorgon.outcome"  # its key in a request's scope
_ROUTINE_PATHS = ("/health", "/metrics", "/static/")  # logged only if they fail
_LONGEST_ROUTE = 100  # characters
_BACKLOG_BYTES = 1 << 20  # that may wait for a slow reader of stderr
_LAST_LINES_SECONDS = 1  # for which the end of the process waits for that reader


@dataclass
class Outcome:
    """What the log says of a request. It holds nothing that the client wrote."""

    status: int | None = None
    model: str | None = None
    waited: float | None = None  # seconds, for the model's load or for room
    exchange: Exchange | None = None

    @staticmethod
    def of(scope: Scope) -> "Outcome":
        return scope.setdefault(_OUTCOME, Outcome())


class RequestLog:
    """ASGI middleware. A route adds what it knows to the request's `Outcome`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        outcome = Outcome.of(scope)

        async def send_and_note(message: Message) -> None:
            outcome.status = message.get("status", outcome.status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            if outcome.status != 200 or not scope["path"].startswith(_ROUTINE_PATHS):
                _logger.info("%s", _line(scope, outcome, time.perf_counter() - began))


def _line(scope: Scope, outcome: Outcome, seconds: float) -> str:
    fields: dict[str, Any] = {"status": outcome.status}
    if outcome.model:
        fields["model"] = outcome.model
    if exchange := outcome.exchange:
        usage = exchange.usage()
        fields |= {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens, "answer": usage.answer_tokens}
        if outputs := exchange.outputs.values():
            fields["first_token"] = _seconds(min(output.prefill_seconds for output in outputs))
    if outcome.waited is not None:
        fields["model_wait"] = _seconds(outcome.waited)
    fields["total"] = _seconds(seconds)
    route = quote(f"{scope['method']} {scope['path']}"[:_LONGEST_ROUTE]).replace("%20", " ", 1)
    return " ".join([time.strftime("%Y-%m-%dT%H:%M:%S"), route, *(f"{name}={value}" for name, value in fields.items())])


def _seconds(seconds: float) -> str:
    return f"{seconds:.3f}s"


@contextlib.contextmanager
def unblocked_stderr() -> Iterator[None]:
    """A program that starts the server may stop reading its stderr, and a write to a full pipe would freeze it."""
    if sys.stderr is None:
        yield
        return
    raw = _BackgroundWriter(sys.stderr.fileno())
    stream = io.TextIOWrapper(raw, sys.stderr.encoding, sys.stderr.errors, line_buffering=True)  # type: ignore[type-var]
    try:
        with contextlib.redirect_stderr(stream):
            yield
    finally:
        stream.flush()
        raw.drain(_LAST_LINES_SECONDS)


class _BackgroundWriter(io.RawIOBase):
    """Writes to a descriptor from a thread of its own. What finds the backlog full is dropped, and counted."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._backlog = bytearray()
        self._dropped_lines = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="gorgon-log", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, data: Any) -> int:
        with self._changed:
            if self._dropped_lines or len(self._backlog) > _BACKLOG_BYTES:
                self._dropped_lines += bytes(data).count(b"\n")
            else:
                self._backlog += data
                self._changed.notify_all()
        return len(data)

    def drain(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                data = bytes(self._backlog)
            try:
                written = os.write(self._descriptor, data)
            except OSError:  # the reader has gone, or the disk is full
                written = len(data)
            with self._changed:
                del self._backlog[:written]
                if self._dropped_lines and not self._backlog:
                    self._backlog += b"note: %d lines were dropped while stderr was not read\n" % self._dropped_lines
                    self._dropped_lines = 0
                self._changed.notify_all()
