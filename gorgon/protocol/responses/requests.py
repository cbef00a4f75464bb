"""A request to the Responses API, with the sampling fields that Gorgon adds to Chat Completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, SerializeAsAny, StrictBool, StrictInt, StrictStr, field_validator

from gorgon.protocol.exchange import Json
from gorgon.protocol.fields import Fields, InvalidField, request_object
from gorgon.protocol.openai.requests import Sampling, TopCount
from gorgon.protocol.request import ChatRequest, Effort, Message, effort_variables
from gorgon.protocol.responses.items import AnyItem
from gorgon.protocol.responses.objects import by_type
from gorgon.protocol.responses.tools import AllowedTools, AnyTool, ChosenTool, Toolbox, is_offered

MAX_OBJECTS = 16384  # items, parts and tools in all; each takes kilobytes once it is parsed
_OBJECT_LISTS = ("input", "content", "summary", "output", "tools")

# Features that Gorgon lacks, each with what to do instead. False or empty, they are accepted.
_LACKING = {
    "background": "stream the response instead",
    "conversation": "use previous_response_id instead",
    "prompt": "give the prompt's text as instructions",
    "context_management": "set truncation to 'auto' instead",
}


class PlainFormat(Fields):
    type: Literal["text", "json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    name: StrictStr = "response"
    description: StrictStr | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: StrictBool = False


_FORMATS: dict[str, type[Fields]] = {"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat}
_Format = Annotated[SerializeAsAny[Fields], by_type(_FORMATS, "give 'text', 'json_object' or 'json_schema'")]


class TextOptions(Fields):
    format: _Format | None = None


class ReasoningOptions(Fields):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # the former name of `summary`

    @field_validator("summary", mode="before")
    @classmethod
    def _unset(cls, summary: Any) -> Any:
        return None if summary == "none" else summary  # as Codex's settings have it


class ResponseRequest(Sampling):
    model_config = ConfigDict(extra="forbid")
    # These steer OpenAI's billing, caches and hosted tools, or are hints of style.
    ignored = frozenset(
        {
            *("user", "safety_identifier", "service_tier", "access_programs", "storage_routing", "client_metadata"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
            *("stream_options", "max_tool_calls", "image", "personality"),
            *_LACKING,
        }
    )

    model: StrictStr | None = None
    input: list[AnyItem] = Field(default_factory=list)
    instructions: StrictStr | None = None
    previous_response_id: StrictStr | None = None
    store: StrictBool = True
    stream: StrictBool = False
    include: list[StrictStr] = Field(default_factory=list)
    metadata: dict[str, StrictStr] = Field(default_factory=dict)
    max_output_tokens: StrictInt | None = Field(None, ge=1)
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: list[AnyTool] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | AllowedTools | ChosenTool = "auto"
    parallel_tool_calls: StrictBool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def parse(cls, fields: Any) -> Self:
        for name, cure in _LACKING.items():
            if request_object(fields).get(name):
                raise InvalidField(name, f"{name} is not supported; {cure}")
        if (count := _count_objects(fields)) > MAX_OBJECTS:
            raise InvalidField("input", f"the request has {count} items, parts and tools; give at most {MAX_OBJECTS}")
        return super().parse(fields)

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _checked_as_a_list(cls, choice: Any) -> Any:
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            AllowedTools.model_validate(choice)  # or a malformed list would pass for a `ChosenTool`
        return choice

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def inner(self, messages: Sequence[Message], toolbox: Toolbox) -> ChatRequest:
        choice = self.tool_choice
        allowed = None
        mode: Literal["none", "auto", "required"]
        if isinstance(choice, AllowedTools):
            mode = choice.mode
            allowed = [name for chosen in choice.tools for name in toolbox.function_names(chosen)]
        elif isinstance(choice, ChosenTool):
            mode = "required"
            allowed = toolbox.function_names(choice)
        else:
            mode = choice
        if mode == "required" and allowed == []:
            raise InvalidField("tool_choice", "tool_choice requires a tool that Gorgon cannot run; name a function")
        return ChatRequest(
            messages=messages,
            options=self._options(),
            tools=toolbox.tools,
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls and not isinstance(choice, ChosenTool),
            template_variables=effort_variables(self.reasoning.effort) | self.chat_template_kwargs,
            stream=self.stream,
        )

    def echo(self) -> Json:
        """Returns the fields that a response repeats. Its `tools` are those that the model was offered."""
        choice = self.tool_choice
        return {
            "instructions": self.instructions,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "background": False,
            "metadata": self.metadata,
            "max_output_tokens": self.max_output_tokens,
            "top_logprobs": self.top_logprobs,
            "truncation": self.truncation,
            "text": {"format": _dump(self.text.format) if self.text.format else {"type": "text"}},
            "reasoning": self.reasoning.model_dump(include={"effort", "summary"}),
            "tools": [_dump(tool) for tool in self.tools if is_offered(tool)],
            "tool_choice": choice if isinstance(choice, str) else _dump(choice),
            "parallel_tool_calls": self.parallel_tool_calls,
        }

    def _options(self) -> Json:
        options = {name: getattr(self, name) for name in Sampling.model_fields}
        if self.max_output_tokens:
            options["max_tokens"] = self.max_output_tokens
        if self.wants_logprobs:
            options["logprobs"] = self.top_logprobs
        if self.text.format:
            details = _dump(self.text.format)
            options["response_format"] = {"type": details.pop("type")} | ({"json_schema": details} if details else {})
        return {name: value for name, value in options.items() if value is not None}


def _count_objects(holder: Any) -> int:
    lists = [holder.get(name) for name in _OBJECT_LISTS] if isinstance(holder, dict) else []
    return sum(1 + _count_objects(entry) for entries in lists if isinstance(entries, list) for entry in entries)


def _dump(fields: Fields) -> Json:
    return fields.model_dump(exclude_none=True, by_alias=True)
