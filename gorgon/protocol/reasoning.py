"""Splits the `<think>` passage that opens a reasoning model's answer from the rest, as it arrives."""

from collections.abc import Sequence
from itertools import takewhile

from gorgon.runtime.text_stream import unfinished
from gorgon.runtime.tokenizer import Tokenizer

_OPEN, _CLOSE = "<think>", "</think>"
_TAIL = 16  # tokens; enough for the tag and some space, spelled byte by byte


class ReasoningReader:
    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        # Some templates open the passage themselves. Text before a special token belongs to an earlier turn.
        tail = list(takewhile(tokenizer.has_text, reversed(prompt_ids[-_TAIL:])))
        self._unread = _OPEN if tokenizer.decode(reversed(tail)).rstrip().endswith(_OPEN) else ""
        self._deciding, self._thinking, self._after_tag = True, False, False

    def take(self, text: str, ended: bool) -> tuple[str, str]:
        """The new reasoning and the new content. Space next to a tag is neither."""
        text, self._unread, reasoning = self._unread + text, "", ""
        if self._deciding:
            start = text.lstrip()
            if start.startswith(_OPEN):
                text, self._thinking, self._after_tag = start.removeprefix(_OPEN), True, True
            elif _OPEN.startswith(start) and not ended:
                self._unread = text
                return "", ""
            self._deciding = False
        if self._thinking:
            thought, closed, text = self._trimmed(text).partition(_CLOSE)
            reasoning = (thought if closed or ended else thought[: unfinished(thought, _CLOSE)]).rstrip()
            if not closed:
                self._unread = thought[len(reasoning) :]
                return reasoning, ""
            self._thinking, self._after_tag = False, True
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
