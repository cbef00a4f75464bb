"""A chat as the model reads it, and the place in the assistant's turn at which its answer starts."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any

from gorgon.runtime.images.base import PromptImage
from gorgon.runtime.text.chat_images import ChatImages
from gorgon.runtime.text.chat_template import Chat, check_messages
from gorgon.runtime.text.fitting.continuing import check_continuable
from gorgon.runtime.text.tokenizer import Tokenizer
from gorgon.runtime.text.turn_layout import turn_layout


class Place(Enum):
    START = auto()  # a thought may come first
    THOUGHT = auto()
    REPLY = auto()  # content or calls come, and no thought
    CONTENT = auto()  # the content has begun


class ChatPrompt:
    """A chat that is rendered at once, and tokenised on first use.

    A `bound` answer is held to a response format from its first token, so the model could never close a thought.
    Thinking is then turned off, unless the variables insist on it. An answer that `continues` goes on from the last
    message. `images` holds those whose marks are in the messages.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        bound: bool,
        continues: bool = False,
        images: ChatImages | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._images = images or ChatImages(tokenizer)
        self._bound = bound
        self._prefill_place: Place | None = None
        self.continues = continues
        if bound:
            variables = {"enable_thinking": False, **variables}
        variables = {**variables, "continue_final_message": False}
        if continues:
            self.text, self._prefill_place = self._continued(check_messages(messages), variables)
        else:
            self.text = tokenizer.render_chat(messages, **variables)
        self.text = self._images.expanded(self.text)
        if bound and self._is_in_thought() and not variables["enable_thinking"]:  # the template has no such switch
            space = "\n\n" if self.text[-1].isspace() else ""
            self.text = self.text.rstrip() + space + turn_layout(tokenizer).thought_end + space

    @cached_property
    def tokens(self) -> list[int]:
        return self._tokenizer.encode_rendered(self.text)

    @cached_property
    def images(self) -> tuple[PromptImage, ...]:
        return self._images.placed(self.tokens)

    @cached_property
    def place(self) -> Place:
        if self._prefill_place is Place.CONTENT:
            return Place.CONTENT
        if self._bound:
            return Place.REPLY
        return Place.THOUGHT if self._is_in_thought() else self._prefill_place or Place.START

    def _is_in_thought(self) -> bool:
        if self._prefill_place:
            return self._prefill_place is Place.THOUGHT
        return self.text.rstrip().endswith(turn_layout(self._tokenizer).thought_start)

    def _continued(self, chat: Chat, variables: Mapping[str, Any]) -> tuple[str, Place | None]:
        """Returns the prompt, and where its prefill ends.

        A thought is written after the generation prompt, since templates would close it or drop it.
        """
        check_continuable(chat)
        layout = turn_layout(self._tokenizer)
        *earlier, last = chat
        content = last["content"]
        thought = last.get("reasoning_content")
        if not content and thought and isinstance(thought, str):
            content = layout.thought_start + thought
        if earlier and not content:  # nothing has been written, so the answer starts as any other does
            return self._tokenizer.render_chat(earlier, **variables), None
        if not (earlier and content.lstrip().startswith(layout.thought_start)):
            return self._tokenizer.render_chat(chat, **{**variables, "continue_final_message": True}), Place.CONTENT
        thought, end, reply = content.lstrip().removeprefix(layout.thought_start).partition(layout.thought_end)
        prompt = self._tokenizer.render_chat(earlier, **{**variables, "enable_thinking": True})
        if prompt.rstrip().endswith(layout.thought_start):
            thought = thought.lstrip() if prompt[-1].isspace() else thought
        else:
            prompt += layout.thought_start
        start = layout.content_start if reply.strip() else ""
        untrusted = self._tokenizer.untrusted
        prompt += untrusted(thought) + end + start + untrusted(reply.removeprefix(start))
        return prompt, Place.CONTENT if reply.strip() else Place.REPLY if end else Place.THOUGHT
