"""Takes a JSON schema apart into a plain description of one value: its references, combinations, keys and items.

A value is described by a list of schemas, its `parts`, all of which it must satisfy. The schemas are well-formed,
since llguidance has accepted them, and their keywords mean what they mean to llguidance.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any] | bool
Parts = Sequence[Mapping[str, Any]]

NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
DEFINITIONS = {"$defs", "definitions"}
_SCALAR_TYPES = ["null", "boolean", "number", "string"]
_SCALAR_KEYWORDS = {
    *("type", "const", "enum", "minLength", "maxLength", "pattern", "format"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_LEFT_OUT_OF_PARTS = {"$ref", "allOf", "$id", *DEFINITIONS, *NOTES}


class OnlyInOrder(Exception):
    """The schema can be enforced only by llguidance's own rules, which keep the declared order."""


class Document:
    """The schema that references point into."""

    def __init__(self, root: Mapping[str, Any]) -> None:
        self._root = root
        self._has_inner_ids = '"$id":' in json.dumps(_without(root, "$id"))

    def parts(self, schemas: Sequence[Schema]) -> Parts | None:
        """Spells out `$ref` and `allOf`. Returns None if one of the schemas allows nothing."""
        parts: dict[str, Mapping[str, Any]] = {}  # by their text, so that a recursive schema comes back to itself
        followed = set()
        pending = list(schemas)
        for schema in pending:
            if isinstance(schema, bool):
                if not schema:
                    return None
                continue
            pending += schema.get("allOf", ())
            if "$ref" in schema and schema["$ref"] not in followed:
                followed.add(schema["$ref"])
                pending.append(self._target(schema["$ref"]))
            part = _without(schema, *_LEFT_OUT_OF_PARTS)
            if isinstance(part.get("const"), dict | list):
                pending.append(_exactly(part.pop("const")))
            if any(isinstance(choice, dict | list) for choice in part.get("enum", ())):
                pending.append({"anyOf": [_exactly(choice) for choice in part.pop("enum")]})
            if part:
                parts[json.dumps(part)] = part
        return list(parts.values())

    def _target(self, reference: str) -> Schema:
        start, *steps = unquote(reference).split("/")
        if start != "#" or self._has_inner_ids:
            raise OnlyInOrder
        target: Any = self._root
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            target = target[int(name) if isinstance(target, list) else name]
        return target


def branches(parts: Parts) -> list[list[Schema]] | None:
    """The schemas of each branch of the first `anyOf` or `oneOf`, or None if there is neither."""
    for index, part in enumerate(parts):
        for keyword in ("anyOf", "oneOf"):
            if keyword in part:
                rest = [*parts[:index], _without(part, keyword), *parts[index + 1 :]]
                return [[*rest, branch] for branch in part[keyword]]
    return None


def allows(parts: Parts, container: str) -> bool:
    """Says whether the value may be an "object" or an "array". A part's `const` or `enum` holds only scalars."""
    return all(container in _types(part) and not part.keys() & {"const", "enum"} for part in parts)


def scalar_schema(parts: Parts) -> Mapping[str, Any] | None:
    """What the parts ask of a value that is neither an object nor an array, or None if their types rule it out."""
    if any(_types(part) <= {"object", "array"} for part in parts):
        return None
    kept = [_without(part, *(part.keys() - _SCALAR_KEYWORDS)) for part in parts]
    return {"type": _SCALAR_TYPES, "allOf": kept}


def bounds(parts: Parts, noun: str) -> tuple[int, int | None]:
    """The fewest and the most "Items" or "Properties"."""
    fewest = max(part.get(f"min{noun}", 0) for part in parts)
    most = min((part[f"max{noun}"] for part in parts if f"max{noun}" in part), default=None)
    return fewest, most


def key_patterns(parts: Parts) -> list[str]:
    return list(dict.fromkeys(pattern for part in parts for pattern in part.get("patternProperties", ())))


def property_schemas(parts: Parts, name: str | None, matched: Collection[str]) -> list[Schema]:
    """The schemas of the value under a key that matches these patterns. An undeclared key has no `name`."""
    schemas = []
    for part in parts:
        own = [schema for pattern, schema in part.get("patternProperties", {}).items() if pattern in matched]
        if name in part.get("properties", {}):
            own.append(part["properties"][name])
        schemas += own or [part.get("additionalProperties", True)]
    return schemas


def item_schemas(parts: Parts) -> tuple[list[list[Schema]], list[Schema]]:
    """The schemas of each leading item that has its own, and those of every item after them."""
    layouts = [_layout(part) for part in parts]
    leading = []
    for index in range(max(len(prefix) for prefix, _ in layouts)):
        leading.append([prefix[index] if index < len(prefix) else rest for prefix, rest in layouts])
    return leading, [rest for _, rest in layouts]


def _layout(part: Mapping[str, Any]) -> tuple[list[Schema], Schema]:
    if isinstance(part.get("items"), list):  # a tuple, as drafts before 2020 write it
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def _types(part: Mapping[str, Any]) -> set[str]:
    types = part.get("type", [*_SCALAR_TYPES, "object", "array"])
    return {types} if isinstance(types, str) else set(types)


def _exactly(value: Any) -> Schema:
    if isinstance(value, dict):
        properties = {name: {"const": each} for name, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
    if isinstance(value, list):
        prefix = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": prefix, "items": False, "minItems": len(value)}
    return {"const": value}


def _without(schema: Mapping[str, Any], *keywords: str) -> dict[str, Any]:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}
