"""OpenAI's requests, with Gorgon's and llama.cpp's additions. The engine checks the ranges of sampling options."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationError,
    field_validator,
    model_validator,
)

from gorgon.errors import GorgonError
from gorgon.support.files import one_line

MAX_CHOICES = 64  # n, times the prompts of a completion
MAX_TOOLS = 128
MAX_TOP_LOGPROBS = 20
# Every token is compared with the stop strings, on the loop's thread.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024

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
_FunctionName = Annotated[StrictStr, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class InvalidField(GorgonError):
    """A request refused because of the field that `param` names."""

    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(message)
        self.param = param


class _Part(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, BaseModel):  # such as a message from an earlier response
            given = given.model_dump()
        if not isinstance(given, Mapping):
            raise ValueError("give an object")
        return {name: value for name, value in given.items() if value is not None}


class Function(_Part):
    name: _FunctionName
    description: StrictStr | None = None
    parameters: dict[str, Any] | None = None
    strict: StrictBool = Field(False, exclude=True)


class Tool(_Part):
    type: Literal["function"] = "function"
    function: Function


class NamedFunction(_Part):
    name: StrictStr


class NamedTool(_Part):
    type: Literal["function"] = "function"
    function: NamedFunction


class PastFunctionCall(_Part):
    name: StrictStr
    arguments: StrictStr | dict[str, Any] = ""


class PastToolCall(_Part):
    id: StrictStr = ""
    type: Literal["function"] = "function"
    function: PastFunctionCall


class Message(_Part):
    model_config = ConfigDict(extra="allow")  # templates read fields of their own, such as reasoning_content

    role: StrictStr
    content: Any = None
    tool_calls: list[PastToolCall] = []
    tool_call_id: StrictStr | None = None


class StreamOptions(_Part):
    include_usage: StrictBool = False


class Sampling(_Part):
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
    stop: list[Annotated[StrictStr, Field(max_length=MAX_STOP_LENGTH)]] | None = Field(None, max_length=MAX_STOPS)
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
        if not isinstance(fields, Mapping):
            raise InvalidField(None, f"the request is a {type(fields).__name__}; give a JSON object")
        wanted = {
            name: value
            for name, value in fields.items()
            if name not in _IGNORED and not (name in _NEUTRAL and value == _NEUTRAL[name])
        }
        try:
            return cls.model_validate(wanted)
        except ValidationError as error:
            raise _first_fault(error, wanted) from None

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
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Annotated[StrictStr, Field(pattern=r"^[a-z]{1,16}$")] | None = None
    reasoning_format: Literal["auto", "deepseek", "none"] = "auto"

    def template_variables(self) -> dict[str, Any]:
        effort: dict[str, Any] = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        if self.reasoning_effort == "none":
            effort = {"enable_thinking": False}
        return effort | self.chat_template_kwargs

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


def _first_fault(error: ValidationError, fields: Mapping[str, Any]) -> InvalidField:
    """Returns an error that names the first invalid field by its path, such as `messages[0].role`."""
    faults = error.errors(include_url=False)
    # A union reports once per member; the member that got furthest says most.
    of_first_field = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(of_first_field, key=lambda fault: len(fault["loc"]))
    path = ""
    value = cast(Any, fields)
    for step in fault["loc"]:
        if isinstance(value, list | tuple) and isinstance(step, int):
            path = f"{path}[{step}]"
            value = value[step]
        elif isinstance(value, Mapping) and step in value:
            path = f"{path}.{step}"
            value = value[step]
    if fault["type"] == "missing":
        path += f".{fault['loc'][-1]}"
    path = one_line(path.removeprefix("."), 100)
    if fault["type"] == "missing":
        return InvalidField(path, f"{path} is missing; add it")
    if fault["type"] == "extra_forbidden":
        return InvalidField(path, f"{path} is not supported; leave it out")
    reason = fault["msg"].removeprefix("Value error, ")
    return InvalidField(path, f"{path} is {one_line(repr(value), 60)}; {reason[0].lower()}{reason[1:]}")
