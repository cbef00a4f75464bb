"""Writes tools, calls and results into a chat's text, for a template that has no place for them.

`Tokenizer.render_chat` does the rest of fitting a chat to its template, which needs no call format.
"""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from gorgon.errors import GorgonError
from gorgon.protocol.tools.formats import ToolSupport
from gorgon.runtime.text.chat_images import ChatImages
from gorgon.runtime.text.chat_prompt import ChatPrompt
from gorgon.runtime.text.chat_template import Chat, check_messages
from gorgon.runtime.text.fitting.calls import decoded_arguments, name_results, result_as_text
from gorgon.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # the engine imports this module, and pydantic is slow to import
    from gorgon.protocol.request import Message, Tool

_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write exactly this, with its name and its arguments:
{example}
Its result comes back between <tool_response> and </tool_response>. If no function helps, answer in words."""


def template_input(
    tokenizer: Tokenizer,
    support: ToolSupport,
    messages: Sequence["Message"],
    tools: Sequence["Tool"],
    images: ChatImages,
) -> tuple[Chat, dict[str, Any]]:
    """Returns the messages and the variables for the template."""
    chat = check_messages(images.marked([_plain(message) for message in messages]))
    name_results(chat)
    if not support.writes_calls:
        chat = _with_calls_as_text(tokenizer, chat, support)
    if not tools:
        return chat, {}
    listed = [tool.model_dump(exclude_none=True) for tool in tools]
    completed = list(map(_completed, listed))
    if support.lists_tools and _can_list(tokenizer, completed):
        return chat, {"tools": completed}
    return _with_instructions(tokenizer, chat, listed, support), {}


def plain_prompt(tokenizer: Tokenizer, messages: Any, bound: bool) -> ChatPrompt:
    """Returns the prompt of a chat that comes without a request, with its calls as text if the template drops them."""
    images = ChatImages(tokenizer)
    chat = check_messages(images.marked(messages))
    if any("tool_calls" in message for message in chat) and not tokenizer.probe({}).accepts("user call result"):
        from gorgon.protocol.tools.support import tool_support  # which needs pydantic

        chat = _with_calls_as_text(tokenizer, chat, tool_support(tokenizer, []))
    return ChatPrompt(tokenizer, chat, {}, bound, images=images)


def _plain(message: "Message") -> dict[str, Any]:
    plain = {"role": "system" if message.role == "developer" else message.role, **(message.model_extra or {})}
    if message.content is not None:
        plain["content"] = message.content
    plain["tool_call_id"] = message.tool_call_id
    plain["tool_calls"] = [call.model_dump() for call in message.tool_calls]
    for call in plain["tool_calls"]:  # arguments are a JSON string on the wire, and an object to transformers
        call["function"]["arguments"] = decoded_arguments(call["function"]["arguments"])
    return plain


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    """Adds the fields that templates take for granted."""
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}


def _can_list(tokenizer: Tokenizer, tools: list[dict[str, Any]]) -> bool:
    """Whether the template renders these very tools. One that walks their schemas may know only the simplest."""
    try:
        tokenizer.render_chat([{"role": "user", "content": "Hello"}], tools=tools)
    except GorgonError:
        return False
    return True


def _with_calls_as_text(tokenizer: Tokenizer, chat: Chat, support: ToolSupport) -> Chat:
    """Writes calls into their turns' content, and results into the user's unless the template knows about tools."""
    for message in chat:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = [(function["name"], decoded_arguments(function["arguments"])) for function in functions]
            spelled = support.format.spell(calls, tokenizer.trusted)
            message["content"] = f"{message['content']}\n{spelled}" if message["content"] else spelled
    if support.lists_tools:
        return chat
    written: Chat = []
    for are_results, group in groupby(chat, key=lambda message: message["role"] == "tool"):
        run = list(group)
        written += [{"role": "user", "content": "\n".join(map(result_as_text, run))}] if are_results else run
    return written


def _with_instructions(tokenizer: Tokenizer, chat: Chat, tools: list[dict[str, Any]], support: ToolSupport) -> Chat:
    instructions = _INSTRUCTIONS.format(
        functions="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=support.format.spell([("function_name", {"argument_name": "value"})], tokenizer.trusted),
    )
    first, *rest = chat
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [{"role": "system", "content": instructions}, *chat]
