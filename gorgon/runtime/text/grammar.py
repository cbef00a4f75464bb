"""Structured output: llguidance says which tokens may follow each node of a draft tree."""

import json
import logging
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgon.errors import GorgonError
from gorgon.runtime.text.matcher import CompiledGrammar, cause_of, error_of
from gorgon.runtime.text.relaxing import relaxed
from gorgon.runtime.text.token_trie import MASK_BITS, TokenTrie
from gorgon.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

_logger = logging.getLogger(__name__)

# Left free, whitespace lets a small model pad for ever. A schema's "x-guidance" key overrides this.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
JSON_TYPES = ("json_object", "json_schema")
_TYPES = ("text", *JSON_TYPES, "regex", "grammar")
# A request's choices share one grammar, and so do an agent's turns. A compiled one takes about 50 times its text.
_CACHED_GRAMMARS = 16
_CACHED_CHARACTERS = 1_000_000


class Grammars:
    """Compiles response formats for one tokenizer, and keeps the latest. llguidance is loaded for the first of them."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._trie: TokenTrie | None = None
        self._cache: OrderedDict[tuple[str, str, bool], CompiledGrammar] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, response_format: Any) -> "Constraint | None":
        """Returns the constraint for one answer, or None if the format is free text."""
        if response_format is None or (source := _source(response_format)) is None:
            return None
        is_strict = strictness(response_format) is not False
        key = (*source, is_strict)
        with self._lock:
            grammar = self._cache.get(key)
        if grammar is None:  # outside the lock, so that no request waits for another's grammar
            grammar = CompiledGrammar(self.token_trie(), _grammar(*source), probed=is_strict)
        with self._lock:
            self._cache[key] = grammar
            self._cache.move_to_end(key)
            while len(self._cache) > 1 and not self._cache_fits():
                self._cache.popitem(last=False)
        return Constraint(grammar)

    def token_trie(self) -> TokenTrie:
        """Builds the trie on the first call."""
        with self._lock:
            if self._trie is None:
                self._trie = TokenTrie(self._tokenizer, self._vocabulary)
            return self._trie

    def _cache_fits(self) -> bool:
        characters = sum(len(grammar.text) for grammar in self._cache.values())
        return len(self._cache) <= _CACHED_GRAMMARS and characters <= _CACHED_CHARACTERS


class Constraint:
    """Tracks one answer's place in its grammar. If its matcher passes a limit, the answer goes on with another."""

    def __init__(self, grammar: CompiledGrammar) -> None:
        self._grammar = grammar
        self._trie = grammar.trie
        self._start = grammar.start
        self._answer: list[int] = []
        self._is_narrow = False
        self.allows_drafts = True

    @cached_property
    def _matcher(self) -> "LLMatcher":
        """A copy holds the grammar's text, so only answers that are running have one."""
        return self._start.deep_copy()

    def close(self) -> None:
        """Frees the matcher of an answer that has ended."""
        self.__dict__.pop("_matcher", None)

    def forced_tokens(self) -> list[int]:
        """Returns the tokens that the grammar leaves no choice about, for jump-forward decoding."""
        return [] if self._is_narrow else self._trie.originals(self._matcher.compute_ff_tokens())

    def advance(self, tokens: Sequence[int]) -> None:
        text = list(takewhile(lambda token: token not in self._trie.ends, tokens))
        self._answer += text
        if not (self._consume(text) or self._recover()):
            raise GorgonError(f"response_format failed mid-answer: {error_of(self._matcher)}; simplify it")

    def fill_masks(self, tokens: Sequence[int], parents: Sequence[int], masks: np.ndarray) -> bool:
        """Writes the mask of the root, node 0, and of each node that the grammar lets the answer reach.

        Returns False if only the root's is valid: some grammars cannot step back, and a wrong draft may pass a limit.
        """
        children = defaultdict(list)
        for node in range(1, len(tokens)):
            if tokens[node] not in self._trie.ends:
                children[parents[node]].append(node)
        words = self._trie.words

        def visit(node: int) -> None:
            masks[node, :words] = mask = self._mask()
            for child in children[node]:
                word, bit = divmod(tokens[child], MASK_BITS)
                allowed = word < words and (mask[word] >> bit) & 1
                if allowed and self._consume([tokens[child]]):
                    visit(child)
                    self._matcher.rollback(1)

        visit(0)
        if not self._matcher.is_error():
            return True
        if children[0]:
            self.allows_drafts = False
        self._recover()  # should that fail too, the mask ends the answer and `advance` says why
        masks[0, :words] = self._mask()
        return False

    def _mask(self) -> np.ndarray:
        return self._trie.narrow_mask(self._matcher) if self._is_narrow else self._trie.mask(self._matcher)

    def _consume(self, tokens: Sequence[int]) -> bool:
        """Takes one token a call, since llguidance holds the GIL for it."""
        matcher = self._matcher
        return (
            all(matcher.consume_token(self._trie.reading(matcher, token)) for token in tokens)
            and not matcher.is_error()
        )

    def _recover(self) -> bool:
        """Replays the answer as it was, then with a new lexer, then with narrow masks. Returns whether one held."""
        if self._replay(self._start):
            return True
        if self._is_narrow:
            return False
        if self._replay(self._grammar.renewed(self._start)):
            return True
        self._grammar.renewed(self._start)  # for the other answers, as this one has spoiled that lexer too
        _logger.warning("A grammar is too ambiguous to follow token by token, so an answer goes on byte by byte.")
        self._is_narrow = True
        self.allows_drafts = False
        return self._replay(self._grammar.narrow_start)

    def _replay(self, start: "LLMatcher") -> bool:
        self._start = start
        self._matcher = start.deep_copy()
        self._consume(self._answer)
        self._mask()
        return not self._matcher.is_error()


def strictness(response_format: Mapping[str, Any]) -> Any:
    """Returns the format's `strict`, which may stand beside the schema or beside the type, or else None."""
    nested = response_format.get("json_schema")
    strict = nested.get("strict") if isinstance(nested, Mapping) else None
    return response_format.get("strict") if strict is None else strict


def json_schema(response_format: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the schema to enforce, which lacks what cannot be enforced if the format's `strict` is false."""
    schema = _given_schema(response_format)
    return _relaxed(_schema_text(schema)) if strictness(response_format) is False else schema


def _source(response_format: Any) -> tuple[str, str] | None:
    """Returns the kind of a format and its text, or None if it is free text."""
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind not in _TYPES:
        raise GorgonError(f"response_format must be an object whose type is one of {', '.join(_TYPES)}")
    if kind == "text":
        return None
    if kind in JSON_TYPES:
        return "json_schema", _schema_text(json_schema(response_format))
    if not isinstance(text := response_format.get(kind), str):
        raise GorgonError(f"a response_format of type {kind} needs a string under {kind!r}")
    return kind, text


def _grammar(kind: Any, text: str) -> str:
    from llguidance import LLMatcher, grammar_from

    try:
        return LLMatcher.grammar_from_json_schema(text, JSON_STYLE) if kind in JSON_TYPES else grammar_from(kind, text)
    except (ValueError, TypeError, RecursionError) as error:
        raise _invalid(error) from error


def _schema_text(schema: Mapping[str, Any]) -> str:
    try:
        return json.dumps(schema)
    except (ValueError, TypeError, RecursionError) as error:
        raise _invalid(error) from error


@lru_cache(_CACHED_GRAMMARS)
def _relaxed(text: str) -> Mapping[str, Any]:
    try:
        schema = json.loads(text)
        return relaxed(schema) | {key: schema[key] for key in schema.keys() & {"x-guidance"}}
    except RecursionError as error:
        raise _invalid(error) from error


def _invalid(error: Exception) -> GorgonError:
    return GorgonError(f"response_format is not valid: {cause_of(error)}; correct it")


def _given_schema(response_format: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the format's schema. OpenAI nests it, llama.cpp and MLC LLM (as a string) put it beside the type."""
    nested = response_format.get("json_schema")
    schema = response_format.get("schema")
    if schema is None and isinstance(nested, Mapping):
        schema = nested.get("schema")
    # OpenAI allows a name alone. Anything more is a schema in the wrong place, which must not go unenforced.
    only_named = isinstance(nested, Mapping) and nested.keys() <= {"name", "description", "strict", "schema"}
    if schema is None and not only_named and (nested is not None or response_format["type"] == "json_schema"):
        raise GorgonError('a response_format with a schema needs {"json_schema": {"schema": ...}}; put it there')
    if schema is None:
        return {"type": "object"}
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise GorgonError(f"the schema in response_format is not valid JSON ({error}); correct it") from error
    if not isinstance(schema, Mapping):
        raise GorgonError("the schema in response_format is not a JSON object; give one")
    return schema
