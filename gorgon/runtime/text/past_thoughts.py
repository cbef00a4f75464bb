"""Finds the thought in a message that a client sends back, under any of the names that servers give it."""

from collections.abc import Mapping
from typing import Any

THOUGHT = "reasoning_content"  # Gorgon's own name
THOUGHT_FIELDS = (THOUGHT, "thinking", "reasoning", "reasoning_text", "reasoning_details", "thinking_blocks")
_PART_TYPES = ("thinking", "think", "reasoning", "reasoning_text", "redacted_thinking")
_TEXT_KEYS = ("thinking", "think", "reasoning", "text", "summary")


def is_thought_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def past_thought(message: Mapping[str, Any]) -> str:
    """Returns the first thought that is not encrypted. Clients send the same one under several names."""
    content = message.get("content")
    parts = list(filter(is_thought_part, content)) if isinstance(content, list | tuple) else []
    for value in (*map(message.get, THOUGHT_FIELDS), parts):
        if text := "\n".join(filter(None, map(_block_text, _listed(value)))):
            return text
    return ""


def _block_text(block: Any) -> str:
    if isinstance(block, Mapping):
        block = next(filter(None, map(block.get, _TEXT_KEYS)), None)
    # Mistral's thinking parts hold text parts in turn, and so do OpenAI's summaries.
    texts = (piece.get("text") if isinstance(piece, Mapping) else piece for piece in _listed(block))
    return "\n".join(text for text in texts if isinstance(text, str))


def _listed(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else [value]
