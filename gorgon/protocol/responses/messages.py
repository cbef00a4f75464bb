"""Turns items into the messages of the inner request."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from gorgon.protocol.exchange import Json
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.request import Message
from gorgon.protocol.responses.items import (
    AdditionalTools,
    CallItem,
    CallOutput,
    CustomCall,
    FunctionCall,
    Image,
    Item,
    MessageItem,
    ReasoningItem,
    SearchCall,
    SearchOutput,
    Text,
)
from gorgon.protocol.responses.tools import CUSTOM_ARGUMENT, TOOL_SEARCH, Toolbox, function_name
from gorgon.runtime.text.chat_images import image_part


def chat_messages(instructions: str | None, items: Sequence[Item]) -> list[Message]:
    _check_outputs(items)
    chat: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    spoken = [item for item in items if not isinstance(item, AdditionalTools) and not is_unreadable(item)]
    for is_turn, run in groupby(spoken, _is_assistants):
        if is_turn:
            chat.append(_assistant_turn(list(run)))
        else:
            chat += _other_turns(run)
    if not chat:
        raise InvalidField("input", "input has no message; give text or a list of messages")
    return [Message.model_validate(message) for message in chat]


def is_unreadable(item: Item) -> bool:
    """Whether the item is a thought without text, such as one that only another server can decrypt."""
    return isinstance(item, ReasoningItem) and not item.thought()


def _check_outputs(items: Iterable[Item]) -> None:
    called: set[str | None] = {None}  # an output without a call id answers no call
    for item in items:
        if isinstance(item, CallItem):
            called.add(item.call_id)
        elif isinstance(item, CallOutput | SearchOutput) and item.call_id not in called:
            cause = f"no call comes before the output for the call_id {str(item.call_id)[:100]!r}"
            raise InvalidField("input", f"{cause}; send the call too, or give previous_response_id")


def _is_assistants(item: Item) -> bool:
    return isinstance(item, ReasoningItem | CallItem) or (isinstance(item, MessageItem) and item.role == "assistant")


def _assistant_turn(items: Sequence[Item]) -> Json:
    """Joins a thought, text and calls, which are separate items here, into the one turn that the model wrote."""
    parts = [part for item in items if isinstance(item, MessageItem) for part in item.content]
    thoughts = [item.thought() for item in items if isinstance(item, ReasoningItem)]
    return {
        "role": "assistant",
        "content": _content(parts),
        "reasoning_content": "\n\n".join(thoughts) or None,
        "tool_calls": list(_calls(items)),
    }


def _calls(items: Iterable[Item]) -> Iterator[Json]:
    for item in items:
        function: Json
        match item:
            case FunctionCall():
                function = {"name": function_name(item.name, item.namespace), "arguments": item.arguments}
            case CustomCall():
                arguments = {CUSTOM_ARGUMENT: item.input}
                function = {"name": function_name(item.name, item.namespace), "arguments": arguments}
            case SearchCall():
                function = {"name": TOOL_SEARCH, "arguments": item.arguments}
            case _:
                continue
        yield {"id": item.call_id, "function": function}


def _other_turns(items: Iterable[Item]) -> Iterator[Json]:
    for item in items:
        match item:
            case MessageItem():
                yield {"role": item.role, "content": _content(item.content)}
            case CallOutput():
                name = None if item.call_id else item.name  # or else the call has it, with its namespace
                yield {"role": "tool", "tool_call_id": item.call_id, "name": name, "content": _content(item.output)}
            case SearchOutput():  # the tools themselves join the prompt's list
                found = ", ".join(tool.function.name for tool in Toolbox((), item.tools).tools)
                yield {"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {found or 'none'}"}


def _content(parts: str | Sequence[Text | Image]) -> str | list[Any]:
    if isinstance(parts, str):
        return parts
    return [image_part(part.image_url) if isinstance(part, Image) else part.text for part in parts]
