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
        metadata = {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "gorgon"}}
        self._write("[" + json.dumps(metadata))

    def span(self, name: str, began: float, *, ended: float | None = None, **details: Any) -> None:
        """Records a piece of the loop's work, which ends now unless it has `ended`."""
        start = self._microseconds(began)
        self._event(ph="X", name=name, ts=start, dur=self._microseconds(ended) - start, args=details)

    def request(self, number: int, began: float, **details: Any) -> None:
        """Records a request that ends now, as a pair of asynchronous events."""
        self._event(ph="b", cat="request", name="request", id=number, ts=self._microseconds(began), args=details)
        self._event(ph="e", cat="request", name="request", id=number, ts=self._microseconds())

    def close(self) -> None:
        self._write("]\n")
        with contextlib.suppress(OSError):
            self._file.close()

    def _microseconds(self, moment: float | None = None) -> int:
        """Returns the trace's time for a reading of `perf_counter`, or for now."""
        return round(((moment or time.perf_counter()) - self._origin) * 1e6)

    def _event(self, **fields: Any) -> None:
        self._write(",\n" + json.dumps({"pid": 0, "tid": 0, **fields}))

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the answers
            self._file.write(text)
