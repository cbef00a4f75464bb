"""The text of an answer, as the terminal shows it and as the conversation keeps it."""

from collections.abc import Mapping
from typing import Any

from gorgon.engine import Prompt
from gorgon.protocol.fitting import plain_prompt
from gorgon.runtime.results import Delta
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.runtime.text.turn_layout import TurnLayout, turn_layout


class AnswerText:
    """Is the text as the model wrote it."""

    kept = ""

    def take(self, delta: Delta) -> str:
        """Returns what to show for a step."""
        self.kept += delta.text
        return delta.text


class _TaggedThought(AnswerText):
    """Shows the thought between the usual tags, and keeps only the content."""

    def __init__(self, tokenizer: Tokenizer, messages: Prompt, options: Mapping[str, Any]) -> None:
        from gorgon.protocol.answer_plan import AnswerPlan  # pydantic is slow to import
        from gorgon.protocol.reader import AnswerReader

        place = plain_prompt(tokenizer, messages, bound="response_format" in options).place
        stop = options.get("stop", ())
        plan = AnswerPlan(tokenizer, turn_layout(tokenizer), place)
        self._reader = AnswerReader(plan, [stop] if isinstance(stop, str) else stop, True, prefill=())
        self._is_thinking = False

    def take(self, delta: Delta) -> str:
        reading = self._reader.take(delta)
        shown = reading.reasoning
        if reading.reasoning and not self._is_thinking:
            shown = f"{TurnLayout.thought_start}\n{shown}"
            self._is_thinking = True
        if reading.content and self._is_thinking:
            shown += f"\n{TurnLayout.thought_end}\n\n"
            self._is_thinking = False
        self.kept += reading.content
        return shown + reading.content


def answer_text(tokenizer: Tokenizer, prompt: Prompt, options: Mapping[str, Any]) -> AnswerText:
    """Special tokens have no text, so a thought that they mark, as in Harmony, would run into the content."""
    if isinstance(prompt, str):
        return AnswerText()
    end = turn_layout(tokenizer).thought_end
    special = (text for token, text in tokenizer.added_tokens.items() if not tokenizer.has_text(token))
    return _TaggedThought(tokenizer, prompt, options) if any(text in end for text in special) else AnswerText()
