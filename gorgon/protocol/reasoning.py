"""Splits the `<think>` passage that opens a reasoning model's answer from the rest, as it arrives."""

from gorgon.runtime.text.chat_prompt import THOUGHT_END, THOUGHT_START
from gorgon.runtime.text.text_stream import unfinished


class ReasoningReader:
    def __init__(self, in_thought: bool) -> None:
        self._unread = THOUGHT_START if in_thought else ""
        self._deciding = True
        self._thinking = False
        self._after_tag = False

    def take(self, text: str, ended: bool) -> tuple[str, str]:
        """Returns the new reasoning and the new content. Space next to a tag is neither."""
        text = self._unread + text
        self._unread = ""
        reasoning = ""
        if self._deciding:
            start = text.lstrip()
            if start.startswith(THOUGHT_START):
                text = start.removeprefix(THOUGHT_START)
                self._thinking = True
                self._after_tag = True
            elif THOUGHT_START.startswith(start) and not ended:
                self._unread = text
                return "", ""
            self._deciding = False
        if self._thinking:
            thought, closed, text = self._trimmed(text).partition(THOUGHT_END)
            safe = len(thought) if closed or ended else unfinished(thought, THOUGHT_END)
            reasoning = thought[:safe].rstrip()
            if not closed:
                self._unread = thought[len(reasoning) :]
                return reasoning, ""
            self._thinking = False
            self._after_tag = True
        return reasoning, self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip()
            self._after_tag = not text
        return text
