"""The RWKV World tokenizer in a GGUF, which spells each token's bytes as Python's `repr` does."""

import re
from typing import Any

from gorgon.checkpoints.gguf.tokenizer.fields import Fields
from gorgon.checkpoints.gguf.tokenizer.vocabulary import ADDED_KINDS, Kind, Vocabulary
from gorgon.checkpoints.text.world import describe_world_tokenizer

_ESCAPE = re.compile(rb"\\(?:x([0-9a-f]{2})|(.))")
_ESCAPED_LETTERS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def describe_world(fields: Fields, vocabulary: Vocabulary) -> dict[str, Any]:
    """The converter's padding is left out."""
    listed = list(enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True)))
    controls = {token_id: token for token_id, (token, kind) in listed if kind in ADDED_KINDS}
    try:
        tokens = {token_id: _unescaped(token) for token_id, (token, kind) in listed if kind != Kind.UNUSED}
        return describe_world_tokenizer(tokens, controls)
    except ValueError as error:
        raise fields.damaged(f"its vocabulary is unsound, since {error}") from error


def _unescaped(token: str) -> bytes:
    def byte(escape: re.Match[bytes]) -> bytes:
        digits, character = escape.groups()
        return bytes([int(digits, 16)]) if digits else _ESCAPED_LETTERS.get(character, character)

    return _ESCAPE.sub(byte, token.encode())
