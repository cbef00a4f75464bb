"""Lark rules for JSON whose keys come in any order.

llguidance's `%json` holds keys to their declared order, so a key that the model passes over is lost. The objects of
a schema, and the arrays and unions around them, are therefore written out here. All other values are left to `%json`.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from gorgon.protocol.fields import InvalidField
from gorgon.protocol.tools import schema as tool_schema
from gorgon.protocol.tools.order import Members, any_order, can_count, counted_any_order, repeated
from gorgon.protocol.tools.schema import Document, OnlyInOrder, Parts, Schema
from gorgon.runtime.text.grammar import JSON_STYLE
from gorgon.runtime.text.matcher import on_deep_stack

# These rules cost more than `%json`, in size and at every step. A key takes up to two parser items, and in a union the
# keys of all branches are open at once.
_MOST_KEYS = 900
_KEYS_PER_BRANCH = 6  # a branch of a union takes about as many items for itself as this many keys
# Combinations multiply. These bound the time that one schema takes.
_MOST_RULES = 5000
_MOST_CHARACTERS = 20_000_000
# Each check by llguidance has a fixed cost, and the same small schemas come in every tool and every turn.
_CACHED_CHECKS = 4096
_LONGEST_CACHED = 1000  # characters, which bounds the cache's memory

# The text is cut into the same lexemes as by `%json`, since the lexer cannot step back when a union holds both.
_LEXEMES = {
    ",": json.dumps(JSON_STYLE["item_separator"]),
    ":": json.dumps(JSON_STYLE["key_separator"]),
    **{bracket: json.dumps(bracket) for bracket in "{}[]"},
}
_ANY_KEY = r'/"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00[01][0-9a-fA-F])*"/'
_UNESCAPED_KEY = r'/"[^"\\\x00-\x1F\x7F]*"/'  # on which a pattern can be matched as it stands

_MAY_NAME_KEYS = re.compile(r'"(properties|required|\$ref)":|"const": [\[{]|"enum": \[[^\]]*[\[{]')
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a class or a character


def json_rule(schema: Mapping[str, Any], lenient: bool = False, style: Mapping[str, Any] = JSON_STYLE) -> str:
    """Keys keep their declared order. A `lenient` schema's keywords that llguidance cannot enforce are skipped."""
    settings = {**style, "lenient": lenient, "coerce_one_of": lenient}
    try:
        return "%json " + json.dumps({**schema, "x-guidance": settings}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidField("tools", f"a schema is not plain JSON ({error}); correct it") from error


def quoted(text: str) -> str:
    """The text as a string of JSON or of Lark."""
    return json.dumps(text, ensure_ascii=False)


class UnorderedJson:
    """Collects the `rules` for values within one lenient schema. Any method may raise `OnlyInOrder`."""

    def __init__(self, prefix: str, root: Mapping[str, Any]) -> None:
        if _error(json_rule(root, lenient=True)):
            raise OnlyInOrder  # and llguidance then tells the client what is wrong
        self.rules: list[str] = []
        self._prefix = prefix
        self._document = Document(root)
        self._names: dict[str, str | None] = {}  # the rule for each list of parts, by the list's text
        self._reused: set[str | None] = set()
        self._keys = 0
        self._characters = 0
        self._lexemes = _LEXEMES

    def value(self, *schemas: Schema) -> str | None:
        """The name of the rule for a value that satisfies all the schemas, or None if no value does."""
        parts = self._document.parts(schemas)
        if parts is None:
            return None
        text = json.dumps(parts)
        self._characters += len(text)
        if len(self._names) > _MOST_RULES or self._characters > _MOST_CHARACTERS:
            raise OnlyInOrder
        if text in self._names:
            self._reused.add(self._names[text])
            return self._names[text]
        rule = f"{self._prefix}_value_{len(self._names)}"
        self._names[text] = rule  # before its body, which may refer to it
        found = self._alternatives(rule, parts) if self._takes_apart(text) else [plain_rule({"allOf": parts})]
        if body := " | ".join(dict.fromkeys(filter(None, found))):
            self.rules.append(f"{rule}: {body}")
            return rule
        if rule in self._reused:
            raise OnlyInOrder
        self._names[text] = None
        return None

    def count_keys(self, count: int) -> None:
        self._keys += count
        if self._keys > _MOST_KEYS:
            raise OnlyInOrder

    def _takes_apart(self, schema_text: str) -> bool:
        """Returns whether a value needs rules of its own. This and the next three are for other notations to change."""
        return bool(_MAY_NAME_KEYS.search(schema_text))

    def _scalar(self, rule: str, schema: Mapping[str, Any]) -> str | None:
        return plain_rule(schema)

    def _declared_key(self, name: str) -> str:
        return quoted(quoted(name))

    def _any_key(self) -> str:
        return _ANY_KEY

    def _alternatives(self, rule: str, parts: Parts) -> list[str | None]:
        if (branches := tool_schema.branches(parts)) is not None:
            self.count_keys(_KEYS_PER_BRANCH * max(len(branches) - 2, 0))  # a pair is mostly a value or null
            return [self.value(*branch) for branch in branches]
        scalars = tool_schema.scalar_schema(parts)
        return [
            self._scalar(f"{rule}_scalar", scalars) if scalars else None,
            self._object(f"{rule}_object", parts) if tool_schema.allows(parts, "object") else None,
            self._array(f"{rule}_array", parts) if tool_schema.allows(parts, "array") else None,
        ]

    def _object(self, rule: str, parts: Parts) -> str | None:
        needed = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        names = dict.fromkeys(name for part in parts for name in part.get("properties", ())) | needed
        self.count_keys(len(names))
        comma, colon, closing = (self._lexemes[each] for each in ",:}")
        required: list[str] = []
        optional: list[str] = []
        for name in names:
            if value := self._property(parts, name):
                (required if name in needed else optional).append(f"{self._declared_key(name)} {colon} {value}")
            elif name in needed:
                return None
        # Where a schema merely fails to forbid other keys, a model that misspells a required one must not be let
        # through: it could then neither close the object nor see why.
        invites_others = any(part.keys() & {"additionalProperties", "patternProperties"} for part in parts)
        members = Members(required, optional, comma, closing, self._others(rule, parts, names), not invites_others)

        fewest, most = tool_schema.bounds(parts, "Properties")
        fewest = max(fewest - len(required), 0)
        most = None if most is None else most - len(required)
        if (most is not None and most < fewest) or (fewest > len(optional) and not members.others):
            return None
        if most == 0 or not (optional or members.others):
            self.rules += any_order(rule, Members(required, (), comma, closing))
        elif not fewest and most is None:
            self.rules += any_order(rule, members)
        elif can_count(members, fewest, most):
            self.rules += counted_any_order(rule, members, fewest, most)
        else:
            raise OnlyInOrder
        return f"{self._lexemes['{']} {rule}"

    def _property(self, parts: Parts, name: str) -> str | None:
        matched = [pattern for pattern in tool_schema.key_patterns(parts) if self._matches(pattern, name)]
        return self.value(*tool_schema.property_schemas(parts, name, matched))

    def _matches(self, pattern: str, name: str) -> bool:
        return self.value({"const": name, "pattern": pattern}) is not None

    def _others(self, rule: str, parts: Parts, names: Collection[str]) -> list[str]:
        """The members whose keys are not declared: one for each pattern, and one for the keys that match none."""
        patterns = tool_schema.key_patterns(parts)  # llguidance has checked that no key matches two
        self.count_keys(len(patterns))
        searches = [pattern_search(pattern, '"') for pattern in patterns]
        declared = [self._declared_key(name) for name in names]
        colon = self._lexemes[":"]
        members = []
        for number, pattern in enumerate(patterns):
            key: str | None
            if any(self._matches(pattern, name) for name in names):
                key = self._key(f"{rule}_key_{number}", f"{_UNESCAPED_KEY} & {searches[number]}", declared)
            else:
                key = self.value({"type": "string", "pattern": pattern})
            value = self.value(*tool_schema.property_schemas(parts, None, [pattern]))
            if key and value:
                members.append(f"{key} {colon} {value}")
        if value := self.value(*tool_schema.property_schemas(parts, None, [])):
            key = self._key(f"{rule}_key", _UNESCAPED_KEY if patterns else self._any_key(), declared + searches)
            members.append(f"{key} {colon} {value}")
        return members

    def _key(self, name: str, allowed: str, excluded: Collection[str]) -> str:
        """Defines a terminal, as only those can exclude, and returns its name."""
        terminal = name.upper()
        self.rules.append(f"{terminal}: {allowed}" + (f" & ~({' | '.join(excluded)})" if excluded else ""))
        return terminal

    def _array(self, rule: str, parts: Parts) -> str | None:
        fewest, most = tool_schema.bounds(parts, "Items")
        leading, rest = tool_schema.item_schemas(parts)
        self.count_keys(len(leading))
        opening, comma, closing = (self._lexemes[each] for each in "[,]")
        items: list[str] = []
        for schemas in [*leading, rest][:most]:
            if (item := self.value(*schemas)) is None:
                most = len(items)
                break
            items.append(item)
        if most is not None and most < fewest:
            return None
        for index, item in enumerate(items):
            if index == len(leading):
                tail = repeated(f"{comma} {item}", fewest, most, written=index + 1)
            elif index + 1 < len(items):
                tail = f"({comma} {rule}_{index + 1}){'' if index + 1 < fewest else '?'}"
            else:
                tail = ""
            self.rules.append(f"{rule}_{index}: {item} {tail}")
        return f"{opening} {rule}_0{'' if fewest else '?'} {closing}" if items else f"{opening} {closing}"


def plain_rule(schema: Mapping[str, Any]) -> str | None:
    """The `%json` for a schema that names no keys, or None if no value satisfies it."""
    expression = json_rule(schema, lenient=True)
    error = _cached_error(expression) if len(expression) <= _LONGEST_CACHED else _error(expression)
    if error and "Unsatisfiable schema" not in error:
        raise OnlyInOrder
    return None if error else expression


def pattern_search(pattern: str, quote: str = "") -> str:
    """The terminal for a text in which the pattern is found. Lark's regular expressions have no anchors."""
    from llguidance import regex_to_lark

    alternatives: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    search = regex_to_lark("|".join(map(_unanchored, alternatives)), "dw")
    terminal = f"/{quote}({search}){quote}/"
    if _error(terminal):
        raise OnlyInOrder
    return terminal


def _unanchored(pieces: list[str]) -> str:
    at_start = pieces[:1] == ["^"]
    at_end = pieces[-1:] == ["$"]
    inner = pieces[at_start : len(pieces) - at_end]
    if "^" in inner or "$" in inner:
        raise OnlyInOrder
    return ("" if at_start else ".*") + "".join(inner) + ("" if at_end else ".*")


def _error(expression: str) -> str:
    """Why llguidance refuses the expression; empty if it does not."""
    from llguidance import LLMatcher

    return on_deep_stack(LLMatcher.validate_grammar, f"start: {expression}")


_cached_error = lru_cache(_CACHED_CHECKS)(_error)
