"""JSON and its relatives, in which templates write values: Python's literals, or strings between two tokens."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gorgon.runtime.text.text_stream import unfinished

JSON_CONSTANTS = ("true", "false", "null")
PYTHON_CONSTANTS = ("True", "False", "None")
CONSTANTS = dict(zip(JSON_CONSTANTS + PYTHON_CONSTANTS, JSON_CONSTANTS * 2, strict=True))  # each one's JSON
ESCAPING_QUOTES = ('"', "'")  # between any others, a string is written as it is
BARE_KEY = r"[\w$@.+-]+"

_WORD = re.compile(r"[\w$@.+\x80-\U0010ffff-]+")  # to llguidance, \w also holds marks and newer letters
_UNESCAPED = {quote: re.compile(rf"[^\\{quote}]+") for quote in ESCAPING_QUOTES}
_ESCAPE = re.compile(r"\\(x..|[^x])", re.DOTALL)
_PUNCTUATION = {",": ", ", ":": ": "}


@dataclass(frozen=True)
class Notation:
    quote: str = '"'
    key_quote: str = '"'
    comma: str = ", "
    colon: str = ": "
    constants: tuple[str, ...] = JSON_CONSTANTS
    padding: str = ""  # a regular expression for the space around punctuation, where that is free
    ensure_ascii: bool = False  # as in `json.dumps`

    @property
    def is_json(self) -> bool:
        return (self.quote, self.key_quote, self.constants) == ('"', '"', JSON_CONSTANTS)

    def spell(self, value: Any) -> str:
        if isinstance(value, dict):
            members = (self.spell_key(key) + self.colon + self.spell(each) for key, each in value.items())
            return "{" + self.comma.join(members) + "}"
        if isinstance(value, list):
            return "[" + self.comma.join(map(self.spell, value)) + "]"
        if isinstance(value, str):
            return self._quoted(value, self.quote)
        text = json.dumps(value)
        return self.constants[JSON_CONSTANTS.index(text)] if text in JSON_CONSTANTS else text

    def spell_key(self, key: str) -> str:
        return key if not self.key_quote and _WORD.fullmatch(key) else self._quoted(key, self.key_quote or '"')

    def _quoted(self, text: str, quote: str) -> str:
        if quote == "'":
            return repr(text)
        return json.dumps(text, ensure_ascii=self.ensure_ascii) if quote == '"' else quote + text + quote


JSON = Notation()
PYTHON = Notation(quote="'", key_quote="'", constants=PYTHON_CONSTANTS)


def escaped(text: str) -> str:
    """Returns the text as a part of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


class ValueReader:
    """Turns one value into JSON as it arrives. Whatever the notation, it also takes JSON's and Python's spellings."""

    def __init__(self, notation: Notation) -> None:
        self.ended = False
        self._quotes = (notation.quote, *ESCAPING_QUOTES)
        self._quote = ""  # of the open string
        self._depth = 0

    def take(self, text: str) -> tuple[str, str]:
        """Returns the new JSON, and the part of `text` that is left unread."""
        written = []
        position = 0
        while position < len(text) and not self.ended:
            piece, end = self._in_string(text, position) if self._quote else self._outside(text, position)
            if end == position:
                break
            written.append(piece)
            position = end
            self.ended = bool(piece) and not (self._depth or self._quote)
        return "".join(written), text[position:]

    def _outside(self, text: str, start: int) -> tuple[str, int]:
        """Returns the JSON for the next lexeme and the lexeme's end, which is `start` while it is incomplete."""
        for quote in self._quotes:
            if text.startswith(quote, start):
                self._quote = quote
                return '"', start + len(quote)
            if quote.startswith(text[start : start + len(quote)]):
                return "", start
        if word := _WORD.match(text, start):
            if word.end() == len(text):
                return "", start
            is_key = self._depth and text[word.end()] == ":"
            return f'"{word[0]}"' if is_key else CONSTANTS.get(word[0], word[0]), word.end()
        character = text[start]
        self._depth += (character in "{[") - (character in "}]")
        return _PUNCTUATION.get(character, character.strip()), start + 1

    def _in_string(self, text: str, start: int) -> tuple[str, int]:
        quote = self._quote
        if text.startswith(quote, start):
            self._quote = ""
            return '"', start + len(quote)
        if quote not in ESCAPING_QUOTES:
            end = text.find(quote, start)
            end = max(unfinished(text, quote), start) if end < 0 else end
            return escaped(text[start:end]), end
        if run := _UNESCAPED[quote].match(text, start):
            return run[0] if quote == '"' else escaped(run[0]), run.end()
        if escape := _ESCAPE.match(text, start):
            return escape[0].replace("\\'", "'").replace("\\x", "\\u00"), escape.end()
        return "", start
