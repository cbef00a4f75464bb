"""Writes the loop's timeline as a Chrome trace, for Perfetto or chrome://tracing."""

import contextlib
import json
import os
import time
from typing import Any

from gorgon.errors import GorgonError
from gorgon.support.files import expand_home


class Trace:
    """Events are written as they happen, so memory stays flat. Viewers accept a file that a kill left unclosed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._file = expand_home(path).open("w", encoding="utf-8")
        except OSError as error:
            raise GorgonError(f"cannot write the trace {path}: {error.strerror}; choose another file") from error
        self._origin = time.perf_counter()
        self._write("[" + json.dumps({"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "gorgon"}}))

    def span(self, name: str, began: float, *, ended: float | None = None, **details: Any) -> None:
        """Work of the loop, which ends now unless it has `ended`."""
        self._event(ph="X", name=name, ts=self._time(began), dur=self._time(ended) - self._time(began), args=details)

    def request(self, number: int, began: float, **details: Any) -> None:
        """A request that ends now."""
        self._event(ph="b", cat="request", name="request", id=number, ts=self._time(began), args=details)
        self._event(ph="e", cat="request", name="request", id=number, ts=self._time())

    def close(self) -> None:
        self._write("]\n")
        with contextlib.suppress(OSError):
            self._file.close()

    def _time(self, moment: float | None = None) -> int:
        return round(((moment or time.perf_counter()) - self._origin) * 1e6)

    def _event(self, **fields: Any) -> None:
        self._write(",\n" + json.dumps({"pid": 0, "tid": 0, **fields}))

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the answers
            self._file.write(text)
