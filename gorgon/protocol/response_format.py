"""A request's `response_format`: not strict unless it says so, and small enough to compile beside other requests."""

import json
import re
from collections.abc import Mapping
from typing import Any

from gorgon.protocol.fields import InvalidField
from gorgon.runtime.text.grammar import JSON_TYPES, json_schema, strictness
from gorgon.runtime.text.subschemas import MAX_REPEATS, MAX_SCHEMA_SIZE, SchemaGraph, least_repeats

MAX_SCHEMA_CHARACTERS = 1_000_000
MAX_GRAMMAR_CHARACTERS = 250_000  # of a regular expression too
MAX_RULES = 1000  # llguidance recurses from rule to rule, and converts GBNF in quadratic time
MAX_UNICODE_CLASSES = 2000  # each takes about 7 kB
TOO_LARGE_CURE = "simplify it, or start the server with --no-format-limits"
_RULE_HEAD = re.compile(r"::=|^[ \t]*[?!]?[\w.-]+(?:::_)?[ \t]*[:\[]", re.MULTILINE)  # in GBNF or in Lark
_UNICODE_CLASS = re.compile(r"\\[wWpP]")


def engine_format(response_format: Mapping[str, Any], limited: bool) -> Mapping[str, Any]:
    """Returns the format as the engine takes it, where one is strict unless it says otherwise."""
    kind = response_format.get("type")
    if kind in JSON_TYPES and not strictness(response_format):
        # Each choice looks its grammar up by the schema's text, which is short once relaxed.
        return {"type": kind, "schema": json_schema({**response_format, "strict": False}), "strict": False}
    if not limited:
        return response_format
    excess = None
    if kind in JSON_TYPES:
        excess = excess_of(json_schema(response_format))
    elif kind in ("regex", "grammar") and isinstance(response_format.get(kind), str):
        excess = _excess_of_text(response_format[kind])
    if excess:
        raise InvalidField("response_format", f"response_format cannot be enforced: {excess}; {TOO_LARGE_CURE}")
    return response_format


def excess_of(schema: Mapping[str, Any]) -> str | None:
    """Returns the limit that a strict schema passes, if any."""
    try:
        characters = len(json.dumps(schema))
    except (TypeError, ValueError, RecursionError) as error:
        return f"it is not plain JSON ({error})"
    if characters > MAX_SCHEMA_CHARACTERS:
        return f"it has more than {MAX_SCHEMA_CHARACTERS:,} characters"
    return None if SchemaGraph(schema).is_whole else f"it is larger than {MAX_SCHEMA_SIZE:,} subschemas"


def _excess_of_text(text: str) -> str | None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        return f"it has more than {MAX_GRAMMAR_CHARACTERS:,} characters"
    if len(_RULE_HEAD.findall(text)) > MAX_RULES:
        return f"it has more than {MAX_RULES:,} rules"
    if len(_UNICODE_CLASS.findall(text)) > MAX_UNICODE_CLASSES:
        return f"it has more than {MAX_UNICODE_CLASSES:,} Unicode classes, such as \\w"
    if least_repeats(text) > MAX_REPEATS:
        return f"it repeats a part more than {MAX_REPEATS:,} times"
    return None
