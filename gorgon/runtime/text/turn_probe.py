"""Renders made-up assistant turns, since a template's source says little about what it writes."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from gorgon.errors import GorgonError
from gorgon.runtime.text.tokenizer import Tokenizer

# Sentinels. Templates may sort keys, and some insist on ids of nine letters or digits.
QUESTION = "ProbedQuestion"
THOUGHT = "ProbedThought"
CONTENT = "ProbedContent"
NAMES = ("probed_first", "probed_second", "probed_third")
IDS = ("probedIdA", "probedIdB", "probedIdC")
KEYS = ("probed_key_a", "probed_key_b", "probed_key_c", "probed_key_d")

_PARAMETERS = {"type": "object", "properties": {KEYS[0]: {"type": "string", "description": "Key"}}, "required": []}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Probe", "parameters": _PARAMETERS}}
    for name in NAMES
]
_TAG = r"<[^\s<>]+>|\[/?[A-Z_]{3,}\]"


class TurnProbe:
    """Each rendering is the text after the user's question, or empty if the template refuses the chat."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        tokens = sorted((text for text in tokenizer.added_tokens.values() if text.strip()), key=len, reverse=True)
        self._tag = re.compile("|".join([_TAG, *(re.escape(text) for text in tokens if not re.fullmatch(_TAG, text))]))
        self._atom = re.compile(rf"{self._tag.pattern}|[^\W_]+|.", re.DOTALL)
        self._stops = [text for token, text in tokenizer.added_tokens.items() if token in tokenizer.stop_ids]
        self.listing = self._render([], tools=_TOOLS)  # a whole prompt with tools
        self.plain_prompt = self._render([])
        self._variables = {"enable_thinking": True} | ({"tools": _TOOLS} if self.listing else {})
        self.prompt = self._render([], **self._variables).rpartition(QUESTION)[2]

    @property
    def has_parallel_calls(self) -> bool:
        """Whether one turn can hold two calls. If not, `turn` gives each a turn of its own."""
        return self.tokenizer.probe(self._variables).accepts("user calls result result")

    def turn(self, content: str = "", thought: str = "", calls: Sequence[Mapping[str, Any]] = ()) -> str:
        """Renders an assistant's turn. `calls` holds the arguments of each call."""
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if thought:
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for call_id, name, arguments in zip(IDS, NAMES, calls, strict=False)
            ]
        return self._render([message], add_generation_prompt=False, **self._variables).rpartition(QUESTION)[2]

    def atoms(self, text: str) -> list[str]:
        """Cuts text into tags, added tokens, words and other characters. Texts are compared by these."""
        return self._atom.findall(text)

    def is_tag(self, atom: str) -> bool:
        return bool(self._tag.fullmatch(atom))

    def common_start(self, *texts: str) -> str:
        columns = zip(*map(self.atoms, texts), strict=False)
        return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))

    def before_stop(self, text: str) -> str:
        """Returns the text up to the first token that ends an answer."""
        return text[: min((text.index(stop) for stop in self._stops if stop in text), default=None)]

    def _render(self, answers: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self.tokenizer.render_chat([{"role": "user", "content": QUESTION}, *answers], **variables)
        except GorgonError:
            return ""
