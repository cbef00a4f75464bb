"""Reads one call's arguments as they arrive, and gives them as the text of a JSON object.

The grammar cannot remember undeclared names, nor all those of a very wide function. If one of them comes again, its
first value stands, since that has been streamed.
"""

import json
from collections.abc import Mapping

from gorgon.protocol.tools.parameters import AFTER_VALUE, BEFORE_NAME, BEFORE_VALUE, ToolParameter
from gorgon.runtime.text.text_stream import unfinished

_NULLS = ("null" + AFTER_VALUE, "None" + AFTER_VALUE)  # Qwen's templates write Python's


class JsonArguments:
    def __init__(self) -> None:
        self.ended = False
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self._names: set[str] = set()
        self._held = ""  # from the start of an argument to the end of its name
        self._is_repeat = False

    def take(self, text: str) -> tuple[str, str]:
        """The new JSON, and the part of `text` that is left unread."""
        written: list[str] = []
        for end, character in enumerate(text, 1):
            self._follow(character)
            if not self._depth:
                self.ended = True
                return "".join(written) + self._held + character, text[end:]
            written.append(self._unless_repeated(character))
        return "".join(written), ""

    def _follow(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character in "{[":
            self._depth += 1
        elif character in "}]":
            self._depth -= 1

    def _unless_repeated(self, character: str) -> str:
        """The text that the character releases."""
        is_outside = self._depth == 1 and not self._in_string
        if is_outside and character in "{,":
            self._is_repeat = False
            self._held = character
            return ""
        if not self._held:
            return "" if self._is_repeat else character
        self._held += character
        if not (is_outside and character == '"'):
            return ""
        start = self._held
        name = json.loads(start[1:])
        self._held = ""
        self._is_repeat = name in self._names
        self._names.add(name)
        return "" if self._is_repeat else start


class TaggedArguments:
    def __init__(self, parameters: Mapping[str, ToolParameter]) -> None:
        self.ended = False
        self._parameters = parameters
        self._names: set[str] = set()
        self._is_repeat = False
        self._json = ""
        self._unread = ""
        self._read = self._read_name  # the state; returns whether it gave way to another
        self._quoted = False
        self._owed = 0  # the characters that the value must still have

    def take(self, text: str) -> tuple[str, str]:
        """The new JSON, and the part of `text` that is left unread."""
        self._json = ""
        self._unread = text
        while self._read():
            pass
        return self._json, self._unread

    def _read_name(self) -> bool:
        text = self._unread
        if not BEFORE_NAME.startswith(text[: len(BEFORE_NAME)]):
            self._json += "}" if self._names else "{}"
            self.ended = True
            return False
        name, found, rest = text.removeprefix(BEFORE_NAME).partition(BEFORE_VALUE)
        if not found:
            return False
        bare = self._parameters[name].bare
        nulls = _NULLS if bare and bare.nullable else ()
        if any(null.startswith(rest) for null in nulls):
            return False
        self._is_repeat = name in self._names
        self._write((", " if self._names else "{") + json.dumps(name, ensure_ascii=False) + ": ")
        self._names.add(name)
        if rest.startswith(nulls):
            bare = None
            rest = "null" + rest[rest.index(AFTER_VALUE) :]
        self._quoted = bare is not None
        self._owed = bare.shortest if bare else 0
        self._write('"' * self._quoted)
        self._unread = rest
        self._read = self._read_value
        return True

    def _read_value(self) -> bool:
        text = self._unread
        end = text.find(AFTER_VALUE, self._owed)
        value = text[: unfinished(text, AFTER_VALUE) if end < 0 else end]
        self._write(json.dumps(value, ensure_ascii=False)[1:-1] if self._quoted else value)
        self._unread = text[len(value) :]
        self._owed = max(self._owed - len(value), 0)
        if end < 0:
            return False
        self._write('"' * self._quoted)
        self._unread = self._unread.removeprefix(AFTER_VALUE)
        self._read = self._read_name
        return True

    def _write(self, text: str) -> None:
        if not self._is_repeat:
            self._json += text
