"""The shape of a model's tool calls. `derivation` fills it in from a chat template."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gorgon.protocol.tools.notation import JSON, Notation

# Placeholders in a format's text. They are noncharacters, which no template writes.
NAME = "\ufdd0"
ID = "\ufdd1"
INDEX = "\ufdd2"  # the call's number
KEY = "\ufdd3"
STRAY = "\ufdd4"  # where a special token may come that the template never writes
PLACEHOLDER = re.compile("([\ufdd0-\ufdd4])")

# What the model may write for them. Clients get ids of Gorgon's own.
PATTERNS = {ID: r"[A-Za-z0-9_.:-]{1,64}", INDEX: r"[0-9]{1,6}"}

MARKUP = "markup"  # the kind of a string that holds one of `MARKUP_CHARACTERS`; other kinds are JSON Schema's types
MARKUP_CHARACTERS = "\n<&"
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


@dataclass(frozen=True)
class Tag:
    """The text around one argument's value. It holds KEY."""

    before: str
    after: str

    def of(self, key: str) -> "Tag":
        return Tag(self.before.replace(KEY, key), self.after.replace(KEY, key))


@dataclass(frozen=True)
class Tags:
    """Arguments that are written one by one, such as `<parameter=KEY>value</parameter>` or `KEY=value`."""

    by_kind: tuple[tuple[str, Tag], ...]
    notations: tuple[tuple[str, Notation], ...]  # in which the template writes each kind
    separator: str

    @property
    def start(self) -> str:
        """The text before each key."""
        return self.by_kind[0][1].before.partition(KEY)[0]

    @property
    def quote(self) -> str:
        """What surrounds a string. Without a quote, it is bare."""
        return dict(self.notations)["string"].quote

    def spell(self, arguments: Mapping[str, Any]) -> str:
        tags = dict(self.by_kind)
        spelled = []
        for key, value in arguments.items():
            is_markup = MARKUP in tags and isinstance(value, str) and not set(value).isdisjoint(MARKUP_CHARACTERS)
            tag = tags[MARKUP if is_markup else kind_of(value)].of(key)
            spelled.append(tag.before + dict(self.notations)[kind_of(value)].spell(value) + tag.after)
        return self.separator.join(spelled)


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as: lead, marker, opening, call, separator, call, ..., closing.

    A call is a head, the arguments and a tail. In each tuple, the first spelling is the template's own, and the others
    are what models write too.
    """

    markers: tuple[str, ...]  # that begin calls at the start of a reply
    later_markers: tuple[str, ...]  # that begin them after content
    opening: str
    heads: tuple[str, ...]
    tails: tuple[str, ...]
    separator: str | None  # None where a turn holds one call
    closing: str = ""
    lead: str = ""  # space
    notation: Notation = JSON
    tags: Tags | None = None  # else the arguments are one object
    first_index: int = 0
    invented_result: str = ""  # ends the turn, should the model go on to write a call's result itself

    @property
    def looks_like_json(self) -> bool:
        return bool(re.match(r"\{|\[\s*(\{|$)", self.markers[0]))

    @cached_property
    def call_ends(self) -> tuple[str, ...]:
        """The texts that may follow a call's arguments, as far as they are fixed."""
        sequels = [self.closing.rstrip()] + ([] if self.separator is None else [self.separator])
        return tuple(PLACEHOLDER.split(tail + sequel)[0] for tail in self.tails for sequel in sequels)

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """All the format's own text."""
        tags = (
            [tag.before + KEY + tag.after for _, tag in self.tags.by_kind] + [self.tags.separator] if self.tags else []
        )
        single = (self.opening, self.separator or "", self.closing, self.notation.quote, self.invented_result)
        return (*self.markers, *self.later_markers, *self.heads, *self.tails, *single, *tags)

    def spell(
        self, calls: Sequence[tuple[str, Any]], trusted: Callable[[str], str] = str, ids: Sequence[str] = ()
    ) -> str:
        """Writes (name, arguments) pairs. The format's own text around the arguments goes through `trusted`."""
        spelled = []
        for index, (name, arguments) in enumerate(calls):
            call_id = ids[index] if ids else f"call{index:05}"
            fields = str.maketrans({NAME: name, ID: call_id, INDEX: str(self.first_index + index), STRAY: ""})
            head, tail = (trusted(texts[0]).translate(fields) for texts in (self.heads, self.tails))
            spelled.append(head + self._spell_arguments(arguments) + tail)
        separator = trusted(self.separator or "")
        return trusted(self.markers[0] + self.opening) + separator.join(spelled) + trusted(self.closing)

    def _spell_arguments(self, arguments: Any) -> str:
        if not isinstance(arguments, dict):  # such as a call that was cut short
            return json.dumps(arguments, ensure_ascii=False)
        return (self.tags or self.notation).spell(arguments)


# The format that Gorgon describes to a model whose template has none.
HERMES = CallFormat(
    markers=("<tool_call>",),
    later_markers=("<tool_call>",),
    opening='\n{"name": "',
    heads=(NAME + '", "arguments": ',),
    tails=("}\n</tool_call>",),
    separator='\n<tool_call>\n{"name": "',
)


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does by itself. `fitting` writes the rest into the messages."""

    format: CallFormat
    lists_tools: bool
    writes_calls: bool
