"""Streams a conversation's answers to stdout, and words their figures."""

import contextlib
import logging
import sys

from gorgon.cli.output import write
from gorgon.cli.terminal.answer_text import answer_text
from gorgon.cli.terminal.conversation import Conversation
from gorgon.runtime.results import Output

_logger = logging.getLogger(__name__)


class Session:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation
        self._engine = conversation.engine
        self.speed = "No answer yet."
        self.details = ""
        self._gain = ""  # in the last answer

    @property
    def drafting(self) -> str:
        drafters = self._engine.drafter_note
        return f"Drafting with {drafters}{self._gain}" if drafters else "Speculation is off"

    def answer(self, question: str) -> None:
        """An interrupted answer stays in the conversation as far as it was shown."""
        deltas = []
        prompt = self.conversation.prompt(question)
        options = self.conversation.chat.options
        stream = self._engine.stream(prompt, **options)
        text = answer_text(self._engine.tokenizer, prompt, options)
        try:
            with contextlib.closing(stream):
                for delta in stream:
                    deltas.append(delta)
                    write(text.take(delta), sys.stdout)
        finally:
            print(flush=True)
            if deltas:
                self.conversation.record(question, text.kept)
                self._note_figures(Output.join(deltas))

    def _note_figures(self, output: Output) -> None:
        self.speed = f"{output.tokens_per_second:.1f} tokens/s, {output.tokens_per_step:.2f} tokens/step"
        self._gain = _gain(output, self._engine.statistics().plain_step_seconds)
        self.details = (
            f"; {len(output.token_ids)} tokens after a prompt of {output.prompt_tokens} "
            f"({output.cached_tokens} cached) read in {output.prefill_seconds:.2f} s"
        )
        if output.finish_reason == "length":
            context = self._engine.context_window_size
            if output.prompt_tokens + len(output.token_ids) >= context:
                _logger.warning("the answer was cut, since the context of %d tokens is full", context)
            else:
                _logger.warning("the answer was cut, since max_tokens is %d", len(output.token_ids))


def _gain(output: Output, plain_step_seconds: float | None) -> str:
    if not output.steps:
        return ""
    saved = f": {1 - 1 / max(output.tokens_per_step, 1):.0%} fewer passes of the model"
    if not plain_step_seconds:
        return saved
    return f"{saved}, and an estimated {output.tokens_per_second * plain_step_seconds:.1f}x the speed of plain decoding"
