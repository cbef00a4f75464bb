"""Prompts for fill-in-the-middle, in which a model writes the text between a prefix and a suffix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gorgon.formats.fill_in import FILL_IN_TOKENS
from gorgon.protocol.exchange import EngineInterface, refuse_if_hopeless
from gorgon.protocol.fields import InvalidField

_ROLES = ("fim_pre", "fim_suf", "fim_mid")
# StarCoder 2's and CodeGemma's, which llama.cpp does not list.
_SPELLINGS = FILL_IN_TOKENS | {"fim_sep": (*FILL_IN_TOKENS["fim_sep"], "<file_sep>", "<|file_separator|>")}
# Codestral reads the suffix first, and has no token for the middle.
_SUFFIX_FIRST = ("[SUFFIX]", "[PREFIX]")
# The middle ends with one of these, which an instruction-tuned checkpoint may not list as an end.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<EOT>", "▁<EOT>", "<|EOT|>")
# Editors name neither the project nor the file that is being edited.
_PROJECT = "project"
_EDITED_FILE = "file"


@dataclass(frozen=True)
class ContextFile:
    name: str
    text: str


class FillIn:
    def __init__(self, engine: EngineInterface, field: str) -> None:
        """Refuses a model without the tokens, in the name of the request's `field`."""
        self._engine = engine
        self._tokenizer = engine.tokenizer
        added = set(engine.tokenizer.added_tokens.values())
        self._tokens = {role: text for role, texts in _SPELLINGS.items() for text in reversed(texts) if text in added}
        self._suffix_first = not self._tokens.keys() >= set(_ROLES)
        if self._suffix_first and not added.issuperset(_SUFFIX_FIRST):
            message = f"{field} is not supported, since the model has no fill-in tokens; use one trained for code"
            raise InvalidField(field, message)
        self._stops = [*self._tokens.values(), *(text for text in _ENDS if text in added)]

    def with_stops(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the request options with the tokens that end a middle among the stop strings."""
        return {**options, "stop": [*options.get("stop", ()), *self._stops]}

    def prompt(self, prefix: str, suffix: str, middle: str = "", files: Sequence[ContextFile] = ()) -> list[int]:
        """`middle` is the start of the answer, and `files` are other files for the model to consult."""
        prefix, suffix, middle = map(self._tokenizer.untrusted, (prefix, suffix, middle))
        if self._suffix_first:
            before_suffix, before_prefix = _SUFFIX_FIRST
            text = before_suffix + suffix + before_prefix + self._context(files) + prefix + middle
        else:
            before_prefix, before_suffix, before_middle = (self._tokens[role] for role in _ROLES)
            text = self._context(files) + before_prefix + prefix + before_suffix + suffix + before_middle + middle
        refuse_if_hopeless(self._engine, text)
        opening, _ = self._tokenizer.enclosing_ids
        return [*opening, *self._tokenizer.encode_rendered(text)]

    def _context(self, files: Sequence[ContextFile]) -> str:
        """Lays the files out as a repository, for a model that was trained on whole ones."""
        untrusted = self._tokenizer.untrusted
        separator = self._tokens.get("fim_sep")
        if not (separator and files):
            return "".join(untrusted(f"{file.text}\n\n") for file in files)
        heading = f"{self._tokens['fim_rep']}{_PROJECT}\n" if "fim_rep" in self._tokens else ""
        listed = "".join(separator + untrusted(f"{file.name}\n{file.text}") for file in files)
        return f"{heading}{listed}{separator}{_EDITED_FILE}\n"
