"""Arguments as Qwen 3.5 and Qwen3-Coder write them: each in a `<parameter=NAME>` tag, and strings without quotes."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gorgon.protocol.request import Function

BEFORE_NAME = "<parameter="
BEFORE_VALUE = ">\n"
AFTER_VALUE = "\n</parameter>\n"

NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
DEFINITIONS = {"$defs", "definitions"}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


@dataclass(frozen=True)
class BareString:
    shortest: int = 0
    longest: int | None = None
    choices: tuple[str, ...] = ()
    nullable: bool = False


@dataclass(frozen=True)
class ToolParameter:
    required: bool
    schema: Mapping[str, Any]  # with the definitions that it may refer to
    bare: BareString | None  # else the value is JSON, which a grammar can hold to any schema


def spell_parameters(arguments: Mapping[str, str]) -> str:
    return "".join(BEFORE_NAME + name + BEFORE_VALUE + value + AFTER_VALUE for name, value in arguments.items())


def parameters_of(function: Function) -> dict[str, ToolParameter] | None:
    """None if the schema says more than a list of named parameters can."""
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
    definitions = {key: schema[key] for key in schema.keys() & DEFINITIONS}
    return {name: ToolParameter(name in required, own | definitions, _bare(own)) for name, own in properties.items()}


def _bare(schema: Mapping[str, Any]) -> BareString | None:
    rules = {key: value for key, value in schema.items() if key not in NOTES}
    nullable = False
    match rules:
        case {"anyOf": [dict(string), {"type": "null"}]} if len(rules) == 1:
            rules = {key: value for key, value in string.items() if key not in NOTES}
            nullable = True
        case {"type": ["string", "null"]}:
            rules = rules | {"type": "string"}
            nullable = True
    match rules:
        case {"enum": [_, *_] as choices} if rules.keys() <= {"type", "enum"} and not nullable:
            is_text = all(isinstance(choice, str) and choice.isprintable() for choice in choices)
            return BareString(choices=tuple(choices)) if is_text and rules.get("type", "string") == "string" else None
        case {"type": "string"} if rules.keys() <= {"type", "minLength", "maxLength"}:
            shortest = rules.get("minLength", 0)
            longest = rules.get("maxLength")
            is_valid = type(shortest) is int and type(rules.get("maxLength", 0)) is int
            if is_valid and (not nullable or shortest <= len("null") <= rules.get("maxLength", math.inf)):
                return BareString(shortest, longest, nullable=nullable)
    return None
