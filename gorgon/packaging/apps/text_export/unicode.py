"""Unicode data, found by running `tokenizers` on every character.

Its regular expressions, normalisers and Rust's own tables each follow a different version of Unicode, and none need
be Python's.
"""

from collections.abc import Iterable
from functools import cache, cmp_to_key
from itertools import pairwise

import numpy as np
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from gorgon.packaging.apps.text_export.table import CharacterClass, Section, Table

_END = 0x110000
# The marks of the lowest and the highest combining class.
_LOWEST_MARK = "\u0334"
_HIGHEST_MARK = "\u0345"


def class_of(characters: Iterable[str]) -> CharacterClass:
    members = np.zeros(_END + 1, bool)
    members[_codes("".join(characters))] = True
    return _boundaries(members)


@cache
def matched_by(atom: str) -> CharacterClass:
    """Returns the characters that an expression for one character matches in a Split pattern."""
    others = decoders.Replace(Regex(f"(?:{atom}){{1,1000}}"), "").decode([_every_character()])
    members = np.zeros(_END + 1, bool)
    members[_codes(_every_character())] = True
    members[_codes(others)] = False
    return _boundaries(members)


@cache
def digits() -> CharacterClass:
    """Returns the characters that the Digits pre-tokeniser isolates."""
    runs = _pieces(pre_tokenizers.Digits(individual_digits=False), _planes_in_use())
    return class_of(runs[1::2])  # the first character, NUL, is not a digit


@cache
def spaces_and_word_characters() -> tuple[CharacterClass, CharacterClass]:
    """Returns the characters that added tokens strip, and those that they take for part of a word."""
    splitter = pre_tokenizers.Whitespace()  # the same engine's \w+|[^\w\s]+
    runs = _pieces(splitter, _planes_in_use())
    words = (run for run in runs if len(_pieces(splitter, "a" + run[0])) == 1)
    return class_of(set(_planes_in_use()).difference(*runs)), class_of(words)


@cache
def python_spaces() -> CharacterClass:
    """Returns the characters that a chat template trims."""
    return class_of(filter(str.isspace, _planes_in_use()))


def write_nfc(table: Table) -> None:
    decompositions, ranks, compositions = _nfc_data()
    table.rows[Section.DECOMPOSITIONS] = [(ord(whole), table.string(parts)) for whole, parts in decompositions.items()]
    table.rows[Section.COMBINING] = sorted((ord(mark), rank) for mark, rank in ranks.items())
    table.rows[Section.COMPOSITIONS] = sorted(tuple(map(ord, triple)) for triple in compositions)


@cache
def _nfc_data() -> tuple[dict[str, str], dict[str, int], list[str]]:
    """Returns the characters' decompositions, the marks' ranks, and each composing pair with its composite."""
    nfd = normalizers.NFD()
    nfc = normalizers.NFC()
    characters = _planes_in_use()[0x80:]
    parts = dict(zip(characters, _normalize_each(nfd, characters), strict=True))
    decompositions = {whole: text for whole, text in parts.items() if text != whole}
    composed = _normalize_each(nfc, decompositions)
    composites = [whole for whole, result in zip(decompositions, composed, strict=True) if result == whole]
    firsts = _normalize_each(nfc, (parts[whole][:-1] for whole in composites))
    compositions = [first + parts[whole][-1] + whole for first, whole in zip(firsts, composites, strict=True)]
    return decompositions, _rank_marks([whole for whole in characters if whole not in decompositions]), compositions


def _rank_marks(characters: list[str]) -> dict[str, int]:
    nfd = normalizers.NFD()
    # Only a starter between these two marks keeps them from changing places.
    ordered = _normalize_each(nfd, (_HIGHEST_MARK + character + _LOWEST_MARK for character in characters))
    marks = [character for character, text in zip(characters, ordered, strict=True) if text[0] != _HIGHEST_MARK]

    def goes_after(left: str, right: str) -> bool:
        return nfd.normalize_str(left + right) != left + right

    def compare(left: str, right: str) -> int:
        return goes_after(left, right) - goes_after(right, left)

    marks.sort(key=cmp_to_key(compare))
    ranks = {marks[0]: 1}
    for previous, mark in pairwise(marks):
        ranks[mark] = ranks[previous] + goes_after(mark, previous)
    return ranks


def _normalize_each(normalizer: normalizers.Normalizer, texts: Iterable[str]) -> list[str]:
    return normalizer.normalize_str("\n".join(texts)).split("\n")


def _pieces(splitter: pre_tokenizers.PreTokenizer, text: str) -> list[str]:
    return [piece for piece, _ in splitter.pre_tokenize_str(text)]


@cache
def _every_character() -> str:
    return _characters((0, 0xD800), (0xE000, _END))


@cache
def _planes_in_use() -> str:
    """Leaves out the planes that are empty or private, whose characters have no properties."""
    return _characters((0, 0xD800), (0xE000, 0x40000), (0xE0000, 0xE1000))


def _characters(*ranges: tuple[int, int]) -> str:
    return b"".join(np.arange(*bounds, dtype="<u4").tobytes() for bounds in ranges).decode("utf-32-le")


def _codes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")


def _boundaries(members: np.ndarray) -> CharacterClass:
    return tuple(np.flatnonzero(np.diff(members, prepend=False)).tolist())
