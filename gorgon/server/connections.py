"""What a client that stops reading can cost: small buffers, and not for ever."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from starlette.types import Scope
from uvicorn.protocols.http.auto import AutoHTTPProtocol

_SEND_BUFFER = 128 << 10  # bytes; the kernel would grow it to megabytes, which is a whole answer's worth of events
STALL_SECONDS = 30.0  # for which a client may read nothing while another request waits for it


def http_protocol(send_timeout: float, is_in_the_way: Callable[[Scope], bool]) -> type[asyncio.Protocol]:
    """Returns uvicorn's protocol, changed to drop a client whose buffers stay full for that many seconds.

    One whose request `is_in_the_way` of another is dropped sooner.
    """

    class Protocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        _timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            # With no room of its own, the transport also reports a client that stalls on an answer's last bytes.
            transport.set_write_buffer_limits(0)
            super().connection_made(transport)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._wait(send_timeout)

        def resume_writing(self) -> None:
            self._spare()
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._spare()
            super().connection_lost(exc)

        def _wait(self, seconds: float) -> None:
            self._timer = self.loop.call_later(min(seconds, STALL_SECONDS), self._check, seconds - STALL_SECONDS)

        def _check(self, seconds_left: float) -> None:
            if seconds_left <= 0 or is_in_the_way(self.scope or {}):
                self.transport.abort()  # `close` would wait to flush
            else:
                self._wait(seconds_left)

        def _spare(self) -> None:
            if self._timer:
                self._timer.cancel()

    return Protocol
