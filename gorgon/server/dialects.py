"""How each protocol frames its streams and shapes its errors."""

from collections.abc import Iterable

from fastapi import Response

from gorgon.protocol.exchange import Exchange, Json
from gorgon.protocol.pieces import to_json
from gorgon.server.errors import HttpError


class Dialect:
    """That of Chat Completions, from which the others differ a little."""

    end_of_stream = b"data: [DONE]\n\n"
    names_events = False  # whether an `event:` line repeats each chunk's type

    def error_body(self, error: HttpError) -> Json:
        return error.body()

    def error_chunks(self, error: HttpError, exchange: Exchange) -> list[Json]:
        """Returns what ends a stream that has failed."""
        return [self.error_body(error)]

    def keep_alive_chunks(self, exchange: Exchange) -> list[Json]:
        """Returns what tells a client that a quiet stream is alive. Chat Completions has nothing of the kind."""
        return []

    def error_response(self, error: HttpError) -> Response:
        return error.response(self.error_body(error))

    def events(self, chunks: Iterable[Json]) -> bytes:
        """Encodes chunks as server-sent events."""
        events = b"".join(map(self._event, chunks))
        if not events.isascii():  # some clients split lines as Python's `splitlines` does
            for character in "\x85\u2028\u2029":
                events = events.replace(character.encode(), b"\\u%04x" % ord(character))
        return events

    def _event(self, chunk: Json) -> bytes:
        name = b"event: %b\n" % chunk["type"].encode() if self.names_events else b""
        return b"%bdata: %b\n\n" % (name, to_json(chunk))
