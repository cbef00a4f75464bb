"""The prompts of a benchmark, by category."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gorgon.errors import GorgonError
from gorgon.support.files import read_lines

_BUILT_IN = {
    "writing": "Write a short letter thanking a neighbour for watering your plants.",
    "knowledge": "Why does bread rise, and what happens to the yeast in the oven?",
    "coding": "Write a Python function that counts the words in a file.",
    "math": "A tank holds 240 litres and loses 15 litres an hour. How much is left after 7 hours? Show your steps.",
}


@dataclass(frozen=True)
class Prompt:
    category: str
    messages: list[dict[str, Any]]
    text: str | None = None  # for a model without a chat template

    @classmethod
    def of_text(cls, category: str, text: str) -> "Prompt":
        return cls(category, [{"role": "user", "content": text}], text)


def read_prompts(path: Path | None, per_category: int | None = None) -> list[Prompt]:
    if path is None:
        return [Prompt.of_text(*entry) for entry in _BUILT_IN.items()]
    lines, is_json = read_lines(path)
    if not lines:
        raise GorgonError(f"{path} holds no prompts; add one per line")
    prompts = []
    seen = Counter[str]()
    for number, line in lines:
        prompt = _parse(line, f"{path} line {number}") if is_json else Prompt.of_text("text", line)
        seen[prompt.category] += 1
        if per_category is None or seen[prompt.category] <= per_category:
            prompts.append(prompt)
    return prompts


def _parse(line: str, place: str) -> Prompt:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise GorgonError(f"{place} is not JSON ({error}); write one object per line") from error
    category = str(record.get("category") or "text") if isinstance(record, dict) else ""
    match record:
        case {"messages": [_, *_] as messages}:
            return Prompt(category, list(messages))
        case {"prompt": str(text)} | {"turns": [str(text), *_]}:
            return Prompt.of_text(category, text)
    raise GorgonError(f"{place} has no prompt, turns or messages; add one of them")
