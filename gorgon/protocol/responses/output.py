"""Writes an answer as output items, and as the events that stream them."""

import json
import re
from collections.abc import Sequence
from typing import Any

from gorgon.protocol.exchange import Json
from gorgon.protocol.responses.items import (
    CustomCall,
    FunctionCall,
    MessageItem,
    ReasoningItem,
    SearchCall,
    Status,
    encode_thought,
)
from gorgon.protocol.responses.objects import new_id
from gorgon.protocol.responses.tools import Callee

_VALUE_START = re.compile(r'[^:]*:\s*"')
# The characters of a JSON string, up to its end, an unfinished escape, or a surrogate whose other half may follow.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB]..(?:\\(?:u.{0,3})?)?\Z).{4})*')


class Events:
    """Numbers a stream's events, and holds them until they are taken. Without a stream it drops them."""

    def __init__(self, streams: bool) -> None:
        self._streams = streams
        self._count = 0
        self._held: list[Json] = []

    def add(self, kind: str, /, **fields: Any) -> None:
        if self._streams:
            self._held.append({"type": kind, "sequence_number": self._count, **fields})
            self._count += 1

    def take(self) -> list[Json]:
        held = self._held
        self._held = []
        return held


class ItemWriter:
    """One output item, from the event that adds it to the one that says that it is done."""

    def __init__(self, events: Events, index: int, id_prefix: str, empty: Json) -> None:
        self._events = events
        self._index = index
        self._item = {"id": new_id(id_prefix), **empty, "status": "in_progress"}
        self._pieces: list[str] = []
        events.add("response.output_item.added", output_index=index, item=self._item)

    def write(self, text: str) -> None:
        self._pieces.append(text)

    def close(self, status: Status) -> Json:
        """Returns the whole item."""
        item = self._item | self._finish("".join(self._pieces)) | {"status": status}
        self._events.add("response.output_item.done", output_index=self._index, item=item)
        return item

    def _finish(self, text: str) -> Json:
        """Adds the events that end the item's content, and returns the fields that hold it."""
        raise NotImplementedError

    def _event(self, kind: str, **fields: Any) -> None:
        self._events.add(f"response.{kind}", item_id=self._item["id"], output_index=self._index, **fields)


class MessageWriter(ItemWriter):
    def __init__(self, events: Events, index: int) -> None:
        super().__init__(events, index, MessageItem.id_prefix, {"type": "message", "role": "assistant", "content": []})
        self._logprobs: list[Json] = []
        self._event("content_part.added", content_index=0, part=_output_text("", []))

    def write(self, text: str, logprobs: Sequence[Json] = ()) -> None:
        super().write(text)
        self._logprobs += logprobs
        self._event("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _finish(self, text: str) -> Json:
        part = _output_text(text, self._logprobs)
        self._event("output_text.done", content_index=0, text=text, logprobs=self._logprobs)
        self._event("content_part.done", content_index=0, part=part)
        return {"content": [part]}


class ThoughtWriter(ItemWriter):
    """Writes a thought as the item's content, or as its summary, which is all that some clients show."""

    def __init__(self, events: Events, index: int, as_summary: bool, encodes: bool) -> None:
        super().__init__(events, index, ReasoningItem.id_prefix, {"type": "reasoning", "summary": [], "content": []})
        self._encodes = encodes
        self._field = "summary" if as_summary else "content"
        self._part_type = "summary_text" if as_summary else "reasoning_text"
        self._part_event = "reasoning_summary_part" if as_summary else "content_part"
        self._text_event = "reasoning_summary_text" if as_summary else "reasoning_text"
        self._place = {f"{self._field}_index": 0}
        self._event(f"{self._part_event}.added", part={"type": self._part_type, "text": ""}, **self._place)

    def write(self, text: str) -> None:
        super().write(text)
        self._event(f"{self._text_event}.delta", delta=text, **self._place)

    def _finish(self, text: str) -> Json:
        part = {"type": self._part_type, "text": text}
        self._event(f"{self._text_event}.done", text=text, **self._place)
        self._event(f"{self._part_event}.done", part=part, **self._place)
        return {self._field: [part]} | ({"encrypted_content": encode_thought(text)} if self._encodes else {})


class FunctionCallWriter(ItemWriter):
    def __init__(self, events: Events, index: int, callee: Callee) -> None:
        super().__init__(events, index, FunctionCall.id_prefix, _call("function_call", callee) | {"arguments": ""})

    def write(self, text: str) -> None:
        super().write(text)
        self._event("function_call_arguments.delta", delta=text)

    def _finish(self, text: str) -> Json:
        self._event("function_call_arguments.done", arguments=text)
        return {"arguments": text}


class CustomCallWriter(ItemWriter):
    """Takes the JSON of a function's one argument, and writes the string in it."""

    def __init__(self, events: Events, index: int, callee: Callee) -> None:
        super().__init__(events, index, CustomCall.id_prefix, _call("custom_tool_call", callee) | {"input": ""})
        self._unread = ""
        self._in_value = False

    def write(self, text: str) -> None:
        self._unread += text
        if not self._in_value and (start := _VALUE_START.match(self._unread)):
            self._unread = self._unread[start.end() :]
            self._in_value = True
        if self._in_value and (whole := _WHOLE_CHARACTERS.match(self._unread)) and whole[0]:
            self._unread = self._unread[whole.end() :]
            decoded = json.loads(f'"{whole[0]}"').encode(errors="replace").decode()  # UTF-8 has no lone surrogates
            super().write(decoded)
            self._event("custom_tool_call_input.delta", delta=decoded)

    def _finish(self, text: str) -> Json:
        self._event("custom_tool_call_input.done", input=text)
        return {"input": text}


class SearchCallWriter(ItemWriter):
    """Its arguments are an object, for which the API has no deltas."""

    def __init__(self, events: Events, index: int, callee: Callee) -> None:
        empty = {"type": "tool_search_call", "call_id": new_id("call"), "execution": "client", "arguments": {}}
        super().__init__(events, index, SearchCall.id_prefix, empty)

    def close(self, status: Status) -> Json:
        if status != "completed":
            self._pieces = ["{}"]  # JSON that was cut short is no object
        return super().close(status)

    def _finish(self, text: str) -> Json:
        return {"arguments": json.loads(text)}


CALL_WRITERS = {"function": FunctionCallWriter, "custom": CustomCallWriter, "tool_search": SearchCallWriter}


def _output_text(text: str, logprobs: Sequence[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _call(kind: str, callee: Callee) -> Json:
    call = {"type": kind, "call_id": new_id("call"), "name": callee.name}
    return call | ({"namespace": callee.namespace} if callee.namespace else {})
