"""A chat with a model, and the part of it that fits the context."""

import contextlib
import logging
import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from gorgon.engine import Engine, Prompt
from gorgon.errors import PromptTooLong
from gorgon.runtime.text.chat_images import image_part

_logger = logging.getLogger(__name__)

_PROBE = "Hi"  # stands in for a question that is yet to come
# The room that is kept for an answer: a share of the context, which `max_tokens` may raise up to the larger share.
_USUAL_ANSWER_SHARE = 1 / 4
_LARGEST_ANSWER_SHARE = 1 / 2
_LONG_ANSWER = 4096  # tokens; a large context need not keep a whole share free
# Dropping a turn voids the prefix cache. This much more is freed, so that the next turns do not prefill all again.
_SLACK_SHARE = 1 / 8


class Turn(NamedTuple):
    question: str
    answer: str
    images: tuple[str, ...] = ()  # shown with the question, as data URLs


@dataclass(frozen=True)
class Chat:
    """All that the user has said and set, including the turns that no longer fit the context."""

    system: str | None = None
    turns: tuple[Turn, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)  # of each request

    def messages(self, first_turn: int = 0) -> list[dict[str, Any]]:
        messages: list[dict[str, Any]] = [] if self.system is None else [{"role": "system", "content": self.system}]
        for turn in self.turns[first_turn:]:
            messages.append(_question(turn.question, turn.images))
            messages.append({"role": "assistant", "content": turn.answer})
        return messages


class Conversation:
    """Makes the prompt for each question. If it is `raw`, that is the question alone, and no turns are kept."""

    def __init__(self, engine: Engine, chat: Chat, raw: bool) -> None:
        self.engine = engine
        self.chat = chat
        self.raw = raw
        self.images: tuple[str, ...] = ()  # for the next question
        self._first_turn = 0  # the model no longer sees those before it

    def attach(self, url: str) -> None:
        """Adds an image to the next question, or raises if the model cannot see it."""
        images = (*self.images, url)
        self._length([_question(_PROBE, images)], self.chat)
        self.images = images

    def check(self, chat: Chat) -> None:
        """Raises what every turn would, such as a bad option, or a system message that the template refuses."""
        self._length(_PROBE if self.raw else _probing(replace(chat, turns=())), chat)
        if chat.turns:
            with contextlib.suppress(PromptTooLong):  # the next question drops the oldest
                self._length(_probing(chat), chat)

    def change(self, **fields: Any) -> None:
        """Changes fields of the chat, or raises and leaves it as it was."""
        chat = replace(self.chat, **fields)
        self.check(chat)
        self.chat = chat
        if "turns" in fields:
            self._first_turn = 0

    def record(self, question: str, answer: str) -> None:
        if not self.raw:
            self.chat = replace(self.chat, turns=(*self.chat.turns, Turn(question, answer, self.images)))
        self.images = ()

    def reset(self) -> None:
        self.change(turns=())
        self.images = ()

    def prompt(self, question: str) -> Prompt:
        """Drops the oldest turns where they leave the answer too little room. A question that cannot fit drops none."""
        if self.raw:
            return question
        context = self.engine.context_window_size
        limit = context - self._answer_room()
        end = len(self.chat.turns)
        if self._first_turn < end and not self._fits(question, self._first_turn, limit):
            self._length(self._asking(question, end), self.chat)  # raises if the question is too long by itself
            limit -= int(context * _SLACK_SHARE)
            first = bisect_left(range(end), True, self._first_turn, key=lambda turn: self._fits(question, turn, limit))
            _logger.warning(
                "the context of %d tokens is full, so the model no longer sees the oldest %s of %d",
                context,
                count_turns(first),
                end,
            )
            self._first_turn = first
        return self._asking(question, self._first_turn)

    def _asking(self, question: str, first_turn: int) -> list[dict[str, Any]]:
        return [*self.chat.messages(first_turn), _question(question, self.images)]

    def _answer_room(self) -> int:
        context = self.engine.context_window_size
        if max_tokens := self.chat.options.get("max_tokens"):
            return min(max_tokens, math.ceil(context * _LARGEST_ANSWER_SHARE))
        return min(_LONG_ANSWER, math.ceil(context * _USUAL_ANSWER_SHARE))

    def _fits(self, question: str, first_turn: int, limit: int) -> bool:
        try:
            return self._length(self._asking(question, first_turn), self.chat) <= limit
        except PromptTooLong:
            return False

    def _length(self, prompt: Prompt, chat: Chat) -> int:
        """Counts the tokens of a request that is checked, but never submitted."""
        return self.engine.prepare(prompt, lambda event: None, chat.options).prompt_length


def count_turns(count: int) -> str:
    return f"{count} turn{'' if count == 1 else 's'}"


def _probing(chat: Chat) -> list[dict[str, Any]]:
    return [*chat.messages(), _question(_PROBE, ())]


def _question(text: str, images: tuple[str, ...]) -> dict[str, Any]:
    return {"role": "user", "content": [*map(image_part, images), {"type": "text", "text": text}] if images else text}
