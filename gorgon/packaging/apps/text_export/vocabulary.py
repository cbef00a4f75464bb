"""Exports the byte-pair model, each token's text, the stop and suppressed tokens, and the sampling defaults."""

import math
import struct
from bisect import bisect_left
from typing import Any

from gorgon.packaging.apps.text_export.source import TokenizerSource
from gorgon.packaging.apps.text_export.table import NONE, NotExportable, Section, Table
from gorgon.support.byte_level import BYTE_OF_CHARACTER

DEFAULT_NAMES = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MAX_TOKENS = 2**24


def write_vocabulary(table: Table, source: TokenizerSource) -> None:
    model = source.description["model"]
    tokenizer = source.tokenizer
    if model["type"] != "BPE":
        raise NotExportable(f"the tokenizer's model is {model['type']}, not BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[option]:
            raise NotExportable(f"the tokenizer's BPE model has {option}")
    if max([tokenizer.size - 1, *tokenizer.stop_ids]) >= _MAX_TOKENS:
        raise NotExportable(f"the model has token ids beyond {_MAX_TOKENS}")
    _write_alphabet(table, model)
    _write_merges(table, model, tokenizer.size)
    if model["ignore_merges"]:
        _write_words(table, source.ordinary_tokens if table.takes_longest_words else model["vocab"])
    for token_id in range(tokenizer.size):
        if tokenizer.has_text(token_id):
            later = tokenizer.token_bytes(token_id)
            first = tokenizer.token_bytes(token_id, first=True)
            table.add(Section.TOKENS, table.string(later), table.string(first))
        else:
            table.add(Section.TOKENS, NONE, NONE)
    table.add_column(Section.STOP_IDS, sorted(tokenizer.stop_ids))
    table.add_column(Section.SUPPRESSED_IDS, tokenizer.generation.suppressed_ids(tokenizer.size))
    defaults = [tokenizer.generation_defaults.get(name, math.nan) for name in DEFAULT_NAMES]
    table.add(Section.DEFAULTS, *struct.unpack("<10I", struct.pack("<5d", *defaults)))


def _write_alphabet(table: Table, model: dict[str, Any]) -> None:
    vocabulary = model["vocab"]
    if table.settings.byte_level:
        byte_tokens = sorted(BYTE_OF_CHARACTER, key=BYTE_OF_CHARACTER.__getitem__)
    else:
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
        table.rows[Section.CHARACTER_IDS] = sorted((ord(text), i) for text, i in vocabulary.items() if len(text) == 1)
    uses_bytes = table.settings.byte_level or model["byte_fallback"]
    byte_ids = [vocabulary.get(token, NONE) if uses_bytes else NONE for token in byte_tokens]
    table.add_column(Section.BYTE_IDS, byte_ids)
    if NONE not in byte_ids:
        return
    if table.settings.byte_level and model["byte_fallback"]:
        raise NotExportable("the tokenizer is byte-level, lacks some bytes, and has byte_fallback")
    if model["unk_token"] is not None:
        if model["unk_token"] not in vocabulary:
            raise NotExportable(f"the tokenizer's unk_token {model['unk_token']!r} is not in its vocabulary")
        table.settings.unknown_id = vocabulary[model["unk_token"]]
        table.settings.fuse_unknown = model["fuse_unk"]


def _write_merges(table: Table, model: dict[str, Any], size: int) -> None:
    ids = model["vocab"]
    merges = sorted((ids[a], ids[b], rank, ids[a + b]) for rank, (a, b) in enumerate(model["merges"]))
    lefts = [merge[0] for merge in merges]
    table.add_column(Section.MERGE_STARTS, (bisect_left(lefts, left) for left in range(size + 1)))
    table.rows[Section.MERGES] = [merge[1:] for merge in merges]


def _write_words(table: Table, vocabulary: dict[str, int]) -> None:
    if table.settings.byte_level:
        alphabet = set(BYTE_OF_CHARACTER)
        spellable = (text for text in vocabulary if alphabet.issuperset(text))
        words = [(bytes(map(BYTE_OF_CHARACTER.__getitem__, text)), vocabulary[text]) for text in spellable]
    else:
        words = [(text.encode(), token_id) for text, token_id in vocabulary.items()]
    table.add_by_text(Section.WORDS, words)
