"""The Lark rules for one function's arguments, as an object or as tags."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gorgon.protocol.request import Function
from gorgon.protocol.tools import strings
from gorgon.protocol.tools.formats import KEY, MARKUP, Tag, Tags
from gorgon.protocol.tools.json_rules import UnorderedJson, json_rule, plain_rule, quoted
from gorgon.protocol.tools.literals import ANY, Literals, either
from gorgon.protocol.tools.notation import BARE_KEY, ESCAPING_QUOTES, JSON, PYTHON_CONSTANTS, Notation
from gorgon.protocol.tools.order import Members, any_order
from gorgon.protocol.tools.parameters import ToolParameter, parameters_of
from gorgon.protocol.tools.schema import DEFINITIONS, OnlyInOrder, Parts
from gorgon.runtime.text.grammar import JSON_STYLE

_CACHED_FUNCTIONS = 256  # an agent sends the same tools in every turn
_LONGEST_CACHED = 1 << 15  # characters of a schema, which bounds the cache's memory
_SINGLY_QUOTED = r"""([^'\\]|\\['"\\nrt]|\\x[0-9a-f]{2}|\\u[0-9a-ce-f][0-9a-f]{3})"""  # one character of Python's
_UNESCAPED = r"[^'\\]"


def argument_rules(
    rule: str, function: Function, notation: Notation, tags: Tags | None, literals: Literals, most_rules: float
) -> list[str]:
    """Defines `rule`. Arguments come in any order, unless the function is strict or that takes too many rules."""
    schema = json.dumps(function.parameters)
    build = _cached_rules if len(schema) <= _LONGEST_CACHED else _rules
    arguments = (rule, schema, function.strict, notation, tags, literals)
    rules = build(*arguments, ordered=False)
    return rules if len(rules) <= most_rules else build(*arguments, ordered=True)


def _rules(
    rule: str, text: str, strict: bool, notation: Notation, tags: Tags | None, literals: Literals, ordered: bool
) -> list[str]:
    schema = json.loads(text)
    if tags:
        parameters = parameters_of(Function(name="f", parameters=schema, strict=strict)) or {}
        notation = replace(notation, quote="'") if tags.quote == "'" else notation
    # JSON, which can be held to an order, is near enough to any notation whose quotes escape.
    if not (ordered or (strict and notation.quote in ESCAPING_QUOTES)):
        with suppress(OnlyInOrder, RecursionError):
            values = (
                UnorderedJson(rule, schema) if notation == JSON else _NotatedValues(rule, schema, notation, literals)
            )
            if tags:
                values.count_keys(len(parameters))
                return [*_TagRules(tags, literals, values).define(rule, parameters, ordered=strict), *values.rules]
            if arguments := values.value(schema):
                return [f"{rule}: {arguments}", *values.rules]
    if tags:
        return _TagRules(tags, literals, None).define(rule, parameters, ordered=True)
    return [f"{rule}: {json_rule(schema, lenient=not strict, style=_style(notation))}"]


_cached_rules = lru_cache(_CACHED_FUNCTIONS)(_rules)


def _style(notation: Notation) -> dict[str, Any]:
    """Returns llguidance's options for JSON that is spaced and escaped as in the notation."""
    style = JSON_STYLE | {"item_separator": notation.comma, "key_separator": notation.colon}
    if notation.padding:
        style = {"whitespace_pattern": notation.padding.removesuffix("?")}
    return style | {"json_allow_general_unicode_escapes": notation.ensure_ascii}


class _NotatedValues(UnorderedJson):
    """Values in another notation, or with other spacing. JSON's strings, keys and constants stay allowed."""

    def __init__(self, prefix: str, root: Mapping[str, Any], notation: Notation, literals: Literals) -> None:
        super().__init__(prefix, root)
        self._notation = notation
        self._literals = literals
        if padding := notation.padding:
            self._lexemes = {each: f"/{re.escape(each)}{padding}/" for each in "{[,"}
            self._lexemes |= {each: f"/{padding}{re.escape(each)}/" for each in "}]"} | {":": "/: ?/"}
        else:
            self._lexemes = self._lexemes | {",": f"/,{_space(notation.comma)}/", ":": f"/:{_space(notation.colon)}/"}

    def _takes_apart(self, schema_text: str) -> bool:
        return True

    def _alternatives(self, rule: str, parts: Parts) -> list[str | None]:
        return super()._alternatives(rule, parts or [{}])

    def _scalar(self, rule: str, schema: Mapping[str, Any]) -> str | None:
        plain = plain_rule(schema)
        if plain and self._notation.ensure_ascii:
            plain = json_rule(schema, lenient=True, style=_style(replace(JSON, ensure_ascii=True)))
        if plain is None or self._notation.is_json:
            return plain
        parts = schema["allOf"]
        ways = [plain, *(quoted(text) for text in strings.constants(parts) if text in PYTHON_CONSTANTS)]
        if self._notation.quote != '"' and strings.admits(parts, type="string"):
            ways += self._strings(rule, parts)
        return " | ".join(ways)

    def _strings(self, rule: str, parts: Parts) -> list[str]:
        quote = self._notation.quote
        if (choices := strings.choices(parts)) is not None:
            spell = quoted if quote in ESCAPING_QUOTES else self._literals.exactly
            return [spell(self._notation.spell(choice)) for choice in choices]
        if quote in ESCAPING_QUOTES:
            text = strings.terminal(parts, _UNESCAPED if strings.shapes(parts) else _SINGLY_QUOTED)
            self.rules.append(f"{rule.upper()}: {quoted(quote)} ({text}) {quoted(quote)}")
            return [rule.upper()]
        self.rules += self._literals.until(rule, strings.terminal(parts), [quote], once=not strings.is_free(parts))
        return [f"{self._literals.exactly(quote)} {rule}"]

    def _declared_key(self, name: str) -> str:
        return either([quoted(self._notation.spell_key(name)), super()._declared_key(name)])

    def _any_key(self) -> str:
        own = {"": [f"/{BARE_KEY}/"], "'": [f"/'{_UNESCAPED}*'/"]}.get(self._notation.key_quote, [])
        return either([*own, super()._any_key()])


def _space(punctuation: str) -> str:
    return " " if punctuation.endswith(" ") else " ?"


def _narrowed(schema: Mapping[str, Any], **keywords: Any) -> dict[str, Any]:
    """Returns the schema with further keywords. Its definitions stay at the root, where references look for them."""
    definitions = {key: value for key, value in schema.items() if key in DEFINITIONS}
    return {"allOf": [{key: value for key, value in schema.items() if key not in DEFINITIONS}, keywords], **definitions}


class _TagRules:
    """Without `values`, the keys inside a value keep their declared order."""

    def __init__(self, tags: Tags, literals: Literals, values: UnorderedJson | None) -> None:
        self._tags = tags
        self._literals = literals
        self._values = values
        self._rules: list[str] = []

    def define(self, rule: str, parameters: Mapping[str, ToolParameter], ordered: bool) -> list[str]:
        # Thousands of parser items would each step through the text before a key.
        self._rules.append(f"{rule}_start: {self._literals.exactly(self._tags.start)}")
        members = []
        for number, (name, parameter) in enumerate(parameters.items()):
            if ways := self._ways(f"{rule}_{number}", name, parameter):
                self._rules.append(f"{rule}_{number}: {' | '.join(ways)}")
                members.append((f"{rule}_start {quoted(name)} {rule}_{number}", parameter.required))
            elif parameter.required:
                raise OnlyInOrder  # and llguidance then tells the client what is wrong
        separator = self._literals.exactly(self._tags.separator)
        if ordered:
            return [*_in_order(rule, members, separator), *self._rules]
        required, optional = ([member for member, needed in members if needed is each] for each in (True, False))
        return [*any_order(rule, Members(required, optional, separator)), *self._rules]

    def _ways(self, rule: str, name: str, parameter: ToolParameter) -> list[str]:
        """Returns the expressions for what follows the parameter's name: one for each tag that its kinds have."""
        tags = {kind: Tag(tag.before.partition(KEY)[2], tag.after).of(name) for kind, tag in self._tags.by_kind}
        is_bare = bool(parameter.bare) and not self._tags.quote
        kinds_by_tag = defaultdict(set)
        for kind in sorted(parameter.kinds - {"string"} if is_bare and not parameter.openers else parameter.kinds):
            kinds_by_tag[tags["integer" if kind == "string" and not self._tags.quote else kind]].add(kind)
        ways = []
        if is_bare:
            constants = parameter.constants(kinds_by_tag[tags["string"]])
            ways += self._bare(f"{rule}_bare", parameter, constants, tags["string"], tags.get(MARKUP))
        for tag, kinds in kinds_by_tag.items():
            if kinds and (values := self._notated(parameter, kinds)):
                ways.append(
                    f"{self._literals.exactly(tag.before)} {either(values)} {self._literals.exactly(tag.after)}"
                )
        return ways

    def _notated(self, parameter: ToolParameter, kinds: Collection[str]) -> list[str]:
        schema = parameter.schema if kinds == parameter.kinds else _narrowed(parameter.schema, type=sorted(kinds))
        value = self._values.value(schema) if self._values else json_rule(schema, lenient=not parameter.strict)
        return [value, *map(quoted, parameter.constants(kinds))] if value else []

    def _bare(
        self, rule: str, parameter: ToolParameter, constants: list[str], tag: Tag, markup: Tag | None
    ) -> list[str]:
        """Constants are part of the string's lexeme, since the lexer would take their letters for a string."""
        texts = list(map(quoted, constants))
        for parts in parameter.bare:
            choices = strings.choices(parts)
            texts += [strings.terminal(parts)] if choices is None else map(quoted, choices)
        if not texts:
            return []
        text = either(texts)
        if parameter.openers:
            text = f"({text} & ~({either(map(quoted, parameter.openers))} {ANY}))"
        once = not all(map(strings.is_free, parameter.bare))
        spellings = [(tag.before, text, tag.after)]
        if markup and markup.before.startswith(tag.before):  # likewise for what sets this tag apart
            extra = quoted(markup.before.removeprefix(tag.before))
            spellings = [
                (tag.before, f"{text} & ~({extra} {ANY})", tag.after),
                (tag.before, f"{extra} {text}", markup.after),
            ]
        elif markup:
            spellings.append((markup.before, text, markup.after))
        for number, (_, terminal, end) in enumerate(spellings):
            self._rules += self._literals.until(f"{rule}_{number}", terminal, [end], once)
        return [f"{self._literals.exactly(before)} {rule}_{number}" for number, (before, _, _) in enumerate(spellings)]


def _in_order(rule: str, members: list[tuple[str, bool]], separator: str) -> list[str]:
    """Defines `rule` as (expression, required) members in the given order, with separators between."""
    rules = [f'{rule}_from_{len(members)}: ""']
    starts = []
    may_skip = True
    for number, (member, required) in enumerate(members):
        rules.append(f"{rule}_from_{number}: ({separator} {member}){'' if required else '?'} {rule}_from_{number + 1}")
        starts += [f"{member} {rule}_from_{number + 1}"] * may_skip
        may_skip = may_skip and not required
    return [f"{rule}: " + " | ".join(starts + ['""'] * may_skip), *rules]
