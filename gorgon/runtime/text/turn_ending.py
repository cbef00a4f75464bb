"""Finds the token with which a chat template ends the assistant's turn."""

from collections.abc import Callable, Mapping
from os.path import commonprefix
from typing import Any

from gorgon.errors import GorgonError
from gorgon.runtime.text.chat_template import Chat, check_messages
from gorgon.runtime.text.past_thoughts import THOUGHT

_KNOWN_ENDINGS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")
_QUESTION = {"role": "user", "content": "Gorgon0question"}
_ANSWER = {"role": "assistant", "content": "Gorgon0answer"}
_FUNCTION = {"name": _ANSWER["content"], "arguments": {}}
_CALL = {"role": "assistant", "tool_calls": [{"id": "Gorgon0id", "type": "function", "function": _FUNCTION}]}


def end_of_turn_ids(render: Callable[[Chat, Mapping[str, Any]], str], added_tokens: Mapping[int, str]) -> list[int]:
    """Returns the added token that the template puts after an answer, or else those known to end a turn."""

    def after_question(*messages: Mapping[str, Any], opens_answer: bool = False) -> str:
        try:
            text = render(check_messages([_QUESTION, *messages]), {"add_generation_prompt": opens_answer})
        except GorgonError:
            return ""  # a broken template must not stop raw completion
        return text.partition(_QUESTION["content"])[2]

    def longest(matches: Callable[[str], bool]) -> list[int]:
        found = [token_id for token_id, token in added_tokens.items() if token and matches(token)]
        return [max(found, key=lambda token_id: len(added_tokens[token_id]))] if found else []

    # Some templates close a thought with the token that closes an answer. Stopping there would cut the turn short.
    opening = after_question(opens_answer=True)
    inside = ""
    for turn in (_ANSWER, _CALL):
        before, found, _ = after_question({**turn, THOUGHT: "Hm"}).partition(_ANSWER["content"])
        inside += before[len(commonprefix([opening, before])) :] if found else ""  # noqa: RUF071 (not paths)

    # Some templates end an answer only by opening the next turn.
    alone, followed = (after_question(_ANSWER, *more).partition(_ANSWER["content"])[2] for more in ([], [_QUESTION]))
    first = longest(alone.lstrip().startswith) or longest(followed.lstrip().startswith)
    if not first:
        return [token_id for token_id, token in added_tokens.items() if token in _KNOWN_ENDINGS]
    if added_tokens[first[0]] not in inside:
        return first
    last = longest(alone.rstrip().endswith)
    return last if last and added_tokens[last[0]] not in inside and not alone.endswith(opening) else []
