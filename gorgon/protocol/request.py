"""The inner request, into which every chat protocol is translated."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StrictBool, StrictStr

from gorgon.protocol.fields import Fields, InvalidField

MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
# Every token is compared with the stop strings, on the loop's thread.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
_MAX_ARGUMENT_MARKS = 1 << 18  # commas and opening brackets, of which each may become an object when it is parsed
# A data URL, or Anthropic's bare base64. A document's text has the same key as that, but spaces.
_IMAGE_STRING = re.compile(rb'("(?:url|image|image_url)"\s*:\s*"data:|"data"\s*:\s*")[^" ]*+"')

FunctionName = Annotated[StrictStr, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Stops = Annotated[list[Annotated[StrictStr, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS)]
Effort = Annotated[StrictStr, Field(pattern=r"^[a-z]{1,16}$")]


class Function(Fields):
    name: FunctionName
    description: StrictStr | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool = Field(False, exclude=True)


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class PastFunctionCall(Fields):
    name: StrictStr
    arguments: StrictStr | dict[str, Any] = ""


class PastToolCall(Fields):
    id: StrictStr = ""
    type: Literal["function"] = "function"
    function: PastFunctionCall


class Message(Fields):
    model_config = ConfigDict(extra="allow")  # templates read fields of their own, such as reasoning_content

    role: StrictStr
    content: Any = None
    tool_calls: list[PastToolCall] = Field(default_factory=list)
    tool_call_id: StrictStr | None = None


@dataclass(frozen=True)
class ChatRequest:
    """A chat to be answered. Messages and tools have Chat Completions' shape, since chat templates read that."""

    messages: Sequence[Message]
    options: Mapping[str, Any] = field(default_factory=dict)  # the engine's request options, as far as they were given
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Collection[str] | None = None  # by name; the prompt lists the other tools too
    parallel_tool_calls: bool = True
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False  # the answer goes on from the last message, which is the assistant's
    separates_reasoning: bool = True  # or else a thought stays in the content, tags and all
    choices: int = 1
    stream: bool = False

    def __post_init__(self) -> None:
        arguments = (call.function.arguments for message in self.messages for call in message.tool_calls)
        marks = sum(text.count(mark) for text in arguments if isinstance(text, str) for mark in ",[{")
        if marks > _MAX_ARGUMENT_MARKS:
            cause = f"the arguments of past tool calls have {marks} commas and brackets"
            raise InvalidField("messages", f"{cause}; send at most {_MAX_ARGUMENT_MARKS}")

    def callable_functions(self) -> list[Function]:
        """Returns the functions that the model may call."""
        functions = {tool.function.name: tool.function for tool in self.tools}
        if len(functions) < len(self.tools):
            raise InvalidField("tools", "two tools have the same name; rename one")
        names = dict.fromkeys(functions if self.allowed_tools is None else self.allowed_tools)
        for name in names:
            if name not in functions:
                message = f"tool_choice names {name[:128]!r}, which is not in tools; add it there"
                raise InvalidField("tool_choice", message)
        if self.tool_choice == "required" and not names:
            raise InvalidField("tool_choice", "tool_choice is 'required', but there are no tools; give some")
        return [] if self.tool_choice == "none" else [functions[name] for name in names]


def without_images(body: bytes | bytearray) -> bytes:
    """Returns JSON with empty strings in place of the images of any protocol, which have a size limit of their own."""
    return _IMAGE_STRING.sub(rb'\1"', body)


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Returns the template variables for a reasoning effort."""
    if effort == "none":
        return {"enable_thinking": False}
    return {"reasoning_effort": effort} if effort else {}
