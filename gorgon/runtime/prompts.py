"""Checks a tokenised prompt against the model that is to read it."""

from collections.abc import Iterable, Mapping
from typing import Any

from gorgon.errors import GorgonError, PromptTooLong
from gorgon.runtime.images.base import PromptImage
from gorgon.runtime.text.chat_prompt import ChatPrompt
from gorgon.support.checks import check_number


def checked_prompt(prompt: Any, vocabulary: int, context: int, room: int) -> tuple[list[int], tuple[PromptImage, ...]]:
    """Returns the ids and the images, provided that the context has `room` for that many more tokens."""
    token_ids, images = (prompt.tokens, prompt.images) if isinstance(prompt, ChatPrompt) else (prompt, ())
    if not isinstance(token_ids, Iterable) or isinstance(token_ids, Mapping | bytes):
        raise GorgonError(f"the prompt is a {type(token_ids).__name__}; give text, token ids or a list of messages")
    tokens = checked_ids(list(token_ids), vocabulary, "a token id")
    if not tokens:
        raise GorgonError("the prompt is empty; give at least one token")
    if len(tokens) + room > context:
        raise PromptTooLong(
            f"the prompt has {len(tokens)} tokens and the context holds {context}"
            f"{', answer included' if room else ''}; shorten the prompt"
        )
    return tokens, images


def checked_ids(ids: list[Any], vocabulary: int, name: str) -> list[int]:
    """Returns the ids as ints. An error calls one of them `name`."""
    if all(type(token) is int and 0 <= token < vocabulary for token in ids):  # the usual case is much faster
        return ids
    return [check_number(name, token, int, 0, vocabulary - 1) for token in ids]
