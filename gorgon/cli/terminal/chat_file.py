"""The file of `/save` and `/load`: JSON with a chat's messages in OpenAI's shape, and its request options."""

import json
import os
from pathlib import Path
from typing import Any

from gorgon.cli.terminal.conversation import Chat, Turn
from gorgon.errors import GorgonError
from gorgon.support.files import read_json, write_atomically

CHAT_FORMAT = "gorgon-chat"
CHAT_FORMAT_VERSION = 1


def save_chat(chat: Chat, path: Path) -> None:
    """Replaces only an earlier chat, so that a slip of the hand destroys no other file."""
    if os.path.exists(path) and not _holds_a_chat(path):  # noqa: PTH110 - this never raises, whatever the name
        raise GorgonError(f"{path} exists, and is no saved chat; choose another name")
    saved = {
        "format": CHAT_FORMAT,
        "format_version": CHAT_FORMAT_VERSION,
        "options": chat.options,
        "messages": chat.messages(),
    }
    text = json.dumps(saved, indent=2, ensure_ascii=False) + "\n"
    write_atomically(Path(os.path.realpath(path)), text.encode(errors="replace"), private=True)


def load_chat(path: Path) -> Chat:
    saved = read_json(path)
    if saved.get("format") != CHAT_FORMAT:
        raise GorgonError(f"{path} is no saved chat; give a file that /save wrote")
    if (version := saved.get("format_version")) != CHAT_FORMAT_VERSION:
        raise GorgonError(
            f"{path} has format version {version!r}, and this Gorgon reads {CHAT_FORMAT_VERSION}; upgrade Gorgon"
        )
    match saved:
        case {"messages": list(messages), "options": dict(options)}:
            return Chat(*_read_messages(messages, path), options)
    raise GorgonError(f"{path} lacks the list `messages` or the object `options`; correct the file")


def _holds_a_chat(path: Path) -> bool:
    try:
        return os.path.isfile(path) and read_json(path).get("format") == CHAT_FORMAT  # noqa: PTH113 - as above
    except GorgonError:
        return False


def _read_messages(messages: list[Any], path: Path) -> tuple[str | None, tuple[Turn, ...]]:
    """Returns the system message and the turns."""

    def content(index: int, role: str) -> str:
        match messages[index : index + 1]:
            case [{"role": found, "content": str(text)}] if found == role:
                return text
        raise GorgonError(f"{path}: message {index + 1} should be the {role}'s, with text as content; correct the file")

    def turn(index: int) -> Turn:
        match messages[index]:
            case {"role": "user", "content": [*parts, {"type": "text", "text": str(question)}]} if parts:
                images = tuple(_image_url(part, path) for part in parts)
                return Turn(question, content(index + 1, "assistant"), images)
        return Turn(content(index, "user"), content(index + 1, "assistant"))

    has_system = bool(messages) and isinstance(messages[0], dict) and messages[0].get("role") == "system"
    system = content(0, "system") if has_system else None
    questions = range(int(has_system), len(messages), 2)
    return system, tuple(map(turn, questions))


def _image_url(part: Any, path: Path) -> str:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return url
    raise GorgonError(f"{path}: only images may come before the text of a question; correct the file")
