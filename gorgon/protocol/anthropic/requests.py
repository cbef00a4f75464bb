"""Translates a request of the Messages API into the inner request."""

import re
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StrictStr

from gorgon.protocol.anthropic.blocks import TEXT_OR_BLOCKS, Text, Turn, joined
from gorgon.protocol.fields import Fields, InvalidField
from gorgon.protocol.request import (
    MAX_TOOLS,
    ChatRequest,
    Effort,
    Function,
    FunctionName,
    Message,
    Stops,
    Tool,
    effort_variables,
)

# Claude Code opens its system prompt with this line, which changes with each request and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class _Tool(Fields):
    type: Literal["custom"] = "custom"  # the other types are tools that only Anthropic's servers and models know
    name: FunctionName
    description: StrictStr | None = None
    input_schema: dict[str, Any]
    strict: StrictBool = False

    def inner(self) -> Tool:
        function = Function(
            name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict
        )
        return Tool(function=function)


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: StrictStr | None = None
    disable_parallel_tool_use: StrictBool = False


class _Thinking(Fields):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"] = "disabled"


class _OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(validation_alias="schema")


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: _OutputFormat | None = None


class MessagesRequest(Fields):
    model_config = ConfigDict(extra="forbid")
    # These steer Anthropic's billing, routing and caching, or permit a server to shorten a history.
    ignored = frozenset(
        {
            *(
                "metadata",
                "service_tier",
                "speed",
                "inference_geo",
                "user_profile_id",
                "workspace_id",
                "billing_policy",
            ),
            *("betas", "cache_control", "diagnostics", "context_management", "server_timeout_minutes"),
        }
    )

    model: StrictStr | None = None
    messages: list[Turn] = Field(min_length=1)
    system: Annotated[list[Text], TEXT_OR_BLOCKS] = Field([])
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputFormat | None = None  # the earlier name of `output_config.format`
    stream: StrictBool = False
    max_tokens: StrictInt | None = None
    stop_sequences: Stops | None = None
    temperature: StrictFloat | None = None
    top_p: StrictFloat | None = None
    top_k: StrictInt | None = None
    min_p: StrictFloat | None = None
    seed: StrictInt | None = None
    chat_template_kwargs: dict[str, Any] = Field({})

    def inner(self) -> ChatRequest:
        choice = self.tool_choice
        if choice.type == "tool" and choice.name is None:
            raise InvalidField("tool_choice.name", "tool_choice.name is missing; add it")
        messages = self._messages()
        last = messages[-1]
        thinking = {"enable_thinking": self.thinking.type != "disabled"}
        return ChatRequest(
            messages=messages,
            options=self._options(),
            tools=[tool.inner() for tool in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            allowed_tools=[choice.name] if choice.type == "tool" and choice.name is not None else None,
            parallel_tool_calls=not (choice.disable_parallel_tool_use or choice.type == "tool"),
            template_variables=thinking | effort_variables(self.output_config.effort) | self.chat_template_kwargs,
            continue_final_message=last.role == "assistant" and not last.tool_calls,
            stream=self.stream,
        )

    def _messages(self) -> list[Message]:
        messages = [message for turn in self.messages for message in turn.messages()]
        if system := _BILLING_LINE.sub("", joined(self.system)):
            messages.insert(0, Message(role="system", content=system))
        last = messages[-1]
        is_empty_prefill = last.role == "assistant" and not (last.content or last.tool_calls or last.model_extra)
        return messages[:-1] if is_empty_prefill and len(messages) > 1 else messages

    def _options(self) -> dict[str, Any]:
        options = {
            name: getattr(self, name) for name in ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed")
        }
        options["stop"] = self.stop_sequences
        if answer_format := self.output_config.format or self.output_format:
            options["response_format"] = {"type": "json_schema", "json_schema": {"schema": answer_format.json_schema}}
        return {name: value for name, value in options.items() if value is not None}
