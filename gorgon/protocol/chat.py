"""Answers the inner request. Each chat protocol extends this exchange with its own spelling of the answer."""

import math
from collections.abc import Mapping
from typing import Any

from gorgon.protocol.answer_grammar import answer_grammar
from gorgon.protocol.answer_plan import AnswerPlan
from gorgon.protocol.exchange import EngineInterface, Exchange, refuse_if_hopeless
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.fitting import template_input
from gorgon.protocol.reader import AnswerReader
from gorgon.protocol.reading import Reading
from gorgon.protocol.request import ChatRequest
from gorgon.protocol.tools.enforceable import enforceable_functions
from gorgon.protocol.tools.support import tool_support
from gorgon.runtime.results import Delta
from gorgon.runtime.text.chat_images import ChatImages
from gorgon.runtime.text.chat_prompt import ChatPrompt, Place
from gorgon.runtime.text.grammar import JSON_TYPES
from gorgon.runtime.text.matcher import UnenforceableFormat
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.runtime.text.turn_layout import can_think, turn_layout

# For one function's free order. Schemas are relaxed until they fit one grammar in their declared order, but a free
# order may need more symbols than llguidance has. Then the largest functions lose theirs, and last all do.
_MOST_RULES = (math.inf, 100, 0)


def chat_prompt(tokenizer: Tokenizer, request: ChatRequest, defaults: Mapping[str, Any]) -> ChatPrompt:
    """Returns the prompt that the request is answered from."""
    functions = request.callable_functions()
    tools = request.tools if functions else []
    images = ChatImages(tokenizer)
    messages, variables = template_input(tokenizer, tool_support(tokenizer, functions), request.messages, tools, images)
    variables = {**request.template_variables, **variables}
    is_bound = _is_bound(tokenizer, request, defaults)
    return ChatPrompt(tokenizer, messages, variables, is_bound, request.continue_final_message, images)


def prompt_length(engine: EngineInterface, request: ChatRequest, defaults: Mapping[str, Any]) -> int:
    """Counts the tokens of the request's prompt, unless it is far longer than the context."""
    prompt = chat_prompt(engine.tokenizer, request, defaults)
    refuse_if_hopeless(engine, prompt.text)
    return len(prompt.tokens)


class ChatExchange(Exchange):
    def __init__(self, engine: EngineInterface, request: ChatRequest, defaults: Mapping[str, Any]) -> None:
        super().__init__(engine, {**defaults, **request.options}, request.choices, request.stream)
        prompt = chat_prompt(engine.tokenizer, request, defaults)
        refuse_if_hopeless(engine, prompt.text)
        plan = _plan(engine, request, prompt.place, self._options.get("response_format"))
        if plan.functions:
            self._prepare_with_calls(prompt, plan)
        else:
            self._prepare(prompt, answer_grammar(plan) if _is_framed_json(plan) else None)
        stop = self._options.get("stop", ())
        self._prefill = prompt.tokens if prompt.continues else ()
        self._readers = [
            AnswerReader(plan, stop, request.separates_reasoning, self._prefill) for _ in range(request.choices)
        ]

    def _read(self, index: int, delta: Delta) -> Reading:
        """Returns what is new in a choice. It takes each of a stream's deltas in turn, or else the whole output."""
        return self._readers[index].take(delta)

    def _prepare(self, prompt: ChatPrompt, grammar: str | None) -> None:
        if grammar:
            self._options["response_format"] = {"type": "grammar", "grammar": grammar, "strict": False}
        self._answers.clear()  # of an attempt that failed
        options = map(self._choice_options, range(self._choices))
        self._jobs = [self.engine.prepare(prompt, self._new_sink(), each) for each in options]

    def _prepare_with_calls(self, prompt: ChatPrompt, plan: AnswerPlan) -> None:
        for most_rules in _MOST_RULES:
            try:
                return self._prepare(prompt, answer_grammar(plan, most_rules))
            except UnenforceableFormat as error:
                cause = error.cause
        place = "tools or response_format" if plan.answer_format else "tools"
        raise InvalidField("tools", f"a schema in {place} cannot be enforced: {cause}; correct it")


def _plan(engine: EngineInterface, request: ChatRequest, place: Place, answer_format: Any) -> AnswerPlan:
    if answer_format and place is Place.CONTENT:
        raise InvalidField(
            "response_format", "a response format cannot hold content that has begun; drop one of the two"
        )
    tokenizer = engine.tokenizer
    functions = request.callable_functions()
    return AnswerPlan(
        tokenizer,
        turn_layout(tokenizer),
        place,
        call_format=tool_support(tokenizer, functions).format if functions else None,
        functions=enforceable_functions(functions, engine.limits_formats),
        must_call=request.tool_choice == "required",
        parallel=request.parallel_tool_calls,
        answer_format=answer_format,
    )


def _is_framed_json(plan: AnswerPlan) -> bool:
    """Returns whether the answer is JSON that a thought or a marker may come before."""
    is_json = plan.answer_format is not None and plan.answer_format.get("type") in JSON_TYPES
    return is_json and bool(plan.place is not Place.REPLY or plan.layout.content_start)


def _is_bound(tokenizer: Tokenizer, request: ChatRequest, defaults: Mapping[str, Any]) -> bool:
    """Returns whether a grammar holds the answer from its first token, and so leaves no room for a thought."""
    kind = ({**defaults, **request.options}.get("response_format") or {}).get("type", "text")
    if kind not in ("text", *JSON_TYPES):
        return True
    variables = request.template_variables
    # Clients send an effort to any model. One that strayed into a thought without knowing its end could never answer.
    thinks = variables.get("enable_thinking", variables.get("reasoning_effort")) and can_think(tokenizer)
    return (request.tool_choice == "required" or kind != "text") and not (thinks or request.continue_final_message)
