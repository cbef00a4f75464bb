"""Tokenises texts and pairs as sentence-transformers does, and fits them to the context."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gorgon.errors import GorgonError, PromptTooLong
from gorgon.formats.embedder import EmbedderSpec
from gorgon.runtime.embedding.request import Text
from gorgon.runtime.prompts import checked_ids
from gorgon.runtime.text.tokenizer import Tokenizer

Input: TypeAlias = str | Iterable[int]  # a text, or token ids that are taken as they are

_BATCH = 1 << 18  # characters that are tokenised at once, which bounds the tokenizer's memory
_HUGE_TEXT = 1 << 16  # characters; tokenising megabytes takes seconds and a gigabyte
_Items = TypeVar("_Items", str, list[int])


class Inputs:
    """Makes the `Text`s of one call. `prompt` goes before each text, or before the query."""

    def __init__(
        self, spec: EmbedderSpec, tokenizer: Tokenizer, vocabulary: int, context: int, prompt: str, truncate: bool
    ) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._context = context
        self._prompt = prompt
        self._truncate = truncate

    def texts(self, inputs: Sequence[Input]) -> Iterator[Text]:
        strings = [text for text in inputs if isinstance(text, str)]
        encoded = self._encode(self._prompt + text for text in strings)
        opening, closing = self._tokenizer.enclosing_ids
        room = self._context - len(opening) - len(closing)
        for index, given in enumerate(inputs):
            name = f"text {index}"
            if not isinstance(given, str):
                yield self._given_ids(name, given)
            elif self._spec.template_variables is not None:
                yield self._rendered(name, {"user": given})
            else:
                ids = next(encoded)
                self._check_length(name, len(ids), room)
                yield self._text(name, opening + self._cut(ids, room) + closing, skipped=self._prompt_length)

    def pairs(self, query: str, documents: Sequence[str]) -> Iterator[Text]:
        names = (f"document {index} with the query" for index in range(len(documents)))
        if self._spec.template_variables is not None:
            for name, document in zip(names, documents, strict=True):
                yield self._rendered(name, {"query": query, "document": document})
            return
        layout = self._tokenizer.pair_layout
        room = self._context - sum(not isinstance(part, str) for part, _ in layout)
        [first] = self._encode([self._prompt + query])
        for name, second in zip(names, self._encode(documents), strict=True):
            self._check_length(name, len(first) + len(second), room)
            first_room, second_room = _shares(len(first), len(second), room)
            texts = {"A": self._cut(first, first_room), "B": self._cut(second, second_room)}
            runs = [texts[part] if isinstance(part, str) else [part] for part, _ in layout]
            types = np.repeat(np.array([kind for _, kind in layout], np.int32), [len(run) for run in runs])
            ids = [token for run in runs for token in run]
            yield self._text(name, ids, types if self._spec.token_types else None)

    @cached_property
    def _prompt_length(self) -> int:
        """The tokens that the pooling leaves out: the prompt's, and the special ones before it."""
        if self._spec.include_prompt or not self._prompt:
            return 0
        ids = self._tokenizer.encode(self._prompt)
        return len(ids) - (not self._tokenizer.has_text(ids[-1])) if ids else 0

    def _encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Yields the ids of each text, without the special tokens around it."""
        batch: list[str] = []
        size = 0
        for text in texts:
            batch.append(self._head(text))
            size += len(batch[-1])
            if size >= _BATCH:
                yield from self._tokenizer.encode_many(batch)
                batch = []
                size = 0
        yield from self._tokenizer.encode_many(batch)

    def _head(self, text: str) -> str:
        """Cuts a huge text to a part that still overflows the context, with a margin for what the cut changes."""
        size = _HUGE_TEXT
        while size < len(text) and len(self._tokenizer.encode(self._cut(text, size))) <= 2 * self._context:
            size *= 4
        if size < len(text) and not self._truncate:
            raise self._too_long(f"a text of {len(text):,} characters", f"over {2 * self._context}")
        return self._cut(text, size)

    def _rendered(self, name: str, contents: dict[str, str]) -> Text:
        """Renders one message for each role. A cut keeps the template's ending, at which the model answers."""
        ids = self._render({role: self._head(text) for role, text in contents.items()})
        self._check_length(name, len(ids), self._context)
        if len(ids) > self._context:
            ending = self._cut(self._template_ending(list(contents)), self._context - 1)
            ids = self._cut(ids[: len(ids) - len(ending)], self._context - len(ending)) + ending
        return self._text(name, ids)

    def _template_ending(self, roles: list[str]) -> list[int]:
        """Returns the last ids of a rendering that do not depend on the messages."""
        first, second = (reversed(self._render(dict.fromkeys(roles, filler))) for filler in ("a", "1"))
        common = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        return [token for token, _ in common][::-1]

    def _render(self, contents: dict[str, str]) -> list[int]:
        roles = {"system": self._prompt, **contents} if self._prompt else contents
        messages = [{"role": role, "content": content} for role, content in roles.items()]
        variables = {"add_generation_prompt": False, **(self._spec.template_variables or {})}
        return self._tokenizer.encode_rendered(self._tokenizer.render_as_given(messages, **variables))

    def _given_ids(self, name: str, given: Any) -> Text:
        if not (isinstance(given, list | tuple | range) or (isinstance(given, np.ndarray) and given.ndim)):
            raise GorgonError(f"{name} is a {type(given).__name__}; give a string, or a list of token ids")
        self._check_length(name, len(given), self._context)
        ids = self._cut(list(given), self._context)
        return self._text(name, checked_ids(ids, self._vocabulary, f"a token id of {name}"))

    def _text(self, name: str, ids: list[int], types: np.ndarray | None = None, skipped: int = 0) -> Text:
        while len(ids) > 1 and ids[-1] == self._spec.skipped_end:
            ids.pop()
        if not ids:
            raise GorgonError(f"{name} is empty; give at least one token")
        text = Text(np.array(ids, np.int32), types, skipped)
        if (highest := text.ids.max()) >= self._vocabulary:
            raise GorgonError(f"{name} holds the token {highest}, which the model's weights lack; take it out")
        return text

    def _check_length(self, name: str, length: int, room: int) -> None:
        if length > room and not (self._truncate and room > 0):
            raise self._too_long(name, length + self._context - room)

    def _too_long(self, name: str, tokens: int | str) -> PromptTooLong:
        return PromptTooLong(
            f"{name} has {tokens} tokens and the model takes {self._context}; shorten it, or set truncate to true"
        )

    def _cut(self, items: _Items, size: int) -> _Items:
        return items[max(len(items) - size, 0) :] if self._spec.truncates_left else items[:size]


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """Divides the room between the texts of a pair. The longer gives way, as in transformers' "longest_first"."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def at_most(texts: Iterable[Text], tokens: float) -> list[Text]:
    """Lists the texts, and stops making them as soon as they hold too many tokens together."""
    listed = []
    total = 0
    for text in texts:
        total += len(text.ids)
        if total > tokens:
            raise GorgonError(f"the request has over {tokens:,} tokens in all; split it")
        listed.append(text)
    return listed
