"""Turns a request's messages and tools into what the model's chat template can render."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from gorgon.protocol.request import Message, PastToolCall, Tool
from gorgon.protocol.tools.formats import ToolSupport
from gorgon.runtime.text.chat_template import check_messages
from gorgon.runtime.text.tokenizer import Tokenizer

_Messages = list[dict[str, Any]]

_ID_LENGTH = 9
_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write exactly this, with its name and its arguments:
{example}
Its result comes back between <tool_response> and </tool_response>. If no function helps, answer in words."""


def template_input(
    tokenizer: Tokenizer, support: ToolSupport, messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[_Messages, dict[str, Any]]:
    """Returns the messages and the variables for the template."""
    chat = check_messages([_plain(message) for message in messages])
    variables = {}
    _name_results(chat)
    if not support.writes_calls:
        chat = _with_calls_as_text(tokenizer, chat, support)
    elif support.format.separator is None:
        chat = _with_one_call_per_turn(chat)
    elif support.format.tags:
        _drop_broken_arguments(chat)
    listed = [tool.model_dump(exclude_none=True) for tool in tools]
    if listed and support.lists_tools:
        for tool in listed:  # templates take these for granted
            tool["function"].setdefault("description", "")
            tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
        variables["tools"] = listed
    elif listed:
        chat = _with_instructions(tokenizer, chat, listed, support)
    if not support.has_system_role:
        chat = _without_system_turn(chat)
    return chat, variables


def _plain(message: Message) -> dict[str, Any]:
    plain = {"role": "system" if message.role == "developer" else message.role, **(message.model_extra or {})}
    if message.content is not None:
        plain["content"] = message.content
    if message.tool_calls:
        plain["tool_calls"] = [_plain_call(call) for call in message.tool_calls]
    if message.tool_call_id is not None:
        plain["tool_call_id"] = _short_id(message.tool_call_id)
    return plain


def _plain_call(call: PastToolCall) -> dict[str, Any]:
    """Returns a call with its arguments decoded.

    They are a JSON string on the wire, but templates encode them themselves.
    """
    arguments = call.function.arguments
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            pass  # such as a call that max_tokens cut short; the model is shown the string
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def _short_id(call_id: str) -> str:
    """Returns the id as nine letters or digits, on which Mistral's templates insist."""
    fits = len(call_id) == _ID_LENGTH and call_id.isalnum()
    return call_id if fits else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _name_results(chat: _Messages) -> None:
    """Gives each tool's result the name of the function whose call it answers."""
    names: dict[str, str] = {}
    for message in chat:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])


def _drop_broken_arguments(chat: _Messages) -> None:
    """Empties the arguments of a call that was cut short, on which a template with a tag per argument fails."""
    for message in chat:
        for call in message.get("tool_calls", ()):
            if not isinstance(call["function"]["arguments"], dict):
                call["function"]["arguments"] = {}


def _with_calls_as_text(tokenizer: Tokenizer, chat: _Messages, support: ToolSupport) -> _Messages:
    """Writes calls and their results into the messages' content, for a template that does not."""
    written: _Messages = []
    after_result = False
    for message in chat:
        role = message["role"]
        content = message["content"]
        if "tool_calls" in message:
            calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
            spelled = support.format.spell(calls, tokenizer.trusted)
            written.append({"role": role, "content": f"{content}\n{spelled}" if content else spelled})
        elif support.lists_tools or not (role == "tool" or (role == "user" and after_result)):
            written.append(message)
        else:
            text = f"<tool_response>\n{content}\n</tool_response>" if role == "tool" else content
            # One turn for them all, as some templates want the user and the assistant to alternate.
            earlier = written.pop()["content"] + "\n" if after_result else ""
            written.append({"role": "user", "content": earlier + text})
        after_result = role == "tool"
    return written


def _with_one_call_per_turn(chat: _Messages) -> _Messages:
    """Puts each of several calls before its own result."""
    ordered: _Messages = []
    unanswered: _Messages = []
    for message in chat:
        if message["role"] != "tool":
            ordered += unanswered
            unanswered = []
        if len(calls := message.get("tool_calls", ())) > 1:
            unanswered = [{**message, "tool_calls": [call]} for call in calls]
            continue
        if unanswered:
            ids = [turn["tool_calls"][0]["id"] for turn in unanswered]
            answered = message.get("tool_call_id")
            ordered.append(unanswered.pop(ids.index(answered) if answered in ids else 0))
        ordered.append(message)
    return ordered + unanswered


def _with_instructions(
    tokenizer: Tokenizer, chat: _Messages, tools: list[dict[str, Any]], support: ToolSupport
) -> _Messages:
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=support.format.spell([("function_name", {"argument_name": "value"})], tokenizer.trusted),
    )
    first, *rest = chat
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *chat]


def _without_system_turn(chat: _Messages) -> _Messages:
    """Moves the system message into the first question, for templates that refuse one, as Gemma 2's does."""
    match chat:
        case [{"role": "system", "content": system}, {"role": "user"} as question, *rest]:
            return [{**question, "content": f"{system}\n\n{question['content']}"}, *rest]
    return chat
