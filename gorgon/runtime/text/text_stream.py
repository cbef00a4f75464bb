"""Turns tokens into text as they arrive, holding back only what a later token could still change."""

import codecs
from collections.abc import Mapping, Sequence
from itertools import islice

from gorgon.runtime.text.tokenizer import Tokenizer

_MAX_PENDING_BYTES = 3  # of an incomplete UTF-8 character


class TextStream:
    """Detokenises one answer incrementally. The work per token does not grow with the text.

    With `continues_prompt`, the pieces join up to what the answer adds to the prompt's text, leading space included.
    Without, they join up to `tokenizer.decode` of the answer. Either way they end before the first stop string.
    Special tokens have no text, except that given in `shown`. Shown or not, one counts for stop strings only if one of
    them spells it out whole.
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
        self._outputs: list[str] = []  # what each held character gives once it is released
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
        if self._tokenizer.has_text(token_id):
            return self._release(self._decode(token_id))
        shown = self._shown.get(token_id, "")
        self._first = self._first and not shown
        spelling = self._tokenizer.added_tokens.get(token_id, "")
        if any(spelling in stop for stop in self._stops) and spelling:
            return self._release(spelling, outputs=[shown, *[""] * (len(spelling) - 1)])
        if not self._held:
            return shown
        self._outputs[-1] += shown
        return ""

    def finish(self) -> str:
        """Ends the answer and returns the text that was held back."""
        return "" if self.stopped else self._release(self._utf8.decode(b"", final=True), final=True)

    def _decode(self, token_id: int) -> str:
        piece = self._tokenizer.token_bytes(token_id, self._first)
        self._first = False
        return self._utf8.decode(piece)

    def _release(self, new_text: str, final: bool = False, outputs: Sequence[str] = ()) -> str:
        """`outputs` has an entry for each character, if those do not stand for themselves."""
        if not self._stops:
            return new_text
        text = self._held + new_text
        self._outputs += outputs or new_text
        # Of those that start together, the shortest was complete first.
        if matches := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            safe, self.matched_stop = min(matches)
        else:
            safe = len(text) if final else unfinished(text, *self._stops)
        self._held = text[safe:]
        released = "".join(self._outputs[:safe])
        del self._outputs[:safe]
        return released


def unfinished(text: str, *stops: str) -> int:
    """Returns the start of the longest ending of `text` that could grow into a stop, or else the text's length.

    It looks no further than that start, so a stream that releases what comes before tries each character once.
    """
    longest = max(map(len, stops), default=0)
    for start in range(max(len(text) - longest + 1, 0), len(text)):
        ending = text[start:]
        if any(stop.startswith(ending) and stop != ending for stop in stops):
            return start
    return len(text)
