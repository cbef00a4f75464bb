"""The items of a request's `input`. Dumped, each has the shape in which `input_items` lists it."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, SerializeAsAny, StrictStr, field_validator, model_validator

from gorgon.protocol.fields import Fields
from gorgon.protocol.responses.objects import by_type
from gorgon.protocol.responses.tools import AnyTool

# Marks Gorgon's own `encrypted_content`, with its version. Clients keep it in their saved sessions.
_THOUGHT_PREFIX = "gorgon.1."

Status = Literal["in_progress", "completed", "incomplete"]


class Text(Fields):
    type: StrictStr
    text: StrictStr


class OutputText(Text):
    annotations: list[Any] = Field(default_factory=list)


class Refusal(Text):
    text: StrictStr = Field(validation_alias="refusal")


class Image(Fields):
    type: StrictStr
    image_url: StrictStr  # there are no uploaded files for a `file_id` to name
    detail: StrictStr = "auto"


_PARTS: dict[str, type[Fields]] = {
    **dict.fromkeys(("input_text", "output_text", "text"), Text),
    "refusal": Refusal,
    "input_image": Image,
}
Part = Annotated[SerializeAsAny[Text | Image], by_type(_PARTS, "only text and images are read, so leave the part out")]


def _retyped(parts: list[Text | Image], model: type[Text], kind: str) -> list[Text | Image]:
    return [part if isinstance(part, Image) else model(type=kind, text=part.text) for part in parts]


class Item(Fields):
    id_prefix: ClassVar[str] = "item"

    type: StrictStr
    id: StrictStr | None = None


class Reference(Item):
    id: StrictStr


class MessageItem(Item):
    id_prefix = "msg"

    role: Literal["user", "assistant", "system", "developer"]
    content: list[Part]
    status: Status = "completed"

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _typed_by_role(self) -> Self:
        if self.role == "assistant":
            self.content = _retyped(self.content, OutputText, "output_text")
        else:
            self.content = _retyped(self.content, Text, "input_text")
        return self


class ReasoningItem(Item):
    id_prefix = "rs"

    summary: list[Text] = Field(default_factory=list)
    content: list[Text] = Field(default_factory=list)
    encrypted_content: StrictStr | None = None

    @field_validator("encrypted_content")
    @classmethod
    def _intact(cls, encoded: str) -> str:
        try:
            decode_thought(encoded)
        except ValueError:
            raise ValueError("it is damaged, so send it as it was received") from None
        return encoded

    def thought(self) -> str:
        """Returns the fullest text that the item has."""
        content = "\n\n".join(part.text for part in self.content)
        summary = "\n\n".join(part.text for part in self.summary)
        return content or decode_thought(self.encrypted_content or "") or summary


class CallItem(Item):
    call_id: StrictStr
    status: Status = "completed"


class FunctionCall(CallItem):
    id_prefix = "fc"

    name: StrictStr
    namespace: StrictStr | None = None
    arguments: StrictStr = ""


class CustomCall(CallItem):
    id_prefix = "ctc"

    name: StrictStr
    namespace: StrictStr | None = None
    input: StrictStr = ""


class SearchCall(CallItem):
    id_prefix = "tsc"

    execution: Literal["client"] = "client"
    arguments: dict[str, Any] = Field(default_factory=dict)


class CallOutput(Item):
    id_prefix = "out"

    call_id: StrictStr | None = None
    name: StrictStr | None = None
    output: StrictStr | list[Part]
    status: Status = "completed"

    @model_validator(mode="after")
    def _as_input(self) -> Self:
        if not isinstance(self.output, str):
            self.output = _retyped(self.output, Text, "input_text")
        return self


class LoadedTools(Item):
    tools: list[AnyTool]


class AdditionalTools(LoadedTools):
    role: Literal["developer"] = "developer"


class SearchOutput(LoadedTools):
    id_prefix = "tso"

    call_id: StrictStr
    execution: Literal["client"] = "client"
    status: Status = "completed"


def _implied_type(item: Mapping[str, Any]) -> str:
    return "item_reference" if "id" in item and item.keys() <= {"id", "type"} else "message"


_ITEMS: dict[str, type[Fields]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCall,
    "function_call_output": CallOutput,
    "custom_tool_call": CustomCall,
    "custom_tool_call_output": CallOutput,
    "tool_search_call": SearchCall,
    "tool_search_output": SearchOutput,
    "additional_tools": AdditionalTools,
    "item_reference": Reference,
}
AnyItem = Annotated[Item, by_type(_ITEMS, "Gorgon cannot read such an item, so leave it out", _implied_type)]


def encode_thought(thought: str) -> str:
    """Returns a thought as `encrypted_content`. It is no secret, as the same item shows it."""
    return _THOUGHT_PREFIX + base64.b64encode(thought.encode()).decode()


def decode_thought(encoded: str) -> str:
    """Returns the thought in `encrypted_content`, or nothing if another server wrote it."""
    if not encoded.startswith(_THOUGHT_PREFIX):
        return ""
    return base64.b64decode(encoded.removeprefix(_THOUGHT_PREFIX), validate=True).decode()
