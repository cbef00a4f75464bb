"""Describes a GGUF's tokenizer as tokenizer.json does, with only such steps as the embedded runtime has too."""

import logging
from collections.abc import Collection
from typing import Any

from gorgon.checkpoints.gguf.header import quoted
from gorgon.checkpoints.gguf.tokenizer.fields import Fields
from gorgon.checkpoints.gguf.tokenizer.splits import SPLITS, Splits
from gorgon.checkpoints.gguf.tokenizer.vocabulary import (
    ADDED_KINDS,
    SENTENCEPIECE,
    SPACE,
    SPECIAL_KINDS,
    WORLD,
    Kind,
    Vocabulary,
)
from gorgon.checkpoints.gguf.tokenizer.world import describe_world
from gorgon.errors import GorgonError
from gorgon.support.byte_level import BYTE_LEVEL_STEP

_PHI3_NAMES = ("phi-3", "phi3")
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")

_logger = logging.getLogger(__name__)


def describe_tokenizer(fields: Fields, vocabulary: Vocabulary) -> dict[str, Any]:
    if vocabulary.model == WORLD:
        return describe_world(fields, vocabulary) | {"post_processor": _post_processor(fields, vocabulary, Splits(()))}
    is_sentencepiece = vocabulary.model == SENTENCEPIECE
    splits = Splits((), adds_bos=True, byte_level=False) if is_sentencepiece else _find_splits(fields, vocabulary)
    space_prefix = is_sentencepiece and fields.value("tokenizer.ggml.add_space_prefix", bool, True)
    tokens = vocabulary.tokens if splits.byte_level or space_prefix else _respell_spaces(vocabulary)
    # The original tokenizer's layout is restored, since drafters know their model's tokenizer by it: the converter's
    # padding is left out, and the added tokens at the end are not in the BPE model.
    size = _count_without_last(vocabulary, len(tokens), (Kind.UNUSED,), kept=vocabulary.named_ids.values())
    unknown_id = None if splits.byte_level else vocabulary.named_ids.get("unk")
    model_size = _count_without_last(vocabulary, size, ADDED_KINDS, kept=[unknown_id])
    ids = {token: token_id for token_id, token in enumerate(tokens[:model_size])}
    model = {
        "type": "BPE",
        "unk_token": None if unknown_id is None else tokens[unknown_id],
        "fuse_unk": not splits.byte_level,
        "byte_fallback": not splits.byte_level,
        "ignore_merges": splits.whole_words,
        "vocab": ids,
        "merges": _merges_by_score(vocabulary, ids) if is_sentencepiece else _listed_merges(fields, ids),
    }
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(fields, vocabulary, tokens[:size]),
        **_steps(splits, space_prefix),
        "post_processor": _post_processor(fields, vocabulary, splits),
        "model": model,
    }


def _find_splits(fields: Fields, vocabulary: Vocabulary) -> Splits:
    name = "gemma4" if vocabulary.model == "gemma4" else fields.value("tokenizer.ggml.pre", str)
    if not name:
        _logger.warning(
            "%s does not name its pre-tokenizer (tokenizer.ggml.pre), so text is split by llama.cpp's default rule, "
            "which may make answers worse; convert the model again",
            fields.path,
        )
        name = "default"
    if name not in SPLITS:
        raise GorgonError(
            f"{fields.path} has the pre-tokenizer {quoted(name)} (tokenizer.ggml.pre), which Gorgon does "
            "not know; upgrade Gorgon, or use the model's Hugging Face checkpoint"
        )
    return SPLITS[name]


def _respell_spaces(vocabulary: Vocabulary) -> list[str]:
    """Returns the tokens with SentencePiece's spaces, which the converter replaces in user-defined ones."""
    tokens = list(vocabulary.tokens)
    for token_id, token in enumerate(tokens):
        has_spaces = vocabulary.kinds[token_id] == Kind.USER_DEFINED and SPACE not in token and " " in token
        if has_spaces and (original := token.replace(" ", SPACE)) not in vocabulary.ids:
            tokens[token_id] = original
    return tokens


def _count_without_last(
    vocabulary: Vocabulary, count: int, kinds: tuple[Kind, ...], kept: Collection[int | None]
) -> int:
    """Returns how many of the first `count` tokens remain once those of `kinds` are taken off their end."""
    while count and vocabulary.kinds[count - 1] in kinds and count - 1 not in kept:
        count -= 1
    return count


def _listed_merges(fields: Fields, ids: dict[str, int]) -> list[tuple[str, str]]:
    if "tokenizer.ggml.merges" not in fields.metadata:
        raise fields.damaged("tokenizer.ggml.merges is missing")
    merges: dict[tuple[str, str], None] = {}  # of two equal merges, the first counts
    for merge in fields.array("tokenizer.ggml.merges", str):
        gap = merge.find(" ", 1)
        left, right = merge[:gap], merge[gap + 1 :]
        if gap > 0 and left in ids and right in ids and left + right in ids:
            merges[left, right] = None
    return list(merges)


def _merges_by_score(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token of the highest score."""
    lengths = sorted({len(token) for token in ids})  # so that one huge token does not take quadratic time
    merges = [
        (token[:cut], token[cut:])
        for token, token_id in ids.items()
        if vocabulary.kinds[token_id] == Kind.NORMAL
        for cut in lengths[: len(token) - 1]
        if token[cut:] in ids and token[:cut] in ids
    ]
    # Among equal scores, as runs of spaces have, it takes the leftmost pair, which so grows longest.
    return sorted(merges, key=lambda pair: (-vocabulary.scores[ids[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))


def _added_tokens(fields: Fields, vocabulary: Vocabulary, tokens: list[str]) -> list[dict[str, Any]]:
    # The file does not say which tokens swallow the spaces after them, so llama.cpp goes by the model's name.
    is_phi3 = any(name in fields.value("general.name", str, "").lower() for name in _PHI3_NAMES)
    return [
        {
            "id": token_id,
            "content": token,
            "single_word": False,
            "lstrip": False,
            "rstrip": is_phi3 and token not in _PHI3_UNSTRIPPED,
            "normalized": token != vocabulary.tokens[token_id],
            "special": vocabulary.kinds[token_id] in SPECIAL_KINDS,
        }
        for token_id, token in enumerate(tokens)
        if vocabulary.kinds[token_id] in ADDED_KINDS
    ]


def _steps(splits: Splits, space_prefix: bool) -> dict[str, Any]:
    """Returns the normaliser, the pre-tokeniser and the decoder."""
    cuts = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splits.patterns
    ]
    if splits.byte_level:
        return {
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, BYTE_LEVEL_STEP]},
            "decoder": BYTE_LEVEL_STEP,
        }
    normalizers: list[Any] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if space_prefix:
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": cuts} if cuts else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _post_processor(fields: Fields, vocabulary: Vocabulary, splits: Splits) -> dict[str, Any] | None:
    """Returns the step that puts BOS before raw text and EOS after it, if the model wants either."""
    wanted = {
        # The first Gemma 4 files say otherwise by mistake.
        "bos": fields.value("tokenizer.ggml.add_bos_token", bool, splits.adds_bos) or vocabulary.model == "gemma4",
        "eos": fields.value("tokenizer.ggml.add_eos_token", bool, False),
    }
    ids = {role: token_id for role, token_id in vocabulary.named_ids.items() if wanted.get(role)}
    if not ids:
        return None

    def template(text: str) -> list[dict[str, Any]]:
        parts = [part for part in ("bos", text, "eos") if part == text or part in ids]
        return [{"Sequence" if part == text else "SpecialToken": {"id": part, "type_id": 0}} for part in parts]

    specials = {role: {"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]} for role, i in ids.items()}
    pair = template("A") + template("B")
    return {"type": "TemplateProcessing", "single": template("A"), "pair": pair, "special_tokens": specials}
