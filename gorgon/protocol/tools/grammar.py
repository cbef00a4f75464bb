"""The grammar, in llguidance's Lark, that holds an answer to well-formed calls of the given functions."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gorgon.protocol.fields import InvalidField
from gorgon.protocol.request import Function
from gorgon.protocol.tools.formats import CallFormat
from gorgon.protocol.tools.json_rules import UnorderedJson, json_rule, quoted
from gorgon.protocol.tools.order import Members, any_order
from gorgon.protocol.tools.parameters import AFTER_VALUE, BEFORE_NAME, BEFORE_VALUE, BareString, parameters_of
from gorgon.protocol.tools.schema import OnlyInOrder
from gorgon.runtime.text.chat_prompt import THOUGHT_END, THOUGHT_START
from gorgon.runtime.text.grammar import json_schema
from gorgon.runtime.text.tokenizer import Tokenizer


def format_tokens(tokenizer: Tokenizer, call_format: CallFormat) -> dict[int, str]:
    """The added tokens in the format's own text."""
    sample = call_format.spell([("", {}), ("", {})]) + "".join(call_format.other_markers)
    return {token: text for token, text in tokenizer.added_tokens.items() if text[:1] in "<[" and text in sample}


def tool_grammar(
    tokenizer: Tokenizer,
    call_format: CallFormat,
    functions: Sequence[Function],
    required: bool,
    parallel: bool,
    answer_format: Mapping[str, Any] | None,
    in_thought: bool,
) -> str:
    """Unless a call is `required`, the answer may be JSON in `answer_format`, or else a thought and text."""
    ids = {text: token for token, text in format_tokens(tokenizer, call_format).items()}
    splitter = re.compile(f"({'|'.join(map(re.escape, ids)) or '(?!)'})")

    def literal(text: str) -> str:
        pieces = filter(None, splitter.split(text))
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else json.dumps(piece) for piece in pieces)

    marker = _either(*map(literal, call_format.markers))
    if required:
        rules = [f"start: {marker} calls"]
    elif answer_format:
        if call_format.only_after is not None:
            raise InvalidField("response_format", "this model's calls cannot be told from JSON answers; drop one")
        rules = [f"start: {marker} calls | answer", f"answer: {json_rule(_answer_schema(answer_format))}"]
    else:
        rules = _text_or_calls(tokenizer, call_format, marker, ids, in_thought)
    more = f"({literal(call_format.separator)} call)*" if parallel and call_format.separator else ""
    rules.append(f"calls: {literal(call_format.opening)} call {more} {literal(call_format.closing)}")
    rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(functions))))
    for number, function in enumerate(functions):
        head = literal(call_format.before_name + function.name + call_format.before_arguments)
        rules.append(f"call_{number}: {head} arguments_{number} {literal(call_format.after_arguments)}")
        rules += _argument_rules(f"arguments_{number}", function, call_format.tags)
    return "\n".join(rules)


def _argument_rules(rule: str, function: Function, tags: bool) -> list[str]:
    """Arguments come in any order, unless the function is strict or its schema rules that out."""
    if not function.strict:
        with suppress(OnlyInOrder, RecursionError):
            return _unordered_tags(rule, function) if tags else _unordered_json(rule, function)
    if tags:
        return _ordered_tags(rule, function)
    return [f"{rule}: {json_rule(_argument_schema(function), lenient=not function.strict)}"]


def _unordered_json(rule: str, function: Function) -> list[str]:
    schema = _argument_schema(function)
    values = UnorderedJson(rule, schema)
    if (arguments := values.value(schema)) is None:
        raise OnlyInOrder
    return [f"{rule}: {arguments}", *values.rules]


def _unordered_tags(rule: str, function: Function) -> list[str]:
    parameters = parameters_of(function) or {}
    values = UnorderedJson(rule, _argument_schema(function))
    values.count_keys(len(parameters))
    rules = []
    required: list[str] = []
    optional: list[str] = []
    for number, (name, parameter) in enumerate(parameters.items()):
        value = f"{rule}_{number}"
        if parameter.bare:
            rules.append(_bare_rule(value, parameter.bare))
        elif content := values.value(parameter.schema):
            rules.append(f"{value}: {content} {quoted(AFTER_VALUE)}")
        elif parameter.required:
            raise OnlyInOrder
        else:
            continue
        (required if parameter.required else optional).append(_tag(name, value))
    return [*any_order(rule, Members(required, optional)), *rules, *values.rules]


def _ordered_tags(rule: str, function: Function) -> list[str]:
    rules = []
    tags = []
    for number, (name, parameter) in enumerate((parameters_of(function) or {}).items()):
        value = f"{rule}_{number}"
        if parameter.bare:
            rules.append(_bare_rule(value, parameter.bare))
        else:
            rules.append(f"{value}: {value}_json {quoted(AFTER_VALUE)}")
            rules.append(f"{value}_json: {json_rule(parameter.schema, lenient=not function.strict)}")
        tags.append(f"({_tag(name, value)}){'' if parameter.required else '?'}")
    return [f"{rule}: " + (" ".join(tags) or '""'), *rules]


def _tag(name: str, value_rule: str) -> str:
    return f"{quoted(BEFORE_NAME + name + BEFORE_VALUE)} {value_rule}"


def _bare_rule(rule: str, bare: BareString) -> str:
    """The rule for a string without quotes and the end of its tag."""
    if bare.choices:
        return f"{rule}: " + " | ".join(quoted(choice + AFTER_VALUE) for choice in bare.choices)
    longest = "" if bare.longest is None else bare.longest
    return f"{rule}[lazy]: /(?s:.{{{bare.shortest},{longest}}})/ {quoted(AFTER_VALUE)}"


def _text_or_calls(
    tokenizer: Tokenizer, call_format: CallFormat, marker: str, ids: Mapping[str, int], in_thought: bool
) -> list[str]:
    """A `reply` follows a thought. Without a thought it is `direct`, and cannot start as one does."""
    # No regular expression matches an added token, and text may hold some. Tags and markers come as one, or spelled.
    added = tokenizer.added_tokens.keys() - tokenizer.stop_ids
    starts, ends = (
        {token for token in added if tokenizer.added_tokens[token] == tag and tokenizer.has_text(token)}
        for tag in (THOUGHT_START, THOUGHT_END)
    )
    rules = [
        "start: thought" if in_thought else f"start: {_either('started', *_then('SPACE?', starts))} thought | direct",
        f"thought: {_passages(added - ends)} (TEXT | {_either('ended', *_then('TEXT?', ends))} reply)",
        f"started[lazy]: SPACE {json.dumps(THOUGHT_START)}",
        f"ended[lazy]: ANY {json.dumps(THOUGHT_END)}",
        *("TEXT: ANY", "ANY: /(?s:.*)/", r"SPACE: /\s*/"),
    ]
    spelled = _either(*map(json.dumps, call_format.markers))
    if call_format.only_after is not None:
        lead = [f"<[{token}]>?" for token, text in tokenizer.added_tokens.items() if text == call_format.only_after]
        reply = f"reply: {''.join(lead)} (PROSE | {marker} calls)"
        return [*rules, reply, "direct: reply", f"PROSE: ANY & ~({spelled} ANY)"]
    others = added - set(ids.values())
    firsts = [*_then("TEXT?", others - starts), *_then("WORDS", starts)]
    openings = _either("opened", *_then("TEXT?", [ids[text] for text in call_format.markers if text in ids]))
    return [
        *rules,
        f"reply: {_passages(others)} ending",
        "direct: " + _either("ending", *(f"{first} reply" for first in firsts)),
        f"ending: TEXT | {openings} calls",
        f"opened[lazy]: ANY {spelled}",
        r"WORDS: SPACE /\S/ ANY",
    ]


def _either(*rules: str) -> str:
    return f"({' | '.join(rules)})"


def _then(text: str, tokens: Collection[int]) -> list[str]:
    """The rule for `text` and then one of the tokens, if there are any."""
    return [f"{text} <[{','.join(map(str, sorted(tokens)))}]>"] if tokens else []


def _passages(tokens: Collection[int]) -> str:
    return "".join(f"({rule})*" for rule in _then("TEXT?", tokens))


def _argument_schema(function: Function) -> dict[str, Any]:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise InvalidField("tools", f"the parameters of {function.name} are no object; give them the type 'object'")
    if "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}:
        schema.setdefault("additionalProperties", False)  # a function takes no arguments but its own
    return schema


def _answer_schema(answer_format: Mapping[str, Any]) -> Mapping[str, Any]:
    if answer_format.get("type") in ("json_object", "json_schema"):
        return json_schema(answer_format)
    raise InvalidField("response_format", "tools combine only with a JSON object or schema; drop one of the two")
