"""The tokenizers of encoders in a GGUF: BERT's WordPiece, XLM-RoBERTa's Unigram, and RoBERTa's pairs."""

import base64
import json
from typing import Any

from gorgon.checkpoints.gguf.tokenizer.fields import Fields
from gorgon.checkpoints.gguf.tokenizer.pipeline import describe_tokenizer
from gorgon.checkpoints.gguf.tokenizer.vocabulary import (
    ADDED_KINDS,
    SPACE,
    SPECIAL_KINDS,
    UNIGRAM,
    WORDPIECE,
    Vocabulary,
)

_CONTINUATION = "##"
_RERANK_FIELDS = {"{query}": "query", "{document}": "document"}


def describe_encoder_tokenizer(fields: Fields, vocabulary: Vocabulary) -> dict[str, Any]:
    if vocabulary.model == WORDPIECE:
        return _wordpiece(fields, vocabulary)
    described = _unigram(fields, vocabulary) if vocabulary.model == UNIGRAM else describe_tokenizer(fields, vocabulary)
    ends = _ends(fields, vocabulary, vocabulary.tokens, "<s>", "</s>")
    processor = {"type": "RobertaProcessing", **ends, "trim_offsets": False, "add_prefix_space": False}
    return described | {"post_processor": processor}


def rerank_template(source: str) -> str:
    """Turns llama.cpp's text with {query} and {document} into a chat template for messages in those roles."""
    expression = json.dumps(source, ensure_ascii=False)
    for field, role in _RERANK_FIELDS.items():
        content = f"(messages | selectattr('role', 'eq', '{role}') | first).content"
        expression = expression.replace(field, f'" ~ {content} ~ "')
    return f"{{{{ {expression} }}}}"


def _wordpiece(fields: Fields, vocabulary: Vocabulary) -> dict[str, Any]:
    def respelled(token: str, kind: int) -> str:
        """The converter marks the starts of words in place of their continuations. Older ones skipped [TOKENS]."""
        is_whole = kind in SPECIAL_KINDS or (token.startswith("[") and token.endswith("]"))
        return token.removeprefix(SPACE) if is_whole or token.startswith(SPACE) else _CONTINUATION + token

    tokens = list(map(respelled, vocabulary.tokens, vocabulary.kinds))
    lowercase = fields.value("tokenizer.ggml.normalizer.lowercase", bool, True)
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": fields.value("tokenizer.ggml.normalizer.strip_accents", bool, lowercase),
        "lowercase": lowercase,
    }
    model = {
        "type": "WordPiece",
        "unk_token": tokens[_token_id(fields, vocabulary, "unk", "[UNK]")],
        "continuing_subword_prefix": _CONTINUATION,
        "max_input_chars_per_word": 100,
        "vocab": {token: token_id for token_id, token in enumerate(tokens)},
    }
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary, tokens),
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", **_ends(fields, vocabulary, tokens, "[CLS]", "[SEP]")},
        "decoder": {"type": "WordPiece", "prefix": _CONTINUATION, "cleanup": True},
        "model": model,
    }


def _unigram(fields: Fields, vocabulary: Vocabulary) -> dict[str, Any]:
    charsmap = bytes(value & 0xFF for value in fields.array("tokenizer.ggml.precompiled_charsmap", int))
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    # transformers splits at runs of spaces and marks every word, whatever the SentencePiece model says.
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True}
    model = {
        "type": "Unigram",
        "unk_id": _token_id(fields, vocabulary, "unk", "<unk>"),
        "vocab": list(zip(vocabulary.tokens, vocabulary.scores, strict=True)),
    }
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(vocabulary, vocabulary.tokens),
        "normalizer": normalizer if charsmap else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "decoder": metaspace,
        "model": model,
    }


def _added_tokens(vocabulary: Vocabulary, tokens: list[str]) -> list[dict[str, Any]]:
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    return [
        {"id": i, "content": token, **flags, "normalized": kind not in SPECIAL_KINDS, "special": kind in SPECIAL_KINDS}
        for i, (token, kind) in enumerate(zip(tokens, vocabulary.kinds, strict=True))
        if kind in ADDED_KINDS
    ]


def _ends(fields: Fields, vocabulary: Vocabulary, tokens: list[str], opening: str, closing: str) -> dict[str, Any]:
    """Returns the tokens before and after a text, given their usual spellings."""
    ids = {"cls": _token_id(fields, vocabulary, "bos", opening), "sep": _token_id(fields, vocabulary, "sep", closing)}
    return {role: [tokens[token_id], token_id] for role, token_id in ids.items()}


def _token_id(fields: Fields, vocabulary: Vocabulary, role: str, spelling: str) -> int:
    """The spelling comes first, since converters have often copied ids that a config only had by default."""
    token_id = vocabulary.ids.get(spelling, vocabulary.named_ids.get(role))
    if token_id is None:
        raise fields.damaged(f"its vocabulary has no {spelling}")
    return token_id
