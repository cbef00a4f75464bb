"""Lark expressions for a template's own text, in which special tokens stand by their ids."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from gorgon.protocol.tools.formats import NAME, PATTERNS, PLACEHOLDER, STRAY
from gorgon.protocol.tools.json_rules import quoted
from gorgon.runtime.text.tokenizer import Tokenizer

ANY = "/(?s:.*)/"


@dataclass(frozen=True)
class Literals:
    """Holds the added tokens that occur in the text to be spelled, as (text, id) pairs."""

    special: tuple[tuple[str, int], ...]
    ordinary: tuple[tuple[str, int], ...]

    @classmethod
    def within(cls, tokenizer: Tokenizer, texts: Iterable[str]) -> "Literals":
        sample = "\0".join(texts)
        found = [(text, token) for token, text in sorted(tokenizer.added_tokens.items()) if text and text in sample]
        return cls(
            special=tuple((text, token) for text, token in found if not tokenizer.has_text(token)),
            ordinary=tuple((text, token) for text, token in found if tokenizer.has_text(token) and text[0] in "<["),
        )

    def exactly(self, text: str, name: str = "") -> str:
        """Returns the expression for a text with placeholders.

        Each character is a lexeme. The lexer is greedy and never steps back, so of two longer lexemes that start
        alike, it could pass the end of the one that was meant.
        """
        lexemes = []
        for part in PLACEHOLDER.split(text.replace(NAME, name)):
            if part in PATTERNS:
                lexemes.append(f"/{PATTERNS[part]}/")
            elif part == STRAY:
                lexemes.append("stray?")
            else:
                for piece in self._any_token.split(part):
                    lexemes += [f"<[{self._ids[piece]}]>"] if piece in self._ids else map(quoted, piece)
        return " ".join(lexemes) or '""'

    def until(self, rule: str, text: str, ends: Collection[str], once: bool = False) -> list[str]:
        """Defines `rule` as the terminal `text` and then one of the ends, with its special tokens spelled out or not.

        A reader takes the first end that it finds, and so does a lazy lexeme where `text` matches anything. Where it
        may not match as early as that, `once` keeps ends out of it.
        """
        spelled = either(map(quoted, ends))
        if once:
            text = f"(({text}) & ~({ANY} {spelled} {ANY}))"
        rules = [f"{rule}_spelled[lazy]: ({text}) {spelled}"]
        ways = [f"{rule}_spelled"]
        for number, end in enumerate(ends):
            if token := self._special_token.search(end):
                terminal = f"{rule}_{number}".upper()
                rules.append(f"{terminal}: ({text}) {quoted(end[: token.start()])}")
                ways.append(f"{terminal} {self.exactly(end[token.start() :])}")
        return [f"{rule}: {' | '.join(ways)}", *rules]

    def special_in(self, texts: Iterable[str]) -> set[int]:
        return {self._ids[token] for text in texts for token in self._special_token.findall(text)}

    @cached_property
    def _ids(self) -> dict[str, int]:
        return dict(self.special + self.ordinary)

    @cached_property
    def _any_token(self) -> re.Pattern[str]:
        return _finder(self._ids)

    @cached_property
    def _special_token(self) -> re.Pattern[str]:
        return _finder(dict(self.special))


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(expressions))})"


def _finder(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")  # the latter matches nothing
