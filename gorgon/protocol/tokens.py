"""What a response says about single tokens: their log-probabilities, and which drafter proposed them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, cast

from gorgon.protocol.pieces import LazyList
from gorgon.runtime.results import Delta, TokenLogprobs
from gorgon.runtime.text.text_stream import TextStream
from gorgon.runtime.text.tokenizer import Tokenizer

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is OpenAI's stand-in


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    text: str  # the characters that it completes
    offset: int  # where that text starts in the choice's text
    source: str
    logprobs: TokenLogprobs | None
    first: bool  # whether it opens a text, and so may have lost its leading space


class TokenLog:
    """Releases each token with its text, so that the end-of-turn token and a stop string's are never reported."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int] = (), offset: int = 0) -> None:
        """`prompt_ids` is given for an answer that continues its prompt."""
        self._tokenizer = tokenizer
        self._first = not prompt_ids
        self._text = TextStream(tokenizer, prompt_ids)
        self._held: deque[Token] = deque()
        self._spelled = offset  # the end of the text of the tokens that were added
        self._sent = offset  # the end of the text that the deltas have carried

    def add(self, token_id: int, source: str, logprobs: TokenLogprobs | None) -> Token:
        token = Token(token_id, self._text.push(token_id), self._spelled, source, logprobs, self._first)
        self._spelled += len(token.text)
        self._first = self._first and not self._tokenizer.has_text(token_id)
        return token

    def take(self, delta: Delta) -> list[Token]:
        """Takes in a step, and returns the tokens whose text has now been sent."""
        ids = delta.token_ids
        if delta.finish_reason == "stop" and ids and ids[-1] in self._tokenizer.stop_ids:
            ids = ids[:-1]
        self._held += map(self.add, ids, delta.sources, delta.logprobs or repeat(None))
        self._sent += len(delta.text)
        released = []
        while self._held and self._held[0].offset + max(1, len(self._held[0].text)) <= self._sent:
            released.append(self._held.popleft())
        if delta.finish_reason:
            whole = self._spelled <= self._sent  # else a stop string cut the text
            rest = [token for token in self._held if whole or token.offset < self._sent]
            released += [replace(token, text=token.text[: self._sent - token.offset]) for token in rest]
        return released


def token_sources(tokens: Sequence[Token]) -> Sequence[dict[str, str]]:
    return LazyList(lambda token: {"text": token.text, "source": token.source}, tokens)


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[Token]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float, first: bool) -> dict[str, Any]:
        spelling = list(tokenizer.token_bytes(token_id, first))
        return {"token": _name(tokenizer, token_id, first), "logprob": _finite(logprob), "bytes": spelling}

    def with_rivals(token: Token) -> dict[str, Any]:
        logprobs = cast(TokenLogprobs, token.logprobs)
        top = [entry(rival, logprob, token.first) for rival, logprob in logprobs.top]
        return entry(token.id, logprobs.logprob, token.first) | {"top_logprobs": top}

    return {"content": LazyList(with_rivals, [token for token in tokens if token.logprobs])}


def completion_logprobs(tokenizer: Tokenizer, tokens: Sequence[Token]) -> dict[str, Any]:
    """Returns a completion's `logprobs`. An echoed prompt's first token has None, as nothing predicts it."""

    def top(token: Token) -> dict[str, float] | None:
        if token.logprobs is None:
            return None
        rivals: dict[str, float] = {}
        for token_id, logprob in (*token.logprobs.top, (token.id, token.logprobs.logprob)):
            rivals.setdefault(_name(tokenizer, token_id, token.first), _finite(logprob))
        return rivals

    return {
        "tokens": [_name(tokenizer, token.id, token.first) for token in tokens],
        "token_logprobs": [_finite(token.logprobs.logprob) if token.logprobs else None for token in tokens],
        "top_logprobs": LazyList(top, tokens),
        "text_offset": [token.offset for token in tokens],
    }


def token_spelling(tokenizer: Tokenizer, token_id: int, first: bool = False) -> bytes:
    """Returns a token's UTF-8. Unlike an answer's text, this shows special tokens."""
    spelling = tokenizer.token_bytes(token_id, first)
    if spelling or tokenizer.has_text(token_id):  # the first is cached, and the second is not
        return spelling
    return tokenizer.added_tokens.get(token_id, "").encode()


def _name(tokenizer: Tokenizer, token_id: int, first: bool) -> str:
    return token_spelling(tokenizer, token_id, first).decode("utf-8", "backslashreplace")


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
