"""Exports what comes before and after merging: added tokens, normalisers, pre-tokenisers and the post-processor."""

import enum
from collections.abc import Iterator
from typing import Any

import tokenizers

from gorgon.packaging.apps.text_export import patterns, unicode
from gorgon.packaging.apps.text_export.source import TokenizerSource
from gorgon.packaging.apps.text_export.table import (
    FIRST_ALIAS,
    MAX_CONTROLS,
    MAX_STAGES,
    NONE,
    NotExportable,
    Section,
    Table,
)
from gorgon.runtime.text.tokenizer import ids_around_text
from gorgon.support.byte_level import BYTE_OF_CHARACTER
from gorgon.support.prefix_patterns import longest_of

Stage = enum.IntEnum("Stage", "ADDED ADDED_NORMAL NFC REPLACE PREPEND SPLIT LONGEST", start=0)
Prepend = enum.IntFlag("Prepend", "UNLESS_PRESENT ONLY_AT_START IF_PRESENT")
SplitFlag = enum.IntFlag("SplitFlag", "JOIN_GAP_MATCH JOIN_MATCH_GAP JOIN_MATCHES DROP_GAPS DROP_MATCHES")
Added = enum.IntFlag("Added", "LSTRIP RSTRIP SINGLE_WORD SPECIAL ALIAS")

_BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# By behaviour, and whether matches and gaps change roles.
_SPLIT_FLAGS = {
    ("Isolated", False): SplitFlag(0),
    ("Isolated", True): SplitFlag(0),
    ("Contiguous", False): SplitFlag.JOIN_MATCHES,
    ("Contiguous", True): SplitFlag.JOIN_MATCHES,
    ("Removed", False): SplitFlag.DROP_MATCHES,
    ("Removed", True): SplitFlag.DROP_GAPS,
    ("MergedWithPrevious", False): SplitFlag.JOIN_GAP_MATCH,
    ("MergedWithPrevious", True): SplitFlag.JOIN_MATCH_GAP,
    ("MergedWithNext", False): SplitFlag.JOIN_MATCH_GAP,
    ("MergedWithNext", True): SplitFlag.JOIN_GAP_MATCH,
}
_STAND_IN = "\U0010fffd"  # for an alias, while it is normalised


def write_pipeline(table: Table, source: TokenizerSource) -> None:
    _write_added_tokens(table, source)
    if table.rows[Section.ADDED]:
        table.add(Section.STAGES, Stage.ADDED, 0, 0)
    for normalizer in _flatten(source.description["normalizer"], "normalizers"):
        _write_normalizer(table, normalizer)
    if table.rows[Section.ADDED_NORMAL]:
        table.add(Section.STAGES, Stage.ADDED_NORMAL, 0, 0)
    for index, pre_tokenizer in enumerate(_flatten(source.description["pre_tokenizer"], "pretokenizers")):
        if table.settings.byte_level and _takes_longest_words(pre_tokenizer, source):
            table.takes_longest_words = True
            table.add(Section.STAGES, Stage.LONGEST, 0, 0)
        else:
            _write_pre_tokenizer(table, pre_tokenizer, is_first=index == 0)
    if len(table.rows[Section.STAGES]) > MAX_STAGES:
        raise NotExportable(f"the tokenizer has more than {MAX_STAGES} steps")
    _write_post_processor(table, source)


def _flatten(part: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    if part is not None and part["type"] == "Sequence":
        for inner in part[key]:
            yield from _flatten(inner, key)
    elif part is not None:
        yield part


def _write_normalizer(table: Table, normalizer: dict[str, Any]) -> None:
    match normalizer:
        case {"type": "NFC"}:
            unicode.write_nfc(table)
            table.add(Section.STAGES, Stage.NFC, 0, 0)
        case {"type": "Prepend", "prepend": text}:
            table.add(Section.STAGES, Stage.PREPEND, table.string(text), 0)
        case {"type": "Replace", "pattern": {"String": old}, "content": new} if old and new:
            table.add(Section.STAGES, Stage.REPLACE, table.string(old), table.string(new))
        case {"type": "Replace", "pattern": {"Regex": "\\A▁"}, "content": "▁▁"}:  # from a tokenizer.model
            table.add(Section.STAGES, Stage.PREPEND, table.string("▁"), Prepend.IF_PRESENT)
        case {"type": "Replace"}:
            raise NotExportable("the tokenizer's Replace normaliser has a regular expression or empty text")
        case _:
            raise NotExportable(f"the tokenizer has the normaliser {normalizer['type']}")


def _takes_longest_words(step: dict[str, Any], source: TokenizerSource) -> bool:
    """Returns whether a step cuts text into the vocabulary's longest tokens, as the RWKV World tokenizer's does."""
    if step.get("behavior") != "Isolated" or not source.description["model"].get("ignore_merges"):
        return False
    tokens = source.ordinary_tokens
    return tokens.keys() >= BYTE_OF_CHARACTER.keys() and step.get("pattern") == {"Regex": longest_of(sorted(tokens))}


def _write_pre_tokenizer(table: Table, step: dict[str, Any], is_first: bool) -> None:
    if table.settings.byte_level:
        raise NotExportable(f"the tokenizer has the pre-tokeniser {step['type']} after ByteLevel")
    match step["type"]:
        case "ByteLevel":
            table.settings.byte_level = True
            if step["add_prefix_space"]:
                table.add(Section.STAGES, Stage.PREPEND, table.string(" "), Prepend.UNLESS_PRESENT)
            if step["use_regex"]:
                table.add(Section.STAGES, Stage.SPLIT, patterns.write_pattern(table, _BYTE_LEVEL_PATTERN), 0)
        case "Digits":
            pattern = patterns.write_sequence(table, [unicode.digits()], 1 if step["individual_digits"] else NONE)
            table.add(Section.STAGES, Stage.SPLIT, pattern, 0)
        case "Split":
            literal = step["pattern"].get("String")
            regex = step["pattern"].get("Regex", "")
            pattern = _write_literal(table, literal) if literal else patterns.write_pattern(table, regex)
            table.add(Section.STAGES, Stage.SPLIT, pattern, _SPLIT_FLAGS[step["behavior"], step["invert"]])
        case "Metaspace":
            _write_metaspace(table, step, is_first)
        case _:
            raise NotExportable(f"the tokenizer has the pre-tokeniser {step['type']}")


def _write_literal(table: Table, text: str) -> int:
    return patterns.write_sequence(table, [unicode.class_of(character) for character in text])


def _write_metaspace(table: Table, step: dict[str, Any], is_first: bool) -> None:
    space = step["replacement"]
    scheme = step["prepend_scheme"]
    if scheme == "first" and not is_first:
        raise NotExportable("the tokenizer has Metaspace with prepend_scheme 'first' after another pre-tokeniser")
    table.add(Section.STAGES, Stage.REPLACE, table.string(" "), table.string(space))
    if scheme != "never":
        flags = Prepend.UNLESS_PRESENT | (Prepend.ONLY_AT_START if scheme == "first" else 0)
        table.add(Section.STAGES, Stage.PREPEND, table.string(space), flags)
    if step["split"]:
        table.add(Section.STAGES, Stage.SPLIT, _write_literal(table, space), SplitFlag.JOIN_MATCH_GAP)


def _write_added_tokens(table: Table, source: TokenizerSource) -> None:
    normalizer = source.backend.normalizer
    rows: dict[bool, dict[bytes, tuple[int, int]]] = {False: {}, True: {}}

    def spelling(token: tokenizers.AddedToken, text: str) -> bytes:
        return (normalizer.normalize_str(text) if token.normalized and normalizer else text).encode()

    tokens = source.backend.get_added_tokens_decoder()
    for token_id, token in tokens.items():
        text = spelling(token, token.content)
        if text in rows[token.normalized]:
            raise NotExportable(f"two added tokens are both {text.decode()!r} once normalised")
        flags = _strip_flags(token) | Added.SINGLE_WORD * token.single_word | Added.SPECIAL * token.special
        rows[token.normalized][text] = token_id, flags
    controls = source.control_tokens()
    if len(controls) > MAX_CONTROLS:
        raise NotExportable(f"the tokenizer has more than {MAX_CONTROLS} special tokens")
    for row, (token_id, token) in enumerate(controls):
        text = spelling(token, _STAND_IN).replace(_STAND_IN.encode(), _alias(row))
        rows[token.normalized][text] = token_id, _strip_flags(token) | Added.ALIAS
        table.add(Section.CONTROLS, table.string(token.content), token_id)
    guarded = controls if source.has_chat else []  # without a chat, only stop strings need the control tokens
    for token_id, token in sorted(guarded, key=lambda control: control[0]):
        for piece in source.respelling(token_id, token.content) or [NONE]:
            table.add(Section.RESPELLINGS, token_id, piece)
    for normalized, section in ((False, Section.ADDED), (True, Section.ADDED_NORMAL)):
        table.add_by_text(section, ((text, *fields) for text, fields in rows[normalized].items()))
    if any(token.lstrip or token.rstrip or token.single_word for token in tokens.values()):
        spaces, word_characters = unicode.spaces_and_word_characters()
        table.settings.space_class = table.character_class(spaces)
        table.settings.word_class = table.character_class(word_characters)


def _strip_flags(token: tokenizers.AddedToken) -> int:
    return Added.LSTRIP * token.lstrip | Added.RSTRIP * token.rstrip


def _alias(row: int) -> bytes:
    """Returns a control token's alias: a character beyond Unicode, encoded in the manner of UTF-8."""
    code = FIRST_ALIAS + row
    continuations = [0x80 | ((code >> shift) & 0x3F) for shift in (12, 6, 0)]
    return bytes([0xF0 | (code >> 18), *continuations])


def _write_post_processor(table: Table, source: TokenizerSource) -> None:
    runs = ids_around_text(source.backend)
    if len(runs) != 2:
        raise NotExportable("the tokenizer's post-processor repeats or drops the text")
    before, after = runs
    table.add_column(Section.PREFIX_IDS, before)
    table.add_column(Section.SUFFIX_IDS, after)
    if max(before + after, default=0) >= source.tokenizer.size:
        raise NotExportable("the tokenizer's post-processor adds an id that is not in its vocabulary")
