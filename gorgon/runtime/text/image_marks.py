"""While a chat is fitted to its template, each content is one string, in which a mark stands for an image."""

import re
import secrets
from typing import Any

from gorgon.runtime.text.chat_template import Chat

_SECRET_BITS = 96  # too many for a message to guess
# Digits pass unchanged through tojson, trim and upper.
_SECRET = str(secrets.randbits(_SECRET_BITS) | 1 << _SECRET_BITS)
_NUMBER_DIGITS = 4

# The user's images keep their order, but fitting may sort a round's results, so their images are numbered.
USER_MARK = f"{_SECRET}0"
RESULT_MARK = re.compile(rf"{_SECRET}1(\d{{{_NUMBER_DIGITS}}})")


def result_mark(number: int) -> str:
    return f"{_SECRET}1{number:0{_NUMBER_DIGITS}d}"


def has_user_images(chat: Chat) -> bool:
    return any(USER_MARK in message["content"] for message in chat)


def with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Turns the marks of the user's images into the parts that templates look for."""
    content = message["content"]
    if message["role"] != "user":
        return message
    text = content if isinstance(content, str) else content[-1]["text"]
    if USER_MARK not in text:
        return message
    pieces = filter(None, re.split(f"({USER_MARK})", text))
    parts = [{"type": "image"} if piece == USER_MARK else {"type": "text", "text": piece} for piece in pieces]
    return {**message, "content": parts}
