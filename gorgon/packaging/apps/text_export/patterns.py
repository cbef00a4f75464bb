"""Compiles a pre-tokeniser's regular expression to the steps that runtime/native/text/pattern.c runs."""

import enum
import re
from typing import NoReturn

from gorgon.packaging.apps.text_export import unicode
from gorgon.packaging.apps.text_export.table import NONE, CharacterClass, NotExportable, Section, Table

Step = enum.IntEnum("Step", "ACCEPT REPEAT NOT_AHEAD FORK JUMP", start=0)

_ESCAPE = r"\\[pP]\{[^}]+\}|\\x\{[0-9A-Fa-f]+\}|\\x[0-7][0-9A-Fa-f]|\\u[0-9A-Fa-f]{4}|\\[dDsSwWfnrtv]|\\[^0-9A-Za-z]"
_ATOM = re.compile(rf"{_ESCAPE}|\[\^?(?:\\.|[^\[\]\\])+\]|[^\\\[\](){{}}|?*+^$]", re.DOTALL)
_NOT_AHEAD = re.compile(rf"\(\?!({_ATOM.pattern})\)", re.DOTALL)
_GROUP = re.compile(r"\((\?i?:)?(?!\?)")
_REPEAT = re.compile(r"[?*+]|\{(\d{1,5})(,(\d{0,5}))?\}")
_REPEAT_LIMITS = {"?": (0, 1), "*": (0, NONE), "+": (1, NONE)}
# Without regard to case these also match one character, such as ß or ﬁ.
_FOLDED_PAIR = re.compile(r"(?i)s[st]|f[fil]")

# Steps whose jumps count from their own row, and the fewest characters that they match.
_Program = tuple[list[tuple[int, int, int, int]], int]


def write_pattern(table: Table, pattern: str) -> int:
    """Writes a regular expression, and returns its first row."""
    return _write(table, _Parser(table, pattern).parse())


def write_sequence(table: Table, classes: list[CharacterClass], most: int = 1) -> int:
    """Writes a pattern of one to `most` characters from each class in turn, and returns its first row."""
    return _write(table, [(Step.REPEAT, table.character_class(members), 1, most) for members in classes])


def _write(table: Table, steps: list[tuple[int, int, int, int]]) -> int:
    first = len(table.rows[Section.PATTERNS])
    for row, (step, operand, fewest, most) in enumerate([*steps, (Step.ACCEPT, 0, 0, 0)], first):
        table.add(Section.PATTERNS, step, operand + row if step in (Step.FORK, Step.JUMP) else operand, fewest, most)
    return first


class _Parser:
    def __init__(self, table: Table, pattern: str) -> None:
        self._table = table
        self._pattern = pattern
        self._position = 0

    def parse(self) -> list[tuple[int, int, int, int]]:
        steps, fewest = self._alternatives(any_case=False)
        if self._position < len(self._pattern):
            self._refuse()
        if fewest == 0:
            raise NotExportable(f"the pre-tokeniser's pattern {self._pattern!r} can match empty text")
        return steps

    def _alternatives(self, any_case: bool) -> _Program:
        steps, fewest = self._sequence(any_case)
        if not self._take(r"\|"):
            return steps, fewest
        others, fewest_in_others = self._alternatives(any_case)
        steps = [(Step.FORK, len(steps) + 2, 0, 0), *steps, (Step.JUMP, len(others) + 1, 0, 0), *others]
        return steps, min(fewest, fewest_in_others)

    def _sequence(self, any_case: bool) -> _Program:
        steps = []
        fewest = 0
        while self._pattern[self._position : self._position + 1] not in ("", "|", ")"):
            if any_case and _FOLDED_PAIR.match(self._pattern, self._position):
                self._refuse()
            more_steps, more_characters = self._term(any_case)
            steps += more_steps
            fewest += more_characters
        return steps, fewest

    def _term(self, any_case: bool) -> _Program:
        if ahead := self._take(_NOT_AHEAD):
            return [(Step.NOT_AHEAD, self._class(ahead[1], any_case), 0, 0)], 0
        if group := self._take(_GROUP):
            steps, fewest = self._alternatives(any_case or group[1] == "?i:")
            if not self._take(r"\)"):
                self._refuse()
            if self._take(r"\?"):
                return [(Step.FORK, len(steps) + 1, 0, 0), *steps], 0
            return steps, fewest
        atom = self._take(_ATOM) or self._refuse()
        fewest, most = self._repeat()
        return [(Step.REPEAT, self._class(atom[0], any_case), fewest, most)], fewest

    def _repeat(self) -> tuple[int, int]:
        repeat = self._take(_REPEAT)
        if repeat is None:
            return 1, 1
        if repeat[0] in _REPEAT_LIMITS:
            return _REPEAT_LIMITS[repeat[0]]
        fewest = int(repeat[1])
        most = fewest if repeat[2] is None else int(repeat[3] or NONE)
        return (fewest, most) if fewest <= most else self._refuse()

    def _class(self, atom: str, any_case: bool) -> int:
        if len(atom) == 1 and atom != "." and not (any_case and (atom.isalpha() or not atom.isascii())):
            return self._table.character_class(unicode.class_of(atom))
        if any_case and not re.fullmatch(r"[A-Za-z]|\[[A-Za-z]+\]", atom):
            raise NotExportable(f"the pre-tokeniser's pattern matches {atom!r} without regard to case")
        return self._table.character_class(unicode.matched_by(f"(?i:{atom})" if any_case else atom))

    def _take(self, syntax: str | re.Pattern[str]) -> re.Match[str] | None:
        match = re.compile(syntax).match(self._pattern, self._position)
        if match:
            self._position = match.end()
        return match

    def _refuse(self) -> NoReturn:
        place = self._pattern[self._position : self._position + 12]
        raise NotExportable(f"the pre-tokeniser's pattern has unsupported syntax at {place!r}")
