"""Fits a chat's past tool calls and their results to the template."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gorgon.runtime.text.chat_template import Chat
from gorgon.runtime.text.fitting.probe import Probe
from gorgon.runtime.text.past_thoughts import THOUGHT

_Message = dict[str, Any]

_ID_LENGTH = 9
# Results that answer no call: after a turn without calls, and after all calls have their answers.
_UNASKED = ("user result+nameless", "user assistant result+nameless")
_SURPLUS = ("user call result result+nameless",)


def fit_calls(probe: Probe, chat: Chat) -> Chat:
    fitted: Chat = []
    for turn, results in _rounds(chat):
        if turn and "tool_calls" in turn and probe.accepts("user call result"):
            fitted += _fit_round(probe, turn, results)
        else:
            fitted += [turn] if turn else []
            fitted += (_fit_stray(probe, result, _UNASKED) for result in results)
    return fitted


def name_results(chat: Chat) -> None:
    """Gives each result the name of the function whose call it answers."""
    for turn, results in _rounds(chat):
        calls = turn.get("tool_calls", []) if turn else []
        for result, index in zip(results, _answered(calls, results), strict=True):
            if index is not None:
                result.setdefault("name", calls[index]["function"]["name"])


def decoded_arguments(arguments: Any) -> Any:
    """Returns the object that a JSON string holds. Any other string stays, such as one that max_tokens cut short."""
    try:
        decoded = json.loads(arguments or "{}") if isinstance(arguments, str) else None
    except (ValueError, RecursionError):
        return arguments
    return decoded if isinstance(decoded, dict) else arguments


def result_as_text(result: _Message) -> str:
    return f"<tool_response>\n{result['content']}\n</tool_response>"


def _rounds(chat: Chat) -> Iterator[tuple[_Message | None, Chat]]:
    """Yields each turn with the results that follow it. Results that open the chat follow None."""
    turn = None
    for are_results, messages in groupby(chat, key=lambda message: message["role"] == "tool"):
        if are_results:
            yield turn, list(messages)
            turn = None
        else:
            *earlier, turn = messages
            yield from ((message, []) for message in earlier)
    if turn:
        yield turn, []


def _answered(calls: list[_Message], results: Chat) -> list[int | None]:
    """Returns the index of the call that each result answers: by its id, or else the first that has no answer."""
    by_id: defaultdict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        by_id[str(call.get("id"))].append(index)
    waiting = (by_id[str(result.get("tool_call_id"))] for result in results)
    linked = [indices.popleft() if indices else None for indices in waiting]
    unanswered = iter(sorted(set(range(len(calls))) - set(linked)))
    return [next(unanswered, None) if index is None else index for index in linked]


def _fit_round(probe: Probe, turn: _Message, results: Chat) -> Chat:
    calls = turn["tool_calls"]
    indices = _answered(calls, results)
    answers = {index: result for index, result in zip(indices, results, strict=True) if index is not None}
    surplus = [result for index, result in zip(indices, results, strict=True) if index is None]
    strays = [_fit_stray(probe, result, _SURPLUS) for result in surplus]
    for index, call in enumerate(calls):
        _fit_call(probe, call, index, answers.get(index))
    fitted = _text_before_calls(probe, turn)
    if len(calls) == 1 or probe.accepts("user calls result result"):
        return [*fitted, turn, *answers.values(), *strays]
    for index, call in enumerate(calls):
        fitted.append({**(turn if index == 0 else {"role": turn["role"], "content": ""}), "tool_calls": [call]})
        fitted += [answers[index]] if index in answers else []
    return fitted + strays


def _fit_call(probe: Probe, call: _Message, index: int, result: _Message | None) -> None:
    function = call["function"]
    if not probe.accepts("user call+string result"):
        function["arguments"] = decoded_arguments(function["arguments"])
    if not isinstance(function["arguments"], dict) and not probe.accepts("user call+cut result"):
        function["arguments"] = {}
    if not probe.accepts("user call+no-id result+no-id", "user call+long-id result"):
        call["id"] = _fit_id(probe, call.get("id") or f"call_{index}")
        if result:
            result["tool_call_id"] = call["id"]
    if result and not probe.accepts("user call result+nameless"):
        result.setdefault("name", function["name"])


def _fit_id(probe: Probe, call_id: Any) -> str:
    """Returns nine letters or digits for a template that insists on those, as Mistral's do."""
    text = str(call_id)
    if (len(text) == _ID_LENGTH and text.isalnum()) or probe.accepts("user call+long-id result"):
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _text_before_calls(probe: Probe, turn: _Message) -> Chat:
    """Takes the content out of a turn with calls if it would be lost there, and returns the turn that holds it."""
    text = turn["content"]
    if not text:
        return []
    if not probe.accepts("user call+text result"):
        turn["content"] = ""
        return [{"role": turn["role"], "content": text}]
    has_one_place = probe.accepts("user call+thought result") and not probe.accepts("user call+text+thought result")
    if turn.get(THOUGHT) and has_one_place:
        turn.update({"content": "", THOUGHT: f"{turn[THOUGHT]}\n\n{text}"})
    return []


def _fit_stray(probe: Probe, result: _Message, sketches: tuple[str, ...]) -> _Message:
    """Fits a result that answers no call of the turn before it."""
    if not probe.accepts(*sketches):
        return {"role": "user", "content": result_as_text(result)}
    if not probe.accepts("user result+no-id"):
        result["tool_call_id"] = _fit_id(probe, result.get("tool_call_id", ""))
    return result
