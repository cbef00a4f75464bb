"""Runs the C code on a new table, and compares it with the Python engine."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from gorgon.errors import GorgonError
from gorgon.packaging.apps.text_export import samples
from gorgon.packaging.apps.text_export.native import NativeText
from gorgon.packaging.apps.text_export.source import TokenizerSource
from gorgon.packaging.apps.text_export.table import NotExportable
from gorgon.runtime.text.text_stream import TextStream
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.support.files import one_line

_TEXTS = 500
_CHATS = 100
_STREAMS = 100
_ATTEMPTS = 3


def verify(table: bytes, source: TokenizerSource) -> None:
    native = NativeText(table)
    tokenizer = source.tokenizer
    for name in ("size", "stop_ids", "generation_defaults"):
        if getattr(native, name) != getattr(tokenizer, name):
            raise NotExportable(f"its {name} would differ")
    added = [token["content"] for token in source.description["added_tokens"]]
    texts = samples.texts(_TEXTS, added)
    for text in [*texts, *(f"a {token} b{token}c" for token in added)]:
        if _outcome(native.encode, text) != tokenizer.encode(text):
            raise NotExportable(f"the ids of {one_line(ascii(text), 120)} would differ")
    _verify_streams(native, tokenizer, texts[:_STREAMS])
    if source.has_chat:
        # The few tokens that a template writes matter most, among what may be thousands.
        written = [token.content for _, token in source.control_tokens() if source.template_mentions(token.content)]
        for chat in samples.chats(_CHATS, added + written * (len(added) // 8)):
            _verify_chat(native, tokenizer, chat)


def expected_stream(
    tokenizer: Tokenizer, ids: Sequence[int], prompt: Sequence[int], stop: Sequence[str]
) -> list[tuple[str, bool]]:
    """Returns what `NativeText.stream` should, by the Python engine."""
    stream = TextStream(tokenizer, prompt, stop)
    return [*((stream.push(token_id), stream.stopped) for token_id in ids), (stream.finish(), stream.stopped)]


def expected_chat(tokenizer: Tokenizer, chat: Sequence[Mapping[str, str]]) -> list[int]:
    """Returns what `NativeText.encode_chat` should, by the Python engine."""
    return tokenizer.encode_rendered(tokenizer.render_as_given(chat))


def _verify_streams(native: NativeText, tokenizer: Tokenizer, texts: list[str]) -> None:
    generator = random.Random(0)
    for text in texts:
        ids = tokenizer.encode(text) + [generator.randrange(tokenizer.size + 2) for _ in range(8)]
        cut = generator.choice([0, generator.randrange(len(ids))])
        case = ids[cut:], ids[:cut], [text[-3:], "\n\n"]
        if native.stream(*case) != expected_stream(tokenizer, *case):
            raise NotExportable(f"the text of the ids {one_line(ids, 120)} would differ")


def _verify_chat(native: NativeText, tokenizer: Tokenizer, chat: list[dict[str, str]]) -> None:
    # A template may insert the time, which can move on between the two.
    for _ in range(_ATTEMPTS):
        expected = _outcome(partial(expected_chat, tokenizer), chat)
        actual = _outcome(native.encode_chat, chat)
        if actual == expected or (isinstance(actual, str) and isinstance(expected, str)):
            return
    if isinstance(actual, str):
        roles = ", ".join(message["role"] for message in chat)
        raise NotExportable(f"with the roles {roles}, {actual.rpartition(';')[0]}")
    raise NotExportable(f"the chat template's prompt for {one_line(ascii(chat), 160)} would differ")


def _outcome(encode: Callable[..., list[int]], argument: object) -> list[int] | str:
    """Returns the ids, or the reason for refusing."""
    try:
        return encode(argument)
    except GorgonError as error:
        return str(error)
