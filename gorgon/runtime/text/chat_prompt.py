"""A chat as the model reads it, and whether its answer starts inside a reasoning model's thought."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from gorgon.runtime.text.tokenizer import Tokenizer

THOUGHT_START = "<think>"
THOUGHT_END = "</think>"


class ChatPrompt:
    """A chat that is rendered at once, and tokenised on first use.

    A `bound` answer is held to a response format from its first token, so the model could never close a thought.
    Thinking is then turned off, unless the variables insist on it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        bound: bool,
        continues: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self.continues = continues  # the answer goes on from the last message
        if bound:
            variables = {"enable_thinking": False, **variables}
        self.text = tokenizer.render_chat(messages, **{**variables, "continue_final_message": continues})
        opened = self.text.rstrip().endswith(THOUGHT_START)
        if opened and bound and not variables["enable_thinking"]:  # the template has no such switch
            self.text = f"{self.text.rstrip()}\n\n{THOUGHT_END}\n\n"
        # An end tag that is a special token never shows in the answer's text.
        self.in_thought = opened and not bound and THOUGHT_END in tokenizer.decode(tokenizer.encode(THOUGHT_END))

    @cached_property
    def tokens(self) -> list[int]:
        return self._tokenizer.encode_rendered(self.text)
