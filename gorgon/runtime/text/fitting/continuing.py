"""Renders a chat whose last message the model is to continue."""

from collections.abc import Callable, Mapping
from typing import Any

from gorgon.errors import GorgonError
from gorgon.runtime.text.chat_template import Chat

_END_MARK = "GORGON0CONTINUES0HERE"


def check_continuable(chat: Chat) -> None:
    last = chat[-1]
    if last["role"] != "assistant" or last.get("tool_calls"):
        raise GorgonError(
            "only an assistant's message without tool calls can be continued; "
            "end the chat with one, or leave out continue_final_message"
        )


def render_continued(render: Callable[..., str], chat: Chat, variables: Mapping[str, Any]) -> str:
    """Returns the prompt up to the end of the last message's content, as transformers does."""
    check_continuable(chat)
    *earlier, last = chat
    # The space after the mark shows whether the template trims content.
    marked = {**last, "content": f"{last['content']}{_END_MARK} "}
    text, found, rest = render([*earlier, marked], {**variables, "add_generation_prompt": False}).rpartition(_END_MARK)
    if not found:
        raise GorgonError("the model's chat template drops the last message, so it cannot be continued; send raw text")
    return text if rest.startswith(" ") else text.rstrip()
