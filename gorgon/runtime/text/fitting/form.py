"""The shape in which a template wants a message's fields."""

import json
from dataclasses import dataclass
from typing import Any

from gorgon.runtime.text.chat_template import Chat
from gorgon.runtime.text.past_thoughts import THOUGHT

THOUGHT_PART = "part"  # in place of a field's name: the thought is a part of the content


@dataclass(frozen=True)
class Form:
    """The default is the shape of `check_messages`."""

    roles_with_parts: frozenset[str] = frozenset()  # whose content is a list of parts
    null_beside_calls: bool = False  # or else a turn that only calls has "" as its content
    string_arguments: bool = False
    thought_field: str = THOUGHT

    def apply(self, chat: Chat) -> Chat:
        return [self._message(dict(message)) for message in chat]

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        text = message["content"]
        parts = [{"type": "text", "text": text}]
        if message["role"] in self.roles_with_parts:
            message["content"] = parts
        if "tool_calls" in message and self.null_beside_calls and not text:
            message["content"] = None
        if "tool_calls" in message and self.string_arguments:
            message["tool_calls"] = list(map(_with_string_arguments, message["tool_calls"]))
        if thought := message.get(THOUGHT):
            # transformers gives both of these names, and some templates read them only under a variable.
            message["thinking"] = thought
            if self.thought_field == THOUGHT_PART:
                message["content"] = [{"type": "thinking", "thinking": thought}, *parts]
            else:
                message[self.thought_field] = thought
        return message


def _with_string_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    if isinstance(function["arguments"], str):
        return call
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
