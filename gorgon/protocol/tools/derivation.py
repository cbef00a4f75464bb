"""Derives a template's call format from renderings that differ in one thing, and checks it against another."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

from gorgon.protocol.tools.formats import (
    ID,
    INDEX,
    KEY,
    MARKUP,
    MARKUP_CHARACTERS,
    NAME,
    PLACEHOLDER,
    CallFormat,
    Tag,
    Tags,
    kind_of,
)
from gorgon.protocol.tools.notation import ESCAPING_QUOTES, JSON, JSON_CONSTANTS, PYTHON, PYTHON_CONSTANTS, Notation
from gorgon.runtime.text.turn_layout import TurnLayout
from gorgon.runtime.text.turn_probe import CONTENT, IDS, KEYS, NAMES, TurnProbe

_STRING = "ProbedValue"
_NUMBER = 73519
_ONE = {KEYS[0]: _NUMBER}
_VALUES = (_STRING, _NUMBER, _NUMBER + 0.5, True, None, [_STRING], {KEYS[1]: _STRING})
_BARE = Notation(quote="")
# Calls unlike those that the format is derived from.
_CHECKS: tuple[dict[str, Any], ...] = (
    {KEYS[0]: "two words", KEYS[1]: -1.5, KEYS[2]: False, KEYS[3]: [{KEYS[0]: "é", KEYS[1]: [True]}, 3]},
    {},
    {KEYS[1]: 12},
)
_INDENTATION = r"(\n[ \t]{0,64}| )?"
_NESTING = {KEYS[1]: _STRING, KEYS[2]: [True, False, None]}
_NESTED = re.compile(
    rf"\{{(?P<padding>\s*)(?P<key_quote>\S*?){KEYS[1]}(?P=key_quote)(?P<colon>: ?)(?P<quote>\S+?){_STRING}(?P=quote)"
    rf"(?P<comma>, ?)\s*(?P=key_quote){KEYS[2]}(?P=key_quote): ?\[\s*(?P<true>\w+),\s*(?P<false>\w+),\s*(?P<null>\w+)"
)


class _NoFormat(Exception):
    """The renderings fit none of the shapes."""


def derive_format(probe: TurnProbe, layout: TurnLayout) -> CallFormat | None:
    """Returns the format that spells calls just as the template does, if there is one."""
    try:
        return _Derivation(probe, layout).verified()
    except _NoFormat:
        return None


class _Derivation:
    def __init__(self, probe: TurnProbe, layout: TurnLayout) -> None:
        self._probe = probe
        self._layout = layout
        # Some templates go on after a finished turn, even when no answer is asked for.
        ending = probe.atoms(probe.turn(CONTENT).partition(CONTENT)[2].lstrip())
        self._trailer = "".join(ending[1:])
        self._first_index = self._find_first_index()
        # A template may write objects as JSON and arrays otherwise. The grammar for another notation takes JSON too.
        notations = map(self._find_notation, (_NESTING, [_NESTING]))
        self._notation = min(notations, key=lambda notation: notation.is_json)

    def verified(self) -> CallFormat:
        before, arguments, after, tags = self._split_call()
        call_format = self._around_arguments(before, arguments, after, tags)
        if tags and not all(call_format.call_ends):
            raise _NoFormat
        for calls in [_CHECKS] if call_format.separator is not None else [[each] for each in _CHECKS]:
            spelled = call_format.spell(list(zip(NAMES, calls, strict=False)), ids=IDS)
            if self._compared(spelled) != self._compared(self._render(*calls)):
                raise _NoFormat
        return call_format

    def _compared(self, text: str) -> str:
        return "".join(text.split()) if self._notation.padding else text.strip()

    def _render(self, *calls: Mapping[str, Any]) -> str:
        """Returns what a model would write for the calls."""
        turn = self._layout.without_header(self._probe.turn(calls=calls))
        if self._layout.content_start and turn.lstrip().startswith(self._layout.content_start):
            turn = turn.lstrip().removeprefix(self._layout.content_start)
        return self._probe.before_stop(turn.removesuffix(self._trailer) if self._trailer.strip() else turn)

    def _pattern(self, *calls: Mapping[str, Any]) -> str:
        """Returns the rendering with placeholders for names, ids and the calls' numbers."""
        text = self._render(*calls)
        for sentinels, placeholder in ((NAMES, NAME), (IDS, ID)):
            text = re.sub("|".join(sentinels), placeholder, text)
        if self._first_index is not None:
            text = _numeral(self._first_index, self._first_index + 1).sub(INDEX, text)
        return text

    def _find_first_index(self) -> int | None:
        one, two = self._render({}), self._render({}, {})
        counted = (first for first in (0, 1) if _numeral(first).search(one) and not _numeral(first + 1).search(one))
        return next((first for first in counted if _numeral(first + 1).search(two)), None)

    def _find_notation(self, value: Any) -> Notation:
        found = _NESTED.search(self._render({KEYS[0]: value}))
        if not found:
            raise _NoFormat
        constants = found.group("true", "false", "null")
        if not all(map(tuple.__contains__, zip(JSON_CONSTANTS, PYTHON_CONSTANTS, strict=True), constants)):
            raise _NoFormat
        quote, key_quote, comma, colon = found.group("quote", "key_quote", "comma", "colon")
        padding = _INDENTATION if found["padding"] else ""
        ensure_ascii = "\\u00e9" in self._render({KEYS[0]: ["é"]})
        return Notation(quote, key_quote, comma, colon, constants, padding, ensure_ascii)

    def _split_call(self) -> tuple[str, str, str, Tags | None]:
        """Returns a call's text before its one argument, that argument and the text after it; and any tags."""
        one = self._pattern(_ONE)
        space = r"\s*" if self._notation.padding else ""
        member = re.escape(self._notation.spell(_ONE)[1:-1])
        if found := re.search(rf"\{{{space}{member}{space}\}}", one):
            return one[: found.start()], found[0], one[found.end() :], None
        before, after, separator = self._split_tags()
        return before, one[len(before) : len(one) - len(after)], after, self._tags(before, after, separator)

    def _split_tags(self) -> tuple[str, str, str]:
        """Returns the text before and after all arguments, and between two, from calls with none, one and two."""
        none = self._pattern({})
        one = self._pattern(_ONE).replace(KEYS[0], KEY)
        two = self._pattern(_ONE | {KEYS[1]: _NUMBER}).replace(KEYS[0], KEY).replace(KEYS[1], KEY)
        # Of the cuts that fit, the latest gives a bare string the most distinctive end.
        for cut in reversed([0, *accumulate(map(len, self._probe.atoms(none)))]):
            before, after = none[:cut], none[cut:]
            tag = one[cut : len(one) - len(after)]
            between = two[cut + len(tag) : len(two) - len(tag + after)]
            fits = one == before + tag + after and two == before + tag + between + tag + after
            if fits and KEY in tag and not PLACEHOLDER.search(between + tag.replace(KEY, "")):
                if self._probe.atoms(one) == [
                    atom for part in (before, tag, after) for atom in self._probe.atoms(part)
                ]:
                    return before, after, between
        raise _NoFormat

    def _tags(self, before: str, after: str, separator: str) -> Tags:
        tags: dict[str, Tag] = {}
        notations: dict[str, Notation] = {}
        for value in _VALUES:
            kind = kind_of(value)
            for notation in [_BARE] if kind == "string" else [self._notation, JSON, PYTHON]:
                if tag := self._tag(before, after, value, notation):
                    tags[kind] = tag
                    notations[kind] = notation
                    break
            else:
                if kind != "null":  # which some templates leave out
                    raise _NoFormat
        tags.setdefault("null", tags["boolean"])
        notations.setdefault("null", notations["boolean"])
        string = tags["string"]
        if (quote := string.before[-1]) in ESCAPING_QUOTES and string.after == quote + tags["integer"].after:
            tags["string"] = Tag(string.before[:-1], string.after[1:])
            notations["string"] = Notation(quote)
        elif not string.after:
            raise _NoFormat
        elif (tag := self._tag(before, after, _STRING + MARKUP_CHARACTERS + _STRING, _BARE)) and tag != string:
            tags[MARKUP] = tag
        if len({tag.before.partition(KEY)[0] for tag in tags.values()}) > 1:
            raise _NoFormat
        return Tags(tuple(tags.items()), tuple(notations.items()), separator)

    def _tag(self, before: str, after: str, value: Any, notation: Notation) -> Tag | None:
        """Returns the text around an argument's value, if the template writes that in this notation."""
        text = self._pattern({KEYS[0]: value}).removeprefix(before).removesuffix(after).replace(KEYS[0], KEY)
        start, found, end = text.rpartition(notation.spell(value))
        return Tag(start, end) if found and KEY in start else None

    def _around_arguments(self, before: str, arguments: str, after: str, tags: Tags | None) -> CallFormat:
        """Cuts the text around a call's arguments into what comes once a turn and what comes once a call."""
        if NAME not in (before if tags else before + after):
            raise _NoFormat
        start = PLACEHOLDER.split(before, maxsplit=1)[0]
        head = before.removeprefix(start)
        tail = after.rstrip()
        separator = None
        two = self._pattern(_ONE, _ONE) if self._probe.has_parallel_calls else ""
        if two.startswith(before + arguments) and two.endswith(head + arguments + after) and two.count(arguments) == 2:
            between = two[len(before + arguments) : -len(head + arguments + after)]
            tail = self._probe.common_start(between, tail)
            separator = between.removeprefix(tail)
        closing = after.removeprefix(tail)
        if PLACEHOLDER.search((separator or "") + closing):
            raise _NoFormat
        marker = self._marker(start.lstrip())
        call_format = CallFormat(
            markers=(marker,),
            later_markers=(),
            opening=start.lstrip().removeprefix(marker),
            heads=(head,),
            tails=(tail,),
            separator=separator,
            closing=closing,
            lead=start.removesuffix(start.lstrip()),
            notation=self._notation,
            tags=tags,
            first_index=self._first_index or 0,
        )
        if call_format.looks_like_json:
            return call_format
        return replace(call_format, later_markers=self._later_markers(marker, start.lstrip()))

    def _marker(self, start: str) -> str:
        """Returns as much of the text before a call as tells it from any other answer."""
        layout = self._layout
        if not (start or layout.content_start):
            raise _NoFormat
        first = "".join(self._probe.atoms(start)[:1])
        others = (layout.thought_start, layout.thought_end, layout.content_start, layout.content_end)
        return first if self._probe.is_tag(first) and not any(first in other for other in others) else start

    def _later_markers(self, marker: str, start: str) -> tuple[str, ...]:
        """Returns the text between content and a call. Where the template shows none, only a tag can stand in prose."""
        after_content = self._probe.before_stop(self._probe.turn(CONTENT, calls=[{}]).partition(CONTENT)[2])
        bridge = re.split("|".join((NAMES[0], IDS[0])), after_content)[0]
        if NAMES[0] in after_content and start in bridge and (later := bridge[: bridge.rindex(start)] + marker).strip():
            return (later.lstrip(),)
        return (marker,) if marker.startswith("<") or self._probe.is_tag(marker) else ()


def _numeral(*digits: int) -> re.Pattern[str]:
    """Matches one of the digits where it stands alone."""
    return re.compile(rf"(?<![A-Za-z0-9])[{''.join(map(str, digits))}](?![A-Za-z0-9])")
