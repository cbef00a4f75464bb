"""A function's parameters one by one, for formats that write a tag for each and strings without quotes."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from gorgon.protocol.request import Function
from gorgon.protocol.tools import schema as tool_schema
from gorgon.protocol.tools.formats import kind_of
from gorgon.protocol.tools.notation import CONSTANTS
from gorgon.protocol.tools.schema import DEFINITIONS, NOTES, Document, OnlyInOrder, Parts, Schema
from gorgon.protocol.tools.strings import admits, constants, is_enforceable, shuns_quotes

KINDS = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})

_NUMBER_KEYWORDS = {"const", "enum", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_CONTAINER_KEYWORDS = {
    *("items", "prefixItems", "minItems", "maxItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
}
_MOST_BRANCHES = 1000  # nested unions multiply
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


@dataclass(frozen=True)
class ToolParameter:
    required: bool
    strict: bool
    schema: Mapping[str, Any]  # with the definitions that it may refer to

    @cached_property
    def kinds(self) -> frozenset[str]:
        """The kinds of value that it may have."""
        return KINDS if self._branches is None else frozenset().union(*map(_kinds, self._branches))

    @cached_property
    def bare(self) -> list[Parts]:
        """The branches of its schema for a string without quotes. With none, a string is JSON like any other value."""
        strings = [parts for parts in self._branches or () if admits(parts, type="string")]
        # A bare text that reads as a number or a boolean is taken for one, so any such value must be allowed.
        is_ambiguous = self._restricts({"integer", "boolean"}, _NUMBER_KEYWORDS)
        return [] if is_ambiguous or (self.strict and not all(map(is_enforceable, strings))) else strings

    @cached_property
    def openers(self) -> str:
        """The characters with which a bare string never starts. They open a value in JSON, which may be a string."""
        if self._restricts({"array", "object"}, _CONTAINER_KEYWORDS):
            return '"[{'
        return '"' if all(map(shuns_quotes, self.bare)) else ""

    def constants(self, kinds: Collection[str]) -> list[str]:
        """Returns each spelling of the booleans and the null that it may be, as far as they are of these kinds."""
        branches = [parts for parts in self._branches or () if _kinds(parts) & {"boolean", "null"}]
        found = dict.fromkeys(text for parts in branches for text in constants(parts))
        return [text for text in found if ("null" if CONSTANTS[text] == "null" else "boolean") in kinds]

    def _restricts(self, kinds: set[str], keywords: set[str]) -> bool:
        return any(part.keys() & keywords for parts in self._branches or () if _kinds(parts) & kinds for part in parts)

    @cached_property
    def _branches(self) -> list[Parts] | None:
        with suppress(OnlyInOrder, RecursionError):
            branches = list(islice(_flattened(Document(self.schema), [self.schema]), _MOST_BRANCHES + 1))
            return branches if len(branches) <= _MOST_BRANCHES else None
        return None


def parameters_of(function: Function) -> dict[str, ToolParameter] | None:
    """Returns None if the schema says more than a list of named parameters can."""
    schema = function.parameters or {"properties": {}}
    properties = schema.get("properties")
    required = schema.get("required", [])
    is_plain = (
        schema.keys() <= {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *NOTES}
        and schema.get("type", "object") == "object"
        and schema.get("additionalProperties", False) is False
        and not _OTHER_REFERENCE.search(json.dumps(schema, default=str))
    )
    if not (is_plain and isinstance(properties, dict) and isinstance(required, list)):
        return None
    if not all(re.fullmatch(r"[\w$@.\[\]-]+", name) and isinstance(own, dict) for name, own in properties.items()):
        return None
    if not all(isinstance(name, str) and name in properties for name in required):
        return None
    definitions = {key: schema[key] for key in sorted(schema.keys() & DEFINITIONS)}
    return {
        name: ToolParameter(name in required, function.strict, own | definitions) for name, own in properties.items()
    }


def _flattened(document: Document, schemas: Sequence[Schema]) -> Iterator[Parts]:
    if (parts := document.parts(schemas)) is None:
        return
    if (branches := tool_schema.branches(parts)) is None:
        yield parts
    for branch in branches or ():
        yield from _flattened(document, branch)


def _kinds(parts: Parts) -> frozenset[str]:
    kinds = KINDS
    for part in parts:
        types = part.get("type", KINDS)
        kinds &= _with_integers({types} if isinstance(types, str) else set(types))
        if "const" in part or "enum" in part:
            kinds &= _with_integers(set(map(kind_of, [part["const"]] if "const" in part else part["enum"])))
    return kinds


def _with_integers(kinds: set[str]) -> set[str]:
    return kinds | {"integer"} if "number" in kinds else kinds
