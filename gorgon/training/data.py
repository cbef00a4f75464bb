"""Reads the user's `--data` file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gorgon.errors import GorgonError
from gorgon.support.files import read_lines

Messages = list[dict[str, str]]

PROMPT_KEYS = ("prompt", "question", "instruction")
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}


@dataclass
class UserData:
    chats: list[Messages] = field(default_factory=list)
    documents: list[str] = field(default_factory=list)


def user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def read_data(path: Path) -> UserData:
    """Reads JSON Lines if the name or the first line says so, and otherwise text with one prompt per line."""
    lines, is_json = read_lines(path)
    if not lines:
        raise GorgonError(f"{path} is empty; put one prompt or one JSON object on each line")
    if not is_json:
        return UserData([[user(line)] for _, line in lines])
    data = UserData()
    for number, line in lines:
        try:
            _add(data, json.loads(line))
        except json.JSONDecodeError as error:
            raise GorgonError(f"{path} line {number} is not JSON ({error.msg}); put one object on each line") from None
        except RecursionError:
            raise GorgonError(f"{path} line {number} is nested too deeply; put one object on each line") from None
        except ValueError as error:
            raise GorgonError(f"{path} line {number}: {error}") from None
    return data


def _add(data: UserData, record: Any) -> None:
    if not isinstance(record, dict):
        record = {"messages" if isinstance(record, list) else "prompt": record}
    if (messages := record.get("messages", record.get("conversations"))) is not None:
        data.chats.append(_chat(messages))
    elif key := next((key for key in PROMPT_KEYS if key in record), None):
        parts = [record[key], record["input"]] if record.get("input") else [record[key]]
        data.chats.append([user("\n\n".join(map(_text, parts)))])
    elif isinstance(record.get("turns"), list) and record["turns"]:
        data.chats.append([user(_text(record["turns"][0]))])
    elif "text" in record:
        data.documents.append(_text(record["text"]))
    else:
        raise ValueError('no prompt found; give the object a "prompt", "messages" or "text" field')


def _chat(messages: Any) -> Messages:
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise ValueError('the messages are no list of objects; write [{"role": ..., "content": ...}]')
    chat = []
    for message in messages:
        role = str(message.get("role", message.get("from")))
        if role not in ROLES:
            raise ValueError(f"the role {role!r} is unknown; use system, user, assistant or tool")
        chat.append({"role": ROLES[role], "content": _text(message.get("content", message.get("value")))})
    if not any(message["role"] == "user" for message in chat):
        raise ValueError("the chat has no user message; add one")
    return chat


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        value = "".join(_text(part["text"]) for part in value)
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"found {json.dumps(value)[:40]} where text belongs; give a string that is not empty")
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return value.encode(errors="replace").decode()
