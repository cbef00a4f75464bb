"""Structured output: llguidance says which tokens may follow each node of a draft tree."""

import json
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from gorgon.errors import GorgonError
from gorgon.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Left free, whitespace lets a small model pad for ever. A schema's "x-guidance" key overrides this.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MASK_BITS = 32  # tokens in one word of a mask
_TYPES = ("text", "json_object", "json_schema", "regex", "grammar")


class UnenforceableFormat(GorgonError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"response_format cannot be enforced: {cause}; correct it")
        self.cause = cause


class Grammars:
    """Compiles response formats for one tokenizer. llguidance is loaded for the first of them."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._tokens: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, response_format: Any) -> "Constraint | None":
        """Returns the constraint for one answer, or None if the format is free text."""
        if response_format is None or (grammar := _grammar(response_format)) is None:
            return None
        from llguidance import LLMatcher

        matcher = LLMatcher(self._token_trie(), grammar, log_level=0)
        matcher.compute_bitmask()  # a grammar that allows nothing fails here
        if matcher.is_error():
            raise UnenforceableFormat(_cause(matcher.get_error()))
        return Constraint(matcher, self._vocabulary, self._tokenizer.stop_ids)

    def _token_trie(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._tokens is None:
                ends = sorted(token for token in self._tokenizer.stop_ids if token < self._vocabulary)
                if not ends:
                    raise GorgonError("response_format needs an end-of-text token; set eos_token_id in the checkpoint")
                try:
                    self._tokens = LLTokenizer(self._tokenizer.to_json(), self._tokenizer.size, ends)
                except ValueError as error:
                    raise GorgonError(
                        f"response_format cannot use this tokenizer ({_cause(error)}); leave the option out"
                    ) from error
            return self._tokens


class Constraint:
    """Tracks one answer's place in its grammar."""

    def __init__(self, matcher: "LLMatcher", vocabulary: int, ends: frozenset[int]) -> None:
        self._matcher = matcher
        self._start = matcher.deep_copy()  # to replay the answer from, should the matcher fail
        self._words = -(-vocabulary // _MASK_BITS)
        self._ends = ends
        self._answer: list[int] = []
        self.allows_drafts = True

    def forced_tokens(self) -> list[int]:
        """Returns the tokens that the grammar leaves no choice about, for jump-forward decoding."""
        return self._matcher.compute_ff_tokens()

    def advance(self, tokens: Sequence[int]) -> None:
        text = list(takewhile(lambda token: token not in self._ends, tokens))
        self._answer += text
        if not self._matcher.consume_tokens(text):
            raise GorgonError(f"response_format failed mid-answer: {_cause(self._matcher.get_error())}; simplify it")

    def fill_masks(self, tokens: Sequence[int], parents: Sequence[int], masks: np.ndarray) -> bool:
        """Writes the mask of the root, node 0, and of each node that the grammar lets the answer reach.

        Returns False if only the root's is valid: some grammars cannot step back, and a wrong draft may pass a limit.
        """
        children = defaultdict(list)
        for node in range(1, len(tokens)):
            if tokens[node] not in self._ends:
                children[parents[node]].append(node)
        matcher = self._matcher

        def visit(node: int) -> None:
            mask = masks[node, : self._words]
            mask[:] = np.frombuffer(matcher.compute_bitmask(), np.int32)[: self._words]
            for child in children[node]:
                word, bit = divmod(tokens[child], _MASK_BITS)
                allowed = word < self._words and (mask[word] >> bit) & 1
                if allowed and matcher.consume_token(tokens[child]):
                    visit(child)
                    matcher.rollback(1)

        visit(0)
        if not (children[0] and matcher.is_error()):
            return True
        self.allows_drafts = False
        self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(self._answer)
        self.fill_masks(tokens[:1], parents[:1], masks)
        return False


def _grammar(response_format: Any) -> str | None:
    kind = response_format.get("type") if isinstance(response_format, Mapping) else None
    if kind not in _TYPES:
        raise GorgonError(f"response_format must be an object whose type is one of {', '.join(_TYPES)}")
    if kind == "text":
        return None
    from llguidance import LLMatcher, grammar_from

    try:
        if kind in ("regex", "grammar"):
            if not isinstance(text := response_format.get(kind), str):
                raise GorgonError(f"a response_format of type {kind} needs a string under {kind!r}")
            return grammar_from(kind, text)
        return LLMatcher.grammar_from_json_schema(json.dumps(json_schema(response_format), allow_nan=False), JSON_STYLE)
    except (ValueError, TypeError, RecursionError) as error:
        raise GorgonError(f"response_format is not valid: {_cause(error)}; correct it") from error


def json_schema(response_format: Mapping[str, Any]) -> Mapping[str, Any]:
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


def _cause(error: object) -> str:
    return " ".join(str(error).split("<state>")[0].split())[:300]
