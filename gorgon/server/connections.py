"""What a client that stops reading can cost: small buffers, and not for ever."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.auto import AutoHTTPProtocol

_SEND_BUFFER = 128 << 10  # bytes; the kernel would grow it to megabytes, which is a whole answer's worth of events


def http_protocol(send_timeout: float) -> type[asyncio.Protocol]:
    """Returns uvicorn's protocol, changed to drop a client whose buffers stay full for that many seconds."""

    class Protocol(AutoHTTPProtocol):  # type: ignore[valid-type, misc]
        _drop: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
            # With no room of its own, the transport also reports a client that stalls on an answer's last bytes.
            transport.set_write_buffer_limits(0)
            super().connection_made(transport)

        def pause_writing(self) -> None:
            super().pause_writing()
            self._drop = self.loop.call_later(send_timeout, self.transport.abort)  # `close` would wait to flush

        def resume_writing(self) -> None:
            self._spare()
            super().resume_writing()

        def connection_lost(self, exc: Exception | None) -> None:
            self._spare()
            super().connection_lost(exc)

        def _spare(self) -> None:
            if self._drop:
                self._drop.cancel()

    return Protocol
