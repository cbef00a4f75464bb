"""OpenAI's responses as objects, for Python callers. The server sends the same fields without building these."""

from typing import Literal

from pydantic import BaseModel

FinishReason = Literal["stop", "length", "tool_calls", "function_call"]


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Timings(BaseModel):
    """The first choice's times, under llama.cpp's names.

    The rates leave out the first token, which the prefill yields.
    """

    cache_n: int
    prompt_n: int
    prompt_ms: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float
    tokens_per_step: float


class TokenSource(BaseModel):
    text: str
    source: str


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: FunctionCall


class FunctionCallDelta(BaseModel):
    name: str | None = None
    arguments: str


class ToolCallDelta(BaseModel):
    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCallDelta


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: FunctionCall | None = None


class MessageDelta(BaseModel):
    role: Literal["assistant"] | None = None
    content: str = ""  # never None, as in MLC LLM, so that a loop can print it
    reasoning_content: str | None = None
    tool_calls: list[ToolCallDelta] | None = None
    function_call: FunctionCallDelta | None = None


class _Choice(BaseModel):
    index: int
    finish_reason: FinishReason | None
    token_sources: list[TokenSource] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(_Choice):
    delta: MessageDelta
    logprobs: ChatLogprobs | None


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class Response(BaseModel):
    id: str
    object: str
    created: int
    model: str
    usage: Usage | None = None
    timings: Timings | None = None


class ChatCompletion(Response):
    choices: list[ChatChoice]


class ChatCompletionChunk(Response):
    choices: list[ChatChunkChoice]


class Completion(Response):
    """A whole completion, or a chunk of one."""

    choices: list[CompletionChoice]
