"""OpenAI's requests, with Gorgon's and llama.cpp's additions. The engine checks the ranges of sampling options."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    field_validator,
)

from gorgon.protocol.fields import Fields, InvalidField, request_object
from gorgon.protocol.request import (
    MAX_TOOLS,
    MAX_TOP_LOGPROBS,
    ChatRequest,
    Effort,
    Message,
    Stops,
    Tool,
    effort_variables,
)

MAX_CHOICES = 64  # n, times the prompts of a completion

# Accepted and dropped, because they cannot change the answer.
_IGNORED = frozenset(
    {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "id_slot", "timings_per_token"),
    }
)
# Features that Gorgon lacks, each with the value that turns it off.
_NEUTRAL = {"modalities": ["text"], "suffix": "", "best_of": 1, "mirostat": 0, "typical_p": 1, "min_tokens": 0}

_TopCount = Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class NamedFunction(Fields):
    name: StrictStr


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: NamedFunction


class StreamOptions(Fields):
    include_usage: StrictBool = False


class Sampling(Fields):
    """The fields that are request options of the engine, under the same names."""

    max_tokens: StrictInt | None = Field(None, validation_alias=AliasChoices("max_tokens", "n_predict"))
    temperature: StrictFloat | None = None
    top_k: StrictInt | None = None
    top_p: StrictFloat | None = None
    min_p: StrictFloat | None = None
    seed: StrictInt | None = None
    repetition_penalty: StrictFloat | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    presence_penalty: StrictFloat | None = None
    frequency_penalty: StrictFloat | None = None
    logit_bias: dict[StrictInt | Annotated[StrictStr, Field(max_length=20)], StrictFloat] | None = None
    stop: Stops | None = None
    ignore_eos: StrictBool | None = None
    medusa_choices: list[list[StrictInt]] | None = None
    heads_top_k: list[StrictInt] | None = None
    acceptance: StrictStr | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("max_tokens", "seed")
    @classmethod
    def _unset(cls, number: int) -> int | None:
        return None if number == -1 else number  # as llama.cpp has it


class Request(Sampling):
    model_config = ConfigDict(extra="forbid")

    model: StrictStr | None = None
    n: StrictInt = Field(1, ge=1, le=MAX_CHOICES)
    stream: StrictBool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] | None = None
    grammar: StrictStr | None = None
    json_schema: dict[str, Any] | None = None
    token_sources: StrictBool = False

    @classmethod
    def parse(cls, fields: Any) -> Self:
        wanted = {
            name: value
            for name, value in request_object(fields).items()
            if name not in _IGNORED and not (name in _NEUTRAL and value == _NEUTRAL[name])
        }
        return super().parse(wanted)

    def options(self) -> dict[str, Any]:
        """Returns the engine's request options, as far as they were given."""
        given = {name: getattr(self, name) for name in Sampling.model_fields} | {"response_format": self._format()}
        return {name: value for name, value in given.items() if value is not None}

    def _format(self) -> dict[str, Any] | None:
        formats = []
        if self.response_format and self.response_format.get("type") != "text":
            formats.append(self.response_format)
        if self.grammar:
            formats.append({"type": "grammar", "grammar": self.grammar})
        if self.json_schema is not None:
            formats.append({"type": "json_schema", "schema": self.json_schema})
        if len(formats) > 1:
            raise InvalidField("response_format", "response_format, grammar and json_schema compete; give only one")
        return formats[0] if formats else self.response_format or None


class ChatCompletionRequest(Request):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: StrictInt | None = Field(None, ge=1)
    logprobs: StrictBool = False
    top_logprobs: _TopCount = 0
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: StrictBool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"

    def inner(self) -> ChatRequest:
        choice = self.tool_choice
        named = isinstance(choice, NamedTool)
        return ChatRequest(
            messages=self.messages,
            options=self.options(),
            tools=self.tools,
            tool_choice="required" if isinstance(choice, NamedTool) else choice,
            allowed_tools=[choice.function.name] if isinstance(choice, NamedTool) else None,
            parallel_tool_calls=self.parallel_tool_calls and not named,
            template_variables=effort_variables(self.reasoning_effort) | self.chat_template_kwargs,
            separates_reasoning=self.reasoning_format != "none",
            choices=self.n,
            stream=self.stream,
        )

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.top_logprobs and not self.logprobs:
            raise InvalidField("top_logprobs", "top_logprobs is given without logprobs; set logprobs to true")
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        if self.max_completion_tokens:
            options["max_tokens"] = self.max_completion_tokens
        return options


class CompletionRequest(Request):
    prompt: Any
    echo: StrictBool = False
    logprobs: _TopCount | None = None

    def options(self) -> dict[str, Any]:
        return super().options() | ({} if self.logprobs is None else {"logprobs": self.logprobs})

    def prompts(self) -> list[str | list[int]]:
        def is_one(prompt: Any) -> bool:
            is_list = isinstance(prompt, list | tuple)
            return isinstance(prompt, str) or (is_list and all(type(token) is int for token in prompt))

        prompts = [self.prompt] if is_one(self.prompt) else self.prompt
        if not isinstance(prompts, list | tuple) or not all(map(is_one, prompts)):
            raise InvalidField("prompt", "prompt is malformed; give text, token ids, or a list of either")
        if (choices := len(prompts) * self.n) > MAX_CHOICES:
            raise InvalidField("prompt", f"the prompts times n make {choices} choices; ask for at most {MAX_CHOICES}")
        return list(prompts)
