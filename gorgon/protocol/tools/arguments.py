"""Reads one call's arguments as they arrive, and gives them as the text of a JSON object.

Each reader's `take` returns the new JSON, and the part of the text that is left unread.
"""

import json
import re
from collections.abc import Collection, Mapping

from gorgon.protocol.tools.formats import MARKUP, CallFormat, Tags, kind_of
from gorgon.protocol.tools.notation import CONSTANTS, Notation, ValueReader, escaped
from gorgon.protocol.tools.parameters import ToolParameter
from gorgon.runtime.text.text_stream import unfinished

_OPENED_KINDS = {"[": "array", "{": "object"}
_NUMBER_START = re.compile(r"[-\d][\d.eE+-]*")


class Arguments:
    """The grammar cannot remember undeclared names, nor all those of a very wide function.

    If one of them comes again, its first value stands, since that has been streamed.
    """

    def __init__(self, call_format: CallFormat, parameters: Mapping[str, ToolParameter]) -> None:
        tags = call_format.tags
        self._source = _TaggedArguments(call_format, tags, parameters) if tags else ValueReader(call_format.notation)
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self._names: set[str] = set()
        self._held = ""  # from the start of an argument to the end of its name
        self._is_repeat = False

    @property
    def ended(self) -> bool:
        return self._source.ended

    def take(self, text: str) -> tuple[str, str]:
        written, unread = self._source.take(text)
        return "".join(map(self._unless_repeated, written)), unread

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
        """Returns the text that the character releases."""
        self._follow(character)
        if not self._depth:
            return self._held + character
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


class _TaggedArguments:
    def __init__(self, call_format: CallFormat, tags: Tags, parameters: Mapping[str, ToolParameter]) -> None:
        self.ended = False
        self._format = call_format
        self._tags = tags
        self._parameters = parameters
        self._is_first = True
        self._json = ""
        self._unread = ""
        self._read = self._read_name  # the state; returns whether it gave way to another
        self._value = ValueReader(call_format.notation)
        self._end = ""  # of the open tag
        self._other_kinds: Collection[str] = ()  # what a bare value may be besides a string
        self._openers: tuple[str, ...] = ()

    def take(self, text: str) -> tuple[str, str]:
        self._json = ""
        self._unread = text
        while self._read():
            pass
        return self._json, self._unread

    def _read_name(self) -> bool:
        text = self._unread
        separator = "" if self._is_first else self._tags.separator
        start = separator + self._tags.start
        if not (self._parameters and start.startswith(text[: len(start)])) or text.startswith(self._format.call_ends):
            self._json += "{}" if self._is_first else "}"
            self.ended = True
            return False
        names = [name for name in self._parameters if text.startswith(name, len(start))]
        tags = [(separator + tag.of(name).before, name, kind) for name in names for kind, tag in self._tags.by_kind]
        starts = [*(before for before, _, _ in tags), *self._format.call_ends]
        found = [each for each in tags if text.startswith(each[0])]
        if not found or any(len(each) > len(text) and each.startswith(text) for each in starts):
            return False
        before, name, _ = max(found, key=lambda each: len(each[0]))
        self._json += ("{" if self._is_first else ", ") + json.dumps(name, ensure_ascii=False) + ": "
        self._is_first = False
        self._unread = text.removeprefix(before)
        self._open(name, {kind for each, _, kind in found if each == before})
        return True

    def _open(self, name: str, kinds: set[str]) -> None:
        """Starts on a value whose tag is that of these kinds."""
        parameter = self._parameters[name]
        bare = kinds & {"string", MARKUP} if parameter.bare and not self._tags.quote else set()
        self._end = dict(self._tags.by_kind)[min(bare or kinds)].of(name).after
        self._other_kinds = kinds & parameter.kinds - {"string"}
        self._openers = tuple(parameter.openers) if "integer" in kinds else ()
        self._value = ValueReader(self._format.notation)
        self._read = self._read_bare if bare else self._read_notated

    def _read_bare(self) -> bool:
        """Holds a bare value back for as long as it may be of another kind, such as `null` or `12`."""
        if self._unread.startswith(self._openers):
            self._read = self._read_notated
            return True
        text, is_whole = self._value_so_far()
        if is_whole and (value := _as_json(text, self._other_kinds, self._format.notation)):
            self._json += value
            self._unread = self._unread.removeprefix(text)
            self._read = self._read_end
            return True
        if not is_whole and (_may_begin(text, self._other_kinds) or (self._openers and not text)):
            return False
        self._json += '"'
        self._read = self._read_string
        return True

    def _read_string(self) -> bool:
        text, is_whole = self._value_so_far()
        self._json += escaped(text) + '"' * is_whole
        self._unread = self._unread.removeprefix(text)
        if is_whole:
            self._read = self._read_end
        return is_whole

    def _read_notated(self) -> bool:
        written, self._unread = self._value.take(self._unread)
        self._json += written
        if self._value.ended:
            self._read = self._read_end
        return self._value.ended

    def _read_end(self) -> bool:
        if not self._unread.startswith(self._end):
            return False
        self._unread = self._unread.removeprefix(self._end)
        self._read = self._read_name
        return True

    def _value_so_far(self) -> tuple[str, bool]:
        end = self._unread.find(self._end)
        return self._unread[: unfinished(self._unread, self._end) if end < 0 else end], end >= 0


def _may_begin(text: str, kinds: Collection[str]) -> bool:
    """Returns whether a value of one of the kinds may start with the text."""
    if not (text and kinds):
        return bool(kinds)
    if _NUMBER_START.fullmatch(text):
        return "number" in kinds or "integer" in kinds
    return _OPENED_KINDS.get(text[0]) in kinds or any(each.startswith(text) for each in CONSTANTS)


def _as_json(text: str, kinds: Collection[str], notation: Notation) -> str | None:
    """Returns the JSON of a whole value, if it is of one of the kinds."""
    if not _may_begin(text, kinds):
        return None
    written, unread = ValueReader(notation).take(text + " ")
    try:
        value = json.loads(written)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    return written if kind_of(value) in kinds and not unread.strip() else None
