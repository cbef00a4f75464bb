"""Keeps a growing answer in a few bytes per token. Its deltas would take a thousand or more."""

from array import array
from collections.abc import Iterable
from typing import Any, cast

from gorgon.protocol.pieces import LazyList
from gorgon.runtime.results import Delta, Output, TokenLogprobs


class LogprobTable:
    """The log-probabilities of a run of tokens, in the library's own precision."""

    def __init__(self) -> None:
        self._width = 1  # of a row: the token, and then its alternatives
        self._ids = array("i")
        self._values = array("f")

    def extend(self, rows: Iterable[TokenLogprobs]) -> None:
        for row in rows:
            ids, values = zip((row.token_id, row.logprob), *row.top, strict=True)
            self._width = len(ids)
            self._ids.extend(ids)
            self._values.extend(values)

    def rows(self) -> LazyList[TokenLogprobs]:
        return LazyList(self._row, range(0, len(self._ids), self._width))

    def _row(self, start: int) -> TokenLogprobs:
        top = LazyList(self._pair, range(start + 1, start + self._width))
        return TokenLogprobs(*self._pair(start), cast(Any, top))

    def _pair(self, index: int) -> tuple[int, float]:
        return self._ids[index], self._values[index]


class Answer:
    """One choice, as far as it has come."""

    def __init__(self, keeps_logprobs: bool) -> None:
        self.last: Delta | None = None  # which has the totals
        self.token_ids: list[int] = []
        self._text = bytearray()
        self._sources: list[str] = []
        self._logprobs = LogprobTable() if keeps_logprobs else None

    def add(self, delta: Delta) -> None:
        self.last = delta
        self.token_ids += delta.token_ids
        self._text += delta.text.encode()
        self._sources += delta.sources
        if self._logprobs:
            self._logprobs.extend(delta.logprobs)

    def output(self) -> Output:
        joined: dict[str, Any] = {
            "text": self._text.decode(),
            "token_ids": self.token_ids,
            "sources": self._sources,
            "logprobs": self._logprobs.rows() if self._logprobs else [],
        }
        return Output(**(vars(self.last) | joined))
