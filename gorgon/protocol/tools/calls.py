"""Reads a turn's calls as they arrive, from after their marker. The grammar has already made them well-formed."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

from gorgon.protocol.reading import CallPiece
from gorgon.protocol.tools.arguments import Arguments
from gorgon.protocol.tools.formats import NAME, PATTERNS, PLACEHOLDER, STRAY, CallFormat
from gorgon.protocol.tools.parameters import ToolParameter

_NAME_CHARACTER = r"[A-Za-z0-9_.:-]"


class CallReader:
    def __init__(self, call_format: CallFormat, parameters: Mapping[str, Mapping[str, ToolParameter]]) -> None:
        """`parameters` has an entry for each function."""
        self._format = call_format
        self._parameters = parameters
        self._unread = ""
        self._read: Callable[[], bool] = self._read_head  # the state; returns whether it gave way to another
        self._before_head: str | None = call_format.opening  # None once no call can follow
        self._arguments = Arguments(call_format, {})
        self._held = ""  # the arguments of a call whose name comes after them
        self._calls = 0  # whose name has been read
        self._is_named = False
        self._changes: dict[int, CallPiece] = {}

    @property
    def has_whole_calls(self) -> bool:
        return self._is_named and self._arguments.ended

    def take(self, text: str) -> list[CallPiece]:
        """Returns what is new in each call."""
        self._unread += text
        self._changes = {}
        while self._read():
            pass
        return list(self._changes.values())

    def _read_head(self) -> bool:
        if self._before_head is None or not self._unread.startswith(self._before_head):
            return False
        if (name := self._match(self._format.heads, len(self._before_head))) is None:
            return False
        self._before_head = self._format.separator
        self._arguments = Arguments(self._format, self._parameters.get(name, {}))
        self._is_named = False
        self._name(name)
        self._read = self._read_arguments
        return True

    def _read_arguments(self) -> bool:
        written, self._unread = self._arguments.take(self._unread)
        if not self._is_named:
            self._held += written
        elif written:
            self._changes.setdefault(self._calls - 1, CallPiece(self._calls - 1, None)).arguments += written
        if self._arguments.ended:
            self._read = self._read_tail
        return self._arguments.ended

    def _read_tail(self) -> bool:
        if (name := self._match(self._format.tails, 0)) is None:
            return False
        self._name(name)
        self._read = self._read_head
        return True

    def _name(self, name: str) -> None:
        if name and not self._is_named:
            self._changes[self._calls] = CallPiece(self._calls, name, self._held)
            self._calls += 1
            self._is_named = True
            self._held = ""

    def _match(self, spellings: Iterable[str], start: int) -> str | None:
        """Reads one of the spellings if it has arrived, and returns the function's name in it, which may be empty."""
        for spelling in spellings:
            if found := _expression(spelling).match(self._unread, start):
                name = found.groupdict().get("name", "")
                if not name or name in self._parameters:
                    self._unread = self._unread[found.end() :]
                    return name
        return None


@lru_cache
def _expression(spelling: str) -> re.Pattern[str]:
    """Returns the regular expression for a text with placeholders."""
    patterns = {**PATTERNS, NAME: f"(?P<name>{_NAME_CHARACTER}+)", STRAY: ""}
    pieces = []
    for part in PLACEHOLDER.split(spelling):
        pieces.append(patterns.get(part, re.escape(part)))
        if part == NAME:
            patterns[NAME] = "(?P=name)"
    # A name or an id at the very end is whole only once something else follows.
    return re.compile("".join(pieces) + (f"(?!{_NAME_CHARACTER}|\\Z)" if PLACEHOLDER.match(spelling[-1:]) else ""))
