"""Takes from a JSON schema what llguidance cannot enforce, and no more.

llguidance itself is the judge, so no list of its gaps is kept here. It is asked about the whole schema, then about each
subschema alone, and last about how they combine. Each time, bisection finds the keywords at fault.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from gorgon.runtime.text.matcher import INITIAL_FUEL, error_of, new_matcher
from gorgon.runtime.text.subschemas import KEYWORDS, MAX_SCHEMA_SIZE, SchemaGraph, Subschema

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_TRIAL_FUEL = INITIAL_FUEL * 2 // 3  # the rest is for a real vocabulary, and for the rules around a tool's schema
# These bound the time that bisection takes. The keywords that it has not reached by then are lost.
_BISECTED_CHARACTERS = 5_000_000
_CHARACTERS_PER_TRIAL = 5000  # what a trial costs, however short the schema
# The same small subschemas come in every tool.
_CACHED_TRIALS = 4096
_LONGEST_CACHED = 1000  # characters, which bounds the cache's memory


def relaxed(schema: Mapping[str, Any], any_order: bool = False, max_size: int = MAX_SCHEMA_SIZE) -> dict[str, Any]:
    """Returns a schema that llguidance can enforce, and that allows every value which this one allows.

    Rules that take keys in `any_order` are larger. They count keys themselves, and so run llguidance as `lenient`.
    """
    graph = SchemaGraph(schema, max_size, any_order)
    allowance = _BISECTED_CHARACTERS

    def is_enforceable() -> bool:
        nonlocal allowance
        if allowance < 0:
            return False
        text = graph.text()
        allowance -= len(text) + _CHARACTERS_PER_TRIAL
        return not schema_error(text, lenient=any_order)

    if not is_enforceable():
        for subschema in graph.subschemas:
            _drop_faults([subschema], lambda: _is_sound_alone(subschema, lenient=any_order))  # noqa: B023
        _drop_faults(graph.subschemas, is_enforceable)
    return json.loads(graph.text())


def schema_error(text: str, lenient: bool) -> str:
    """Returns why llguidance refuses the schema with this JSON, or an empty string."""
    return _cached_trial(text, lenient) if len(text) <= _LONGEST_CACHED else _trial(text, lenient)


def grammar_error(grammar: str) -> str:
    """Returns why llguidance refuses a grammar that names no tokens, or an empty string."""
    return error_of(new_matcher(_byte_tokenizer(), grammar, _TRIAL_FUEL))


def _drop_faults(subschemas: Iterable[Subschema], is_accepted: Callable[[], bool]) -> None:
    """Drops all keywords, and puts back as many as are accepted, the earliest first."""
    if is_accepted():
        return
    candidates = [
        (each, keyword)
        for each in subschemas
        for keyword in KEYWORDS
        if keyword in each.keywords and keyword not in each.dropped
    ]
    # A reference stands for a whole schema, so whatever it clashes with gives way.
    candidates.sort(key=lambda candidate: candidate[1] != "$ref")
    for each, keyword in candidates:
        each.dropped.add(keyword)
    groups = [candidates]
    while groups:
        group = groups.pop()
        for each, keyword in group:
            each.dropped.remove(keyword)
        if is_accepted():
            continue
        for each, keyword in group:
            each.dropped.add(keyword)
        if middle := len(group) // 2:
            groups += [group[middle:], group[:middle]]


def _is_sound_alone(subschema: Subschema, lenient: bool) -> bool:
    """A subschema that nothing satisfies is sound, since it may only rule out an optional value."""
    keywords = {keyword: value for keyword, value in subschema.kept().items() if keyword != "$ref"}
    error = schema_error(json.dumps(keywords, default=lambda _: {}), lenient)
    return not error or "Unsatisfiable schema" in error


def _trial(text: str, lenient: bool) -> str:
    schema = json.loads(text) | {"x-guidance": {"lenient": lenient}}
    return grammar_error(f"start: %json {json.dumps(schema)}")


_cached_trial = lru_cache(_CACHED_TRIALS)(_trial)


@cache
def _byte_tokenizer() -> "LLTokenizer":
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
