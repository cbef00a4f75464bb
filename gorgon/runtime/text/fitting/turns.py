"""Fits the roles and the order of a chat's turns to the template, by merging, folding and alternating them."""

from itertools import takewhile
from typing import Any

from gorgon.runtime.text.chat_template import Chat
from gorgon.runtime.text.fitting.probe import Probe
from gorgon.runtime.text.past_thoughts import THOUGHT

_Message = dict[str, Any]

_DEVELOPER = ("developer user", "system developer user", "user developer user", "user assistant developer user")
_LATE_SYSTEM = ("user system user", "user assistant system user", "system user assistant user system")
# Turns that are merged if a template does not accept them in a row, and the sketches that tell.
_MERGED = {
    ("user", "user"): ("user user", "user assistant user user"),
    ("assistant", "assistant"): ("user assistant assistant user",),
    ("assistant", "call"): ("user assistant call result assistant user",),
}
# What is put between two turns that a template does not accept in a row, and the sketch that tells.
# The fillers have words, since some templates refuse an empty turn and a model would imitate one.
_GREETING = {"role": "user", "content": "Hello."}
_PROMPTING = {"role": "user", "content": "Continue."}
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}
_FILLERS = {
    ("start", "assistant"): (_GREETING, "assistant user"),
    ("start", "call"): (_GREETING, "call result assistant user"),
    ("start", "tool"): (_GREETING, "result assistant user"),
    ("assistant", "call"): (_PROMPTING, "user assistant call result assistant user"),
    ("assistant", "tool"): (_PROMPTING, "user assistant result assistant user"),
    ("call", "user"): (_ACKNOWLEDGEMENT, "user call user"),
    ("tool", "user"): (_ACKNOWLEDGEMENT, "user call result user"),
}


def fit_turns(probe: Probe, chat: Chat) -> Chat:
    chat = [message for message in chat if not _is_refused_as_empty(probe, message)] or chat
    for message in chat:
        if message["role"] == "developer" and not probe.accepts(*_DEVELOPER):
            message["role"] = "system"
    opening = list(takewhile(lambda message: message["role"] == "system", chat))
    rest = chat[len(opening) :]
    if len(opening) > 1 and not probe.accepts("system system user"):
        opening = [_merged(opening)]
    if opening and not probe.accepts("system user" if rest else "system"):
        return _alternated(probe, _merged_runs(probe, chat, fold=True))
    rest = _alternated(probe, _merged_runs(probe, rest, fold=not probe.accepts(*_LATE_SYSTEM)))
    if rest and all(message["role"] != "user" for message in rest) and not probe.accepts("assistant"):
        rest = [_GREETING, *rest]
    if rest and _kind(rest[-1]) == "call" and not probe.accepts("user call") and probe.accepts("user call user"):
        rest = [*rest, _PROMPTING]
    if opening and rest and rest[-1]["role"] != "user" and not probe.accepts("system user assistant"):
        return _in_last_question(opening, rest)
    return opening + rest


def _is_refused_as_empty(probe: Probe, message: _Message) -> bool:
    is_empty = _kind(message) == "assistant" and not message["content"] and not message.get(THOUGHT)
    return is_empty and not probe.accepts("user assistant+empty user")


def _merged_runs(probe: Probe, chat: Chat, fold: bool) -> Chat:
    """Merges the turns of one role in a row that the template refuses.

    With `fold`, a system turn joins the user's turns beside it. Moving it to the top would change the chat's prefix.
    """
    runs: list[Chat] = []
    after_folded = False
    for message in chat:
        folded = fold and message["role"] == "system"
        if folded:
            message["role"] = "user"
        pair = (_kind(runs[-1][-1]) if runs else "start", _kind(message))
        can_merge = pair in _MERGED and (pair[1] != "call" or probe.accepts("user call+text result"))
        if can_merge and (folded or after_folded or not probe.accepts(*_MERGED[pair])):
            runs[-1].append(message)
        else:
            runs.append([message])
        after_folded = folded
    return list(map(_merged, runs))


def _alternated(probe: Probe, chat: Chat) -> Chat:
    alternated = []
    previous = "start"
    for message in chat:
        kind = _kind(message)
        if (previous, kind) in _FILLERS:
            filler, sketch = _FILLERS[previous, kind]
            alternated += [] if probe.accepts(sketch) else [filler]
        alternated.append(message)
        previous = kind
    return alternated


def _in_last_question(opening: Chat, rest: Chat) -> Chat:
    """Keeps the system message where some templates write it: in the last question, but only if that ends the chat."""
    for index in reversed(range(len(rest))):
        if rest[index]["role"] == "user":
            rest[index] = {**_merged([*opening, rest[index]]), "role": "user"}
            return rest
    return [{**_merged(opening), "role": "user"}, *rest]


def _merged(messages: Chat) -> _Message:
    if len(messages) == 1:
        return messages[0]
    merged = {key: value for message in messages for key, value in message.items()}
    for key in merged.keys() & {"content", THOUGHT}:
        merged[key] = "\n\n".join(message[key] for message in messages if message.get(key))
    return merged


def _kind(message: _Message) -> str:
    return "call" if "tool_calls" in message else message["role"]
