"""Anthropic's turns and their content blocks, and the inner messages that they stand for."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, StrictBool, StrictStr

from gorgon.protocol.fields import Fields
from gorgon.protocol.request import Message, PastFunctionCall, PastToolCall
from gorgon.runtime.text.chat_images import image_part


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


TEXT_OR_BLOCKS = BeforeValidator(_as_blocks)


class Text(Fields):
    type: Literal["text"]
    text: StrictStr


class _PlainSource(Fields):
    type: Literal["text"]
    data: StrictStr


class _BlockSource(Fields):
    type: Literal["content"]
    content: Annotated[list[Text], TEXT_OR_BLOCKS]


class _Document(Fields):
    type: Literal["document"]
    source: Annotated[_PlainSource | _BlockSource, Field(discriminator="type")]
    title: StrictStr = ""
    context: StrictStr = ""

    @property
    def text(self) -> str:
        body = self.source.data if isinstance(self.source, _PlainSource) else joined(self.source.content)
        return "\n".join(filter(None, (self.title, self.context, body)))


class _SearchResult(Fields):
    type: Literal["search_result"]
    title: StrictStr
    source: StrictStr
    content: list[Text]

    @property
    def text(self) -> str:
        return "\n".join((self.title, self.source, joined(self.content)))


class _ToolReference(Fields):
    """What a client's tool search has found. Every tool is in the prompt anyway, so its name is enough."""

    type: Literal["tool_reference"]
    text: StrictStr = Field(validation_alias="tool_name")


_Readable: TypeAlias = Text | _Document | _SearchResult | _ToolReference


class _EncodedImage(Fields):
    type: Literal["base64"]
    data: StrictStr

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"  # the bytes tell their format, and clients often name the wrong one


class _LinkedImage(Fields):
    type: Literal["url"]
    url: StrictStr


class _Image(Fields):
    type: Literal["image"]
    source: Annotated[_EncodedImage | _LinkedImage, Field(discriminator="type")]


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: StrictStr = ""  # a redacted thought is another server's secret, and has none


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: StrictStr
    name: StrictStr
    input: dict[str, Any]

    def call(self) -> PastToolCall:
        return PastToolCall(id=self.id, function=PastFunctionCall(name=self.name, arguments=self.input))


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: StrictStr
    content: Annotated[list[Annotated[_Readable | _Image, Field(discriminator="type")]], TEXT_OR_BLOCKS] = Field([])
    is_error: StrictBool = False

    def message(self) -> Message:
        content = _content(self.content, "Error: " if self.is_error else "")
        return Message(role="tool", tool_call_id=self.tool_use_id, content=content)


class _UserTurn(Fields):
    role: Literal["user", "system"]
    content: Annotated[list[Annotated[_Readable | _Image | _ToolResult, Field(discriminator="type")]], TEXT_OR_BLOCKS]

    def messages(self) -> Iterator[Message]:
        """Results come first, since templates expect them right after their calls."""
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        others = [block for block in self.content if not isinstance(block, _ToolResult)]
        yield from (result.message() for result in results)
        if others or not results:
            yield Message(role=self.role, content=_content(others))


class _AssistantTurn(Fields):
    role: Literal["assistant"]
    content: Annotated[list[Annotated[Text | _Thinking | _ToolUse, Field(discriminator="type")]], TEXT_OR_BLOCKS]

    def messages(self) -> Iterator[Message]:
        thoughts = [block.thinking for block in self.content if isinstance(block, _Thinking) and block.thinking]
        fields = {
            "role": self.role,
            "content": joined([block for block in self.content if isinstance(block, Text)]),
            "reasoning_content": "\n".join(thoughts) or None,
            "tool_calls": [block.call() for block in self.content if isinstance(block, _ToolUse)],
        }
        yield Message.model_validate(fields)


Turn: TypeAlias = Annotated[_UserTurn | _AssistantTurn, Field(discriminator="role")]


def joined(blocks: Sequence[_Readable]) -> str:
    return "\n".join(block.text for block in blocks)


def _content(blocks: Sequence[_Readable | _Image], opening: str = "") -> str | list[Any]:
    texts = [block for block in blocks if not isinstance(block, _Image)]
    if len(texts) == len(blocks):
        return opening + joined(texts)
    return [opening, *(image_part(block.source.url) if isinstance(block, _Image) else block.text for block in blocks)]
