"""Answers the inner request. Each chat protocol extends this exchange with its own spelling of the answer."""

from collections.abc import Mapping
from typing import Any

from gorgon.protocol.exchange import EngineInterface, Exchange, refuse_if_hopeless
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.fitting import template_input
from gorgon.protocol.reading import Reading
from gorgon.protocol.reasoning import ReasoningReader
from gorgon.protocol.request import ChatRequest
from gorgon.protocol.tools.enforceable import enforceable_functions
from gorgon.protocol.tools.formats import tool_support
from gorgon.protocol.tools.grammar import tool_grammar
from gorgon.protocol.tools.reader import CallReader
from gorgon.runtime.results import Delta
from gorgon.runtime.text.chat_prompt import ChatPrompt
from gorgon.runtime.text.grammar import UnenforceableFormat
from gorgon.runtime.text.tokenizer import Tokenizer


def chat_prompt(tokenizer: Tokenizer, request: ChatRequest, defaults: Mapping[str, Any]) -> ChatPrompt:
    """Returns the prompt that the request is answered from."""
    tools = request.tools if request.callable_functions() else []
    messages, variables = template_input(tokenizer, tool_support(tokenizer, tools), request.messages, tools)
    variables = {**request.template_variables, **variables}
    return ChatPrompt(tokenizer, messages, variables, _is_bound(request, defaults), request.continue_final_message)


class ChatExchange(Exchange):
    def __init__(self, engine: EngineInterface, request: ChatRequest, defaults: Mapping[str, Any]) -> None:
        tokenizer = engine.tokenizer
        super().__init__(engine, {**defaults, **request.options}, request.choices, request.stream)
        self._readers: list[CallReader] = []
        functions = request.callable_functions()
        answer_format = self._options.get("response_format")
        prompt = chat_prompt(tokenizer, request, defaults)
        refuse_if_hopeless(engine, prompt.text)
        if functions:
            functions = enforceable_functions(functions)
            call_format = tool_support(tokenizer, request.tools).format
            grammar = tool_grammar(
                tokenizer,
                call_format,
                functions,
                required=request.tool_choice == "required",
                parallel=request.parallel_tool_calls,
                answer_format=answer_format,
                in_thought=prompt.in_thought,
            )
            self._options["response_format"] = {"type": "grammar", "grammar": grammar, "strict": False}
            stop = self._options.get("stop", ())
            self._readers = [
                CallReader(tokenizer, call_format, functions, stop, prompt.in_thought, bool(answer_format))
                for _ in range(request.choices)
            ]
        try:
            for number in range(request.choices):
                self._jobs.append(engine.prepare(prompt, self._new_sink(), self._choice_options(number)))
        except UnenforceableFormat as error:
            if not functions:
                raise
            place = "tools or response_format" if answer_format else "tools"
            raise InvalidField("tools", f"a schema in {place} cannot be enforced: {error.cause}; correct it") from error
        may_reason = request.separates_reasoning and not _is_bound(request, defaults)
        self._reasoning = [ReasoningReader(prompt.in_thought) for _ in range(request.choices) if may_reason]

    def _read(self, index: int, delta: Delta) -> Reading:
        """Returns what is new in a choice. It takes each of a stream's deltas in turn, or else the whole output."""
        text, calls = self._readers[index].take(delta) if self._readers else (delta.text, [])
        reasoning = ""
        if self._reasoning:
            reasoning, text = self._reasoning[index].take(text, ended=bool(delta.finish_reason))
        called = delta.finish_reason == "stop" and self._readers and self._readers[index].has_whole_calls
        return Reading(reasoning, text, calls, "tool_calls" if called else delta.finish_reason)


def _is_bound(request: ChatRequest, defaults: Mapping[str, Any]) -> bool:
    """Whether a grammar holds the answer from its first token."""
    answer_format = {**defaults, **request.options}.get("response_format")
    return request.tool_choice == "required" or bool(answer_format and answer_format.get("type") != "text")
