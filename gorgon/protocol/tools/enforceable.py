"""Gives each function the schema that its calls are held to. Only a strict function can be refused."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from gorgon.protocol.fields import InvalidField
from gorgon.protocol.request import Function
from gorgon.protocol.response_format import TOO_LARGE_CURE, excess_of
from gorgon.runtime.text.relaxing import grammar_error, relaxed, schema_error
from gorgon.runtime.text.subschemas import MAX_SCHEMA_SIZE, SchemaGraph

MAX_TOOLS_SIZE = 2 * MAX_SCHEMA_SIZE  # of all of a request's tools together
_CACHED_LISTS = 16  # an agent sends the same tools in every turn
_TOO_LARGE_TOGETHER = "the strict tools are too large together"
_DECLARE_MORE_KEYS = ("allOf", "anyOf", "oneOf", "$ref", "patternProperties")


def enforceable_functions(functions: Sequence[Function], limited: bool = True) -> list[Function]:
    """Returns the functions with the `parameters` that a grammar can enforce. Those must not be changed.

    If `limited`, strict functions that are too large to compile beside other requests are refused.
    """
    given = tuple((function.name, _text(function), function.strict) for function in functions)
    schemas = _enforceable_schemas(given, limited)
    return [function.model_copy(update={"parameters": schemas[function.name]}) for function in functions]


def argument_schema(function: Function) -> dict[str, Any]:
    """Returns the schema of a function's arguments, which are an object with no keys but the function's own."""
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object" and function.strict:
        raise InvalidField("tools", f"the parameters of {function.name} are no object; give them the type 'object'")
    schema["type"] = "object"
    is_open = schema.get("additionalProperties") is not None or any(map(schema.get, _DECLARE_MORE_KEYS))
    if isinstance(schema.get("properties"), Mapping) and not is_open:
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        declared = schema["properties"]
        undeclared: Any = {name: {} for name in required if isinstance(name, str) and name not in declared}
        schema |= {"properties": declared | undeclared, "additionalProperties": False}
    return schema


def _text(function: Function) -> str:
    try:
        return json.dumps(argument_schema(function))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidField("tools", f"the schema of {function.name} is not plain JSON ({error}); correct it") from error


@lru_cache(_CACHED_LISTS)
def _enforceable_schemas(functions: tuple[tuple[str, str, bool], ...], limited: bool) -> dict[str, dict[str, Any]]:
    """Takes each function's name, schema and `strict`, and returns the schemas by name."""
    strict = {}
    room = MAX_TOOLS_SIZE
    for name, text, is_strict in functions:
        if is_strict:
            strict[name] = json.loads(text)
            room -= SchemaGraph(strict[name]).size
            if limited and (excess := excess_of(strict[name]) if room >= 0 else _TOO_LARGE_TOGETHER):
                raise InvalidField("tools", f"the schema of {name} cannot be enforced: {excess}; {TOO_LARGE_CURE}")
            if cause := schema_error(text, lenient=False):
                message = f"the schema of {name} cannot be enforced: {cause}; correct it, or drop strict"
                raise InvalidField("tools", message)
    others = {name: json.loads(text) for name, text, is_strict in functions if not is_strict}
    return _with_relaxed(strict, others, max(room, 0)) if others else strict


def _with_relaxed(
    strict: dict[str, dict[str, Any]], others: Mapping[str, Mapping[str, Any]], room: int
) -> dict[str, dict[str, Any]]:
    """Adds the schemas that are not strict. Where all together are too much, the largest give way."""
    sizes = [SchemaGraph(schema, any_order=True).size for schema in others.values()]
    max_size = MAX_SCHEMA_SIZE
    while True:
        if sum(min(size, max_size) for size in sizes) <= room:
            # The type stays whatever else goes, as a call's reader expects an object.
            schemas = strict | {
                name: relaxed(schema, any_order=True, max_size=max_size) | {"type": "object"}
                for name, schema in others.items()
            }
            if not max_size or len(schemas) == 1 or _fit_one_grammar(schemas.values()):
                return schemas
        max_size = min(max_size, max(sizes)) * 2 // 3


def _fit_one_grammar(schemas: Iterable[Mapping[str, Any]]) -> bool:
    """llguidance's limits hold for a whole grammar, so schemas that pass alone may fail together."""
    choices = (f"%json {json.dumps({**schema, 'x-guidance': {'lenient': True}})}" for schema in schemas)
    return not grammar_error("start: " + " | ".join(choices))
