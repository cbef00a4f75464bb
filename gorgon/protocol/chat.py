"""The exchange behind /v1/chat/completions."""

from collections.abc import Mapping
from typing import Any

from gorgon.protocol.exchange import EngineInterface, Exchange, Json
from gorgon.protocol.reasoning import ReasoningReader
from gorgon.protocol.requests import ChatCompletionRequest, Function, InvalidField, NamedTool
from gorgon.protocol.responses import ChatCompletion, ChatCompletionChunk
from gorgon.protocol.tokens import TokenLog, chat_logprobs, token_sources
from gorgon.protocol.tool_formats import tool_support
from gorgon.protocol.tool_grammar import tool_grammar
from gorgon.protocol.tool_prompt import template_input
from gorgon.protocol.tool_reader import CallReader
from gorgon.runtime.results import Delta, Output
from gorgon.runtime.text.chat_prompt import ChatPrompt
from gorgon.runtime.text.grammar import UnenforceableFormat


class ChatExchange(Exchange):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    response_type = ChatCompletion
    chunk_type = ChatCompletionChunk
    request: ChatCompletionRequest

    def __init__(self, engine: EngineInterface, fields: Any, defaults: Mapping[str, Any]) -> None:
        request = ChatCompletionRequest.parse(fields)
        tokenizer = engine.tokenizer
        super().__init__(engine, request, defaults)
        self._logs = [TokenLog(tokenizer) for _ in range(request.n)]
        self._readers: list[CallReader] = []
        self._opened: set[int] = set()  # the choices whose first chunk, with the role, has been sent
        functions = _callable_functions(request)
        answer_format = self._options.get("response_format")
        is_bound = bool(answer_format or (functions and request.tool_choice != "auto"))
        tools = request.tools if functions else []
        support = tool_support(tokenizer, tools)
        messages, variables = template_input(tokenizer, support, request.messages, tools)
        prompt = ChatPrompt(tokenizer, messages, request.template_variables() | variables, is_bound)
        self._refuse_if_hopeless(prompt.text)
        if functions:
            grammar = tool_grammar(
                tokenizer,
                support.format,
                functions,
                required=request.tool_choice != "auto",
                parallel=request.parallel_tool_calls and not isinstance(request.tool_choice, NamedTool),
                answer_format=answer_format,
                in_thought=prompt.in_thought,
            )
            self._options["response_format"] = {"type": "grammar", "grammar": grammar}
            stop = self._options.get("stop", ())
            self._readers = [
                CallReader(tokenizer, support.format, functions, stop, prompt.in_thought, bool(answer_format))
                for _ in range(request.n)
            ]
        try:
            for number in range(request.n):
                self._jobs.append(engine.prepare(prompt, self._new_sink(), self._choice_options(number)))
        except UnenforceableFormat as error:
            if not functions:
                raise
            place = "tools or response_format" if answer_format else "tools"
            raise InvalidField("tools", f"a schema in {place} cannot be enforced: {error.cause}; correct it") from error
        may_reason = request.reasoning_format != "none" and not is_bound
        self._reasoning = [ReasoningReader(prompt.in_thought) for _ in range(request.n) if may_reason]

    def _read(self, index: int, delta: Delta) -> tuple[str, str, list[Json]]:
        """Returns what is new in a choice's reasoning, content and calls."""
        text, calls = self._readers[index].take(delta) if self._readers else (delta.text, [])
        if not self._reasoning:
            return "", text, calls
        reasoning, content = self._reasoning[index].take(text, ended=bool(delta.finish_reason))
        return reasoning, content, calls

    def _parts(self, index: int, delta: Delta) -> list[Json]:
        parts = []
        if index not in self._opened:
            self._opened.add(index)
            parts.append(_part(index, {"role": "assistant", "content": ""}))
        news = zip(("reasoning_content", "content", "tool_calls"), self._read(index, delta), strict=True)
        change = {name: new for name, new in news if new}
        details = self._token_details(index, delta)
        if change or details:
            parts.append(_part(index, change or {"content": ""}) | details)
        if delta.finish_reason:
            parts.append(_part(index, {}) | {"finish_reason": self._finish_reason(index, delta)})
        return parts

    def _choice(self, index: int, output: Output) -> Json:
        reasoning, content, calls = self._read(index, output)
        message: Json = {"role": "assistant", "content": content}
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            whole_calls = [{name: value for name, value in call.items() if name != "index"} for call in calls]
            message |= {"content": content or None, "tool_calls": whole_calls}
        choice = {"index": index, "message": message, "logprobs": None}
        return choice | {"finish_reason": self._finish_reason(index, output)} | self._token_details(index, output)

    def _token_details(self, index: int, delta: Delta) -> Json:
        """Returns the fields `logprobs` and `token_sources`, as far as the request asks for them."""
        request = self.request
        details: Json = {}
        if request.logprobs or request.token_sources:
            tokens = self._logs[index].take(delta)
            if request.logprobs and (tokens or not request.stream):
                details["logprobs"] = chat_logprobs(self.engine.tokenizer, tokens)
            if request.token_sources and (tokens or not request.stream):
                details["token_sources"] = token_sources(tokens)
        return details

    def _finish_reason(self, index: int, delta: Delta) -> str | None:
        called = self._readers and self._readers[index].has_whole_calls
        return "tool_calls" if called and delta.finish_reason == "stop" else delta.finish_reason


def _part(index: int, change: Json) -> Json:
    return {"index": index, "delta": change, "logprobs": None, "finish_reason": None}


def _callable_functions(request: ChatCompletionRequest) -> list[Function]:
    """Returns the functions that `tool_choice` lets the model call."""
    functions = {tool.function.name: tool.function for tool in request.tools}
    if len(functions) < len(request.tools):
        raise InvalidField("tools", "two tools have the same name; rename one")
    choice = request.tool_choice
    if isinstance(choice, NamedTool):
        if (name := choice.function.name) not in functions:
            raise InvalidField("tool_choice", f"tool_choice names {name[:128]!r}, which is not in tools; add it there")
        return [functions[name]]
    if choice == "required" and not functions:
        raise InvalidField("tool_choice", "tool_choice is 'required', but there are no tools; give some")
    return [] if choice == "none" else list(functions.values())
