"""Turns tokens into text as they arrive, holding back only what a later token could still change."""

import codecs
from collections.abc import Mapping, Sequence
from itertools import compress, islice

from gorgon.runtime.text.tokenizer import Tokenizer

_MAX_PENDING_BYTES = 3  # of an incomplete UTF-8 character


class TextStream:
    """Detokenises one answer incrementally. The work per token does not grow with the text.

    With `continues_prompt`, the pieces join up to what the answer adds to the prompt's text, leading space included.
    Without, they join up to `tokenizer.decode` of the answer. Either way they end before the first stop string.
    Special tokens have no text, except that given in `shown`. A stop string that spells one out still matches it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        continues_prompt: bool = True,
        shown: Mapping[int, str] | None = None,
    ) -> None:
        self.matched_stop: str | None = None
        self._tokenizer = tokenizer
        self._shown = shown or {}
        stops = [stop] if isinstance(stop, str) else stop
        self._stops = [text for text in stops if text]
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._first = True
        self._held = ""  # text that may turn out to start a stop string
        self._visible: list[bool] = []  # for each held character; those of a special token are not
        if continues_prompt:
            # The prompt may end inside a character that the answer completes.
            tail = list(islice(filter(tokenizer.has_text, reversed(prompt_ids)), _MAX_PENDING_BYTES))
            for token_id in reversed(tail):
                self._decode(token_id)

    @property
    def stopped(self) -> bool:
        return self.matched_stop is not None

    def push(self, token_id: int) -> str:
        """Takes the next token and returns the text that is now safe to send."""
        if self.stopped:
            return ""
        if special := self._special_in_stops(token_id):
            return self._release(special, final=False, visible=False)
        return self._release(self._decode(token_id), final=False)

    def finish(self) -> str:
        """Ends the answer and returns the text that was held back."""
        return "" if self.stopped else self._release(self._utf8.decode(b"", final=True), final=True)

    def _special_in_stops(self, token_id: int) -> str:
        """Returns the spelling of a token that has no text, if a stop string holds it."""
        if not self._stops or self._tokenizer.has_text(token_id) or token_id in self._shown:
            return ""
        spelling = self._tokenizer.added_tokens.get(token_id, "")
        return spelling if any(spelling in stop for stop in self._stops) else ""

    def _decode(self, token_id: int) -> str:
        if self._tokenizer.has_text(token_id):
            piece = self._tokenizer.token_bytes(token_id, self._first)
        elif token_id in self._shown:
            piece = self._shown[token_id].encode()
        else:
            return ""
        self._first = False
        return self._utf8.decode(piece)

    def _release(self, new_text: str, final: bool, visible: bool = True) -> str:
        if not self._stops:
            return new_text
        text = self._held + new_text
        visibility = self._visible + [visible] * len(new_text)
        # Of those that start together, the shortest was complete first.
        if matches := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            safe, self.matched_stop = min(matches)
        else:
            safe = len(text) if final else min(unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        self._visible = visibility[safe:]
        return "".join(compress(text[:safe], visibility))


def unfinished(text: str, stop: str) -> int:
    """Returns the start of the longest ending of `text` that could grow into `stop`, or else the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
