"""How model families write tool calls, and which way a chat template knows."""

import json
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gorgon.errors import GorgonError
from gorgon.protocol.request import Tool
from gorgon.protocol.tools.parameters import parameters_of, spell_parameters
from gorgon.runtime.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as: marker, opening, call, separator, call, ..., closing.

    A call is: before_name, the name, before_arguments, a JSON object or `tags`, after_arguments.
    """

    marker: str  # where text ends and calls begin
    opening: str
    before_name: str
    before_arguments: str
    after_arguments: str
    separator: str | None  # None where a turn holds one call
    closing: str = ""
    # A marker that also occurs in prose counts only at the start of an answer, or after this token there.
    only_after: str | None = None
    other_markers: tuple[str, ...] = ()  # that the models write, whatever their template asks for
    tags: bool = False  # see `parameters`

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.marker, *self.other_markers)

    def spell(self, calls: Sequence[tuple[str, Any]], trusted: Callable[[str], str] = str) -> str:
        """Writes (name, arguments) pairs. The format's own text goes through `trusted`."""
        before, middle, after = map(trusted, (self.before_name, self.before_arguments, self.after_arguments))
        write = spell_parameters if self.tags else partial(json.dumps, ensure_ascii=False)
        spelled = [before + name + middle + write(values) + after for name, values in calls]
        return trusted(self.marker + self.opening) + trusted(self.separator or "").join(spelled) + trusted(self.closing)


_NAME = '{"name": "'
_ARGUMENTS = '", "arguments": '
HERMES = CallFormat("<tool_call>", "\n", _NAME, _ARGUMENTS, "}\n</tool_call>", "\n<tool_call>\n")  # Qwen, Granite 4
LLAMA_3 = CallFormat(_NAME, "", "", '", "parameters": ', "}", None, only_after="<|python_tag|>")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", "[", _NAME, _ARGUMENTS, "}", ", ", "]")
MISTRAL_SPACED_LIST = CallFormat("[TOOL_CALLS]", " [", _NAME, _ARGUMENTS, "}", ", ", "]")
MISTRAL_TOKENS = CallFormat("[TOOL_CALLS]", "", "", "[ARGS]", "", "[TOOL_CALLS]")
GRANITE_3 = CallFormat("<|tool_call|>", "[", _NAME, _ARGUMENTS, "}", ", ", "]", other_markers=("<tool_call>",))
QWEN_3_5 = CallFormat(
    "<tool_call>", "\n", "<function=", ">\n", "</function>\n</tool_call>", HERMES.separator, tags=True
)
_FORMATS = (HERMES, LLAMA_3, MISTRAL_LIST, MISTRAL_SPACED_LIST, MISTRAL_TOKENS, GRANITE_3, QWEN_3_5)


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does by itself. `fitting` writes the rest into the messages."""

    format: CallFormat
    lists_tools: bool
    writes_calls: bool
    has_system_role: bool


_found: weakref.WeakKeyDictionary[Tokenizer, ToolSupport] = weakref.WeakKeyDictionary()


def tool_support(tokenizer: Tokenizer, tools: Sequence[Tool]) -> ToolSupport:
    if tokenizer not in _found:
        _found[tokenizer] = _probe(tokenizer)
    support = _found[tokenizer]
    if support.format.tags and any(parameters_of(tool.function) is None for tool in tools):
        return replace(support, format=HERMES, lists_tools=False, writes_calls=False)
    return support


def _probe(tokenizer: Tokenizer) -> ToolSupport:
    """Renders a small chat, since a template's source says little about what it does."""

    def render(*messages: dict[str, Any], **variables: Any) -> str:
        try:
            return tokenizer.render_chat(messages, **variables)
        except GorgonError:
            return ""

    name = "probed_function"
    arguments = {"key": "value"}
    call_id = "probed123"
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": []}
    tools = [{"type": "function", "function": {"name": name, "description": "Probe", "parameters": parameters}}]
    question = {"role": "user", "content": "Hello"}
    support = partial(ToolSupport, has_system_role=name in render({"role": "system", "content": name}, question))
    if name in (listing := render(question, tools=tools)):
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": call_id, "name": name, "content": "Done"}
        history = render(question, {"role": "assistant", "tool_calls": [call]}, result, tools=tools)
        history = re.sub(rf', "id": "{call_id}"|\[CALL_ID\]{call_id}', "", history)  # ids are ours to give
        for call_format in _FORMATS:
            if call_format.spell([(name, arguments)]) in history:
                return support(call_format, lists_tools=True, writes_calls=True)
        if GRANITE_3.marker in listing:
            return support(GRANITE_3, lists_tools=True, writes_calls=False)
    return support(HERMES, lists_tools=False, writes_calls=False)
