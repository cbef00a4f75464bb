"""Reads one call's arguments as they arrive, and gives them as the text of a JSON object."""

import json
from collections.abc import Mapping

from gorgon.protocol.tool_parameters import AFTER_VALUE, BEFORE_NAME, BEFORE_VALUE, Parameter
from gorgon.runtime.text.text_stream import unfinished

_NULLS = ("null" + AFTER_VALUE, "None" + AFTER_VALUE)  # Qwen's templates write Python's


class JsonArguments:
    def __init__(self) -> None:
        self.ended = False
        self._depth, self._in_string, self._escaped = 0, False, False

    def take(self, text: str) -> tuple[str, str]:
        """The new JSON, and the part of `text` that is left unread."""
        for end, character in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    self.ended = True
                    return text[:end], text[end:]
        return text, ""


class TaggedArguments:
    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.ended = False
        self._parameters, self._count = parameters, 0
        self._json = self._unread = ""
        self._read = self._read_name  # the state; returns whether it gave way to another
        self._quoted, self._owed = False, 0  # the characters that the value must still have

    def take(self, text: str) -> tuple[str, str]:
        """The new JSON, and the part of `text` that is left unread."""
        self._json, self._unread = "", text
        while self._read():
            pass
        return self._json, self._unread

    def _read_name(self) -> bool:
        text = self._unread
        if not BEFORE_NAME.startswith(text[: len(BEFORE_NAME)]):
            self._json += "}" if self._count else "{}"
            self.ended = True
            return False
        name, found, rest = text.removeprefix(BEFORE_NAME).partition(BEFORE_VALUE)
        if not found:
            return False
        bare = self._parameters[name].bare
        nulls = _NULLS if bare and bare.nullable else ()
        if any(null.startswith(rest) for null in nulls):
            return False
        self._json += (", " if self._count else "{") + json.dumps(name, ensure_ascii=False) + ": "
        self._count += 1
        if rest.startswith(nulls):
            bare, rest = None, "null" + rest[rest.index(AFTER_VALUE) :]
        self._quoted, self._owed = bare is not None, bare.shortest if bare else 0
        self._json += '"' * self._quoted
        self._unread, self._read = rest, self._read_value
        return True

    def _read_value(self) -> bool:
        text = self._unread
        end = text.find(AFTER_VALUE, self._owed)
        value = text[: unfinished(text, AFTER_VALUE) if end < 0 else end]
        self._json += json.dumps(value, ensure_ascii=False)[1:-1] if self._quoted else value
        self._unread, self._owed = text[len(value) :], max(self._owed - len(value), 0)
        if end < 0:
            return False
        self._json += '"' * self._quoted
        self._unread, self._read = self._unread.removeprefix(AFTER_VALUE), self._read_name
        return True
