"""Translates a request of Chat Completions into the inner request."""

from typing import Any, ClassVar, Literal

from pydantic import Field, StrictBool, StrictInt, StrictStr

from gorgon.protocol.fields import Fields, InvalidField
from gorgon.protocol.openai.foreign_fields import NEUTRAL
from gorgon.protocol.openai.requests import Request, TopCount
from gorgon.protocol.request import (
    MAX_TOOLS,
    ChatRequest,
    Effort,
    Function,
    Message,
    PastFunctionCall,
    PastToolCall,
    Tool,
    effort_variables,
)


class _NamedFunction(Fields):
    name: StrictStr


class _NamedTool(Fields):
    type: Literal["function"] = "function"
    function: _NamedFunction


class _Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_NamedTool]


class _AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Reasoning(Fields):
    """OpenRouter's."""

    effort: Effort | None = None
    enabled: StrictBool | None = None
    exclude: StrictBool = False


class _Thinking(Fields):
    """DeepSeek's and Z.ai's."""

    type: Literal["enabled", "adaptive", "disabled"]


class _Message(Message):
    function_call: PastFunctionCall | None = None  # from before `tool_calls`


class ChatCompletionRequest(Request):
    neutral: ClassVar = NEUTRAL | {"suffix": ("",)}

    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: StrictInt | None = Field(None, ge=1)
    logprobs: StrictBool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _NamedTool | _AllowedTools = "auto"
    parallel_tool_calls: StrictBool = True
    functions: list[Function] = Field([], max_length=MAX_TOOLS)  # this and `function_call` came before tools
    function_call: Literal["none", "auto"] | _NamedFunction | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    continue_final_message: StrictBool = False
    add_generation_prompt: StrictBool | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"
    reasoning_effort: Effort | None = None
    reasoning: _Reasoning = _Reasoning()
    thinking: _Thinking | None = None
    enable_thinking: StrictBool | None = None
    think: StrictBool | Effort | None = None  # ollama's

    @property
    def top_count(self) -> int | None:
        return (self.top_logprobs or self.n_probs) if self.logprobs else super().top_count

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidField("top_logprobs", "top_logprobs is given without logprobs; set logprobs to true")
        return super().options() | ({"max_tokens": self.max_completion_tokens} if self.max_completion_tokens else {})

    def inner(self) -> ChatRequest:
        if self.functions and self.tools:
            raise InvalidField("functions", "functions and tools compete; give only tools")
        if self.add_generation_prompt == self.continue_final_message:
            message = "add_generation_prompt must be the opposite of continue_final_message; leave it out"
            raise InvalidField("add_generation_prompt", message)
        choice = self.function_call or self.tool_choice
        choice = choice.function if isinstance(choice, _NamedTool) else choice
        mode: Literal["none", "auto", "required"] = "required"
        allowed = None
        if isinstance(choice, _NamedFunction):
            allowed = [choice.name]
        elif isinstance(choice, _AllowedTools):
            mode = choice.allowed_tools.mode
            allowed = [tool.function.name for tool in choice.allowed_tools.tools]
        else:
            mode = choice
        return ChatRequest(
            messages=_with_tool_calls(self.messages),
            options=self.options(),
            tools=self.tools or [Tool(function=function) for function in self.functions],
            tool_choice=mode,
            allowed_tools=allowed,
            parallel_tool_calls=self.parallel_tool_calls and not (self.functions or isinstance(choice, _NamedFunction)),
            template_variables=self._thinking_variables() | self.chat_template_kwargs,
            continue_final_message=self.continue_final_message,
            separates_reasoning=self.reasoning_format != "none",
            choices=self.n,
            stream=self.stream,
        )

    def _thinking_variables(self) -> dict[str, Any]:
        """Reads the ways in which servers are told whether to think, and how hard."""
        level = self.think if isinstance(self.think, str) else None
        variables = effort_variables(self.reasoning_effort or self.reasoning.effort or level)
        typed = self.thinking and self.thinking.type != "disabled"
        for switch in (self.enable_thinking, self.reasoning.enabled, typed, self.think):
            if isinstance(switch, bool):
                return variables | {"enable_thinking": switch}
        return variables


def _with_tool_calls(messages: list[_Message]) -> list[Message]:
    """Rewrites each `function_call` as a tool call, and each turn of the role `function` as its result."""
    rewritten: list[Message] = []
    call_id = ""
    for index, message in enumerate(messages):
        changes: dict[str, Any] = {}
        if message.function_call and not message.tool_calls:
            call_id = f"function_call_{index}"
            changes = {"tool_calls": [PastToolCall(id=call_id, function=message.function_call)]}
        elif message.role == "function":
            changes = {"role": "tool", "tool_call_id": call_id, "content": message.content or ""}
        rewritten.append(message.model_copy(update=changes) if changes else message)
    return rewritten
