"""The server's process: its socket, and its end."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Sequence

import uvicorn

from gorgon.errors import GorgonError
from gorgon.server.app import create_app
from gorgon.server.connections import http_protocol
from gorgon.server.guards import is_loopback
from gorgon.server.log import Outcome, unblocked_stderr
from gorgon.server.models import Models
from gorgon.server.offers import Offer
from gorgon.server.settings import Settings

_logger = logging.getLogger(__name__)
_FAREWELL_SECONDS = 3  # after the drain, for the errors to reach their clients
_KEEP_ALIVE_SECONDS = 75  # above clients' own idle limits, so that they never reuse a connection as it closes


def serve(find_offers: Callable[[], Sequence[Offer]], settings: Settings) -> None:
    """Runs until SIGTERM or Ctrl-C."""
    # The port first, so that one in use is reported before a download or a long load.
    with _listen(settings) as listener:
        models = Models(find_offers(), settings)
        with unblocked_stderr(), contextlib.closing(models):
            server = _Server(models, settings)
            # uvicorn raises the signal again at its end, which by default would skip `close`.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, server.handle_exit)
            _announce(models, settings, listener.getsockname()[1])
            server.run([listener])
    if models.is_loading:
        os._exit(0)  # Python would wait for a download's threads. The caches hold nothing half made.


def _announce(models: Models, settings: Settings, port: int) -> None:
    if settings.api_key is None and not is_loopback(settings.host):
        _logger.warning("anyone who can reach this port can use the model; set --api-key", extra={"label": "warning"})
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    engine = models.only.engine if models.only else None
    if engine:
        _logger.info("Running on %s", engine.device_note)
    _logger.info("Serving %s at http://%s:%d", ", ".join(model.name for model in models.all), host, port)
    if engine and engine.drafter_note:
        _logger.info("Drafting with %s", engine.drafter_note)


class _Server(uvicorn.Server):
    def __init__(self, models: Models, settings: Settings) -> None:
        config = uvicorn.Config(
            create_app(models, settings),
            http=http_protocol(settings.send_timeout, lambda scope: models.is_awaited(Outcome.of(scope).model)),
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=int(settings.drain_seconds) + 2 * _FAREWELL_SECONDS,
        )
        super().__init__(config)
        self._models = models
        self._drain_seconds = settings.drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn stops accepting and waits for the requests. Those that outlast the drain end with an error."""
        loop = asyncio.get_running_loop()
        deadlines = (
            loop.call_later(self._drain_seconds, self._models.close),
            loop.call_later(self._drain_seconds + _FAREWELL_SECONDS, self._drop_clients),
        )
        try:
            await super().shutdown(sockets)
        finally:
            for deadline in deadlines:
                deadline.cancel()

    def _drop_clients(self) -> None:
        """Ends the requests of clients that neither read nor write, which uvicorn would cancel with a traceback."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def _listen(settings: Settings) -> socket.socket:
    listener = None
    try:
        addresses = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)  # asyncio turns Nagle's delay off only if TCP is named
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
        return listener
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        reason = getattr(error, "strerror", None) or error
        raise GorgonError(
            f"cannot listen on {settings.host} port {settings.port}: {reason}; choose another --host or --port"
        ) from error
