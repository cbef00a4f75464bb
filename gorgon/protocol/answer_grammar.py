"""The grammar, in llguidance's Lark, that holds an answer to its plan: well-formed calls, or JSON after a thought."""

import math
from collections.abc import Collection

from gorgon.protocol.answer_plan import AnswerPlan
from gorgon.protocol.fields import InvalidField
from gorgon.protocol.tools.argument_rules import argument_rules
from gorgon.protocol.tools.formats import CallFormat
from gorgon.protocol.tools.json_rules import json_rule, quoted
from gorgon.protocol.tools.literals import ANY, either
from gorgon.runtime.text.chat_prompt import Place
from gorgon.runtime.text.grammar import JSON_STYLE, JSON_TYPES, json_schema

_SPACE = r"/\s*/"
_GAP = r"/\s{1,4}/?"  # next to a thought's markers; left free, space lets a small model pad for ever


def answer_grammar(plan: AnswerPlan, most_rules: float = math.inf) -> str:
    """A function keeps its declared order if a free one takes more than `most_rules`."""
    is_bound = plan.must_call or plan.answer_format
    rules = [f"TEXT: {ANY}", f"SPACE: {_SPACE}", *(_bound_rules(plan) if is_bound else _free_rules(plan))]
    rules += _thought_rules(plan, may_end=not is_bound)
    # Special tokens that no format has are left to the model. The reader does not see them.
    rules.append(f"stray: {_any_special(plan, but=dict(plan.literals.special).values())}")
    if plan.call_format:
        rules += _call_rules(plan, plan.call_format, most_rules)
    return "\n".join(rules)


def _bound_rules(plan: AnswerPlan) -> list[str]:
    """Defines `start` and `reply` for an answer that is calls or JSON."""
    exactly = plan.literals.exactly
    replies = ["marked_calls"] if plan.call_format else []
    if plan.answer_format and not plan.must_call:
        if plan.answer_format.get("type") not in JSON_TYPES:
            raise InvalidField(
                "response_format", "tools combine only with a JSON object or schema; drop one of the two"
            )
        if plan.call_format and plan.call_format.looks_like_json:
            raise InvalidField("response_format", "this model's calls cannot be told from JSON answers; drop one")
        start = f"({exactly(plan.layout.content_start)}){'' if '' in plan.markers else '?'}"
        schema = json_schema(plan.answer_format)
        own_style = schema.get("x-guidance")
        answer = json_rule(schema, style=JSON_STYLE | own_style if isinstance(own_style, dict) else JSON_STYLE)
        replies.append(f"{start} ({answer}) ({exactly(plan.layout.content_end)})?")
    if plan.place is Place.CONTENT and plan.must_call:
        replies = [f"{_GAP} {either(map(exactly, plan.later_markers))} calls"]
    return _closed_start(plan, either(replies))


def _closed_start(plan: AnswerPlan, reply: str) -> list[str]:
    """Defines `start` and `reply` where no free text can come first."""
    opened = f"{plan.literals.exactly(plan.layout.thought_start)} thought"
    start = {Place.START: f"{_GAP} {opened} | direct", Place.THOUGHT: "thought"}.get(plan.place, "direct")
    lead = quoted(plan.call_format.lead if plan.call_format else "")  # one lexeme, as a gap may start alike
    return [f"start: {start}", f"direct: ({lead})? {reply}", f"reply: {_GAP} direct"]


def _free_rules(plan: AnswerPlan) -> list[str]:
    """Defines `start` and `reply` for an answer whose content is free."""
    literals = plan.literals
    content_start = plan.layout.content_start
    endings = ["TEXT"]
    rules = []
    for name, ends, rest in (("called", plan.later_markers, "calls"), ("finished", plan.content_ends, "")):
        if ends:
            rules += literals.until(name, "TEXT", ends)
            endings.append(f"{name} {rest}")
    rules.append(f"content: (TEXT? stray)* {either(endings)}")
    if plan.place is Place.CONTENT:
        return [*rules, "start: content", "reply: content"]
    if content_start and content_start.startswith(plan.markers[0]):  # only a function's name tells the two apart
        return [*rules, *_closed_start(plan, either([f"{literals.exactly(content_start)} content", "marked_calls"]))]
    rules += literals.until("marked", "SPACE", plan.markers)
    rules += literals.until("started", "SPACE", [plan.layout.thought_start])
    replies = ["content", "(SPACE? stray)* marked calls"]
    if literals.special_in([content_start]):
        rules += literals.until("framed", "SPACE", [content_start])
        replies.append("framed content")
    start = "thought" if plan.place is Place.THOUGHT else "(SPACE? stray)* started thought | reply"
    return [*rules, f"start: {start}", f"reply: {' | '.join(replies)}"]


def _thought_rules(plan: AnswerPlan, may_end: bool) -> list[str]:
    """Defines `thought` as the rest of an answer from inside its thought. `may_end` lets it stop there."""
    literals = plan.literals
    rules = literals.until("ended", "TEXT", [plan.layout.thought_end])
    endings = ["ended reply", *["TEXT"] * may_end]
    for number, (marker, opening) in enumerate(plan.thought_markers.items()):
        rules += literals.until(f"interrupted_{number}", "TEXT", [marker])
        endings.append(f"interrupted_{number} {'opened_calls' if opening else 'calls'}")
    tokens = _any_special(plan, but=literals.special_in([plan.layout.thought_end, *plan.thought_markers]))
    return [*rules, f"thought: (TEXT? {tokens})* {either(endings)}"]


def _call_rules(plan: AnswerPlan, call_format: CallFormat, most_rules: float) -> list[str]:
    exactly = plan.literals.exactly
    more = f"({exactly(call_format.separator)} call)*" if plan.parallel and call_format.separator is not None else ""
    closing = call_format.closing.rstrip()
    space = call_format.closing.removeprefix(closing)
    rules = [
        f"marked_calls: {either(map(exactly, call_format.markers))} calls",
        f"calls: {exactly(call_format.opening)} opened_calls",
        f"opened_calls: call {more} {exactly(closing)} ({exactly(space)})?",
        "call: " + " | ".join(f"call_{number}" for number in range(len(plan.functions))),
    ]
    for number, function in enumerate(plan.functions):
        heads, tails = (
            either(exactly(text, function.name) for text in texts) for texts in (call_format.heads, call_format.tails)
        )
        rules.append(f"call_{number}: {heads} arguments_{number} {tails}")
        rules += argument_rules(
            f"arguments_{number}", function, call_format.notation, call_format.tags, plan.literals, most_rules
        )
    return rules


def _any_special(plan: AnswerPlan, but: Collection[int]) -> str:
    """Returns the expression for any other special token that does not end the answer. No terminal matches those."""
    tokenizer = plan.tokenizer
    tokens = sorted(tokenizer.added_tokens.keys() - tokenizer.stop_ids - set(but))
    listed = ",".join(str(token) for token in tokens if not tokenizer.has_text(token))
    return f"<[{listed}]>" if listed else '""'
