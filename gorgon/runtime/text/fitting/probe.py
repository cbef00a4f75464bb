"""Learns what a chat template accepts by rendering small chats, since its source says little about what it does.

A small chat is written as a sketch, with a word for each turn, such as "system user call+text result". A word is a
role, `call`, `calls` (two of them) or `result`. These may follow it after a plus sign:

    text      content beside the calls          empty      no content
    thought   a past thought                    long-id    an id that is not nine letters or digits
    string    arguments as a JSON string        no-id      no id at all
    cut       the start of such a string        nameless   a result without the function's name
"""

import json
import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import count, product
from typing import Any

from gorgon.errors import GorgonError
from gorgon.runtime.text.chat_template import Chat, ChatTemplate
from gorgon.runtime.text.fitting.form import THOUGHT_PART, Form
from gorgon.runtime.text.past_thoughts import THOUGHT

_FUNCTION = "probed_function"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_PURPOSE = "Probed purpose"
_TOOLS = [{"type": "function", "function": {"name": _FUNCTION, "description": _PURPOSE, "parameters": _PARAMETERS}}]
_FIRST_MARK = 731_000_000  # Marks are digits, which pass unchanged through tojson, trim and upper. Nine suit an id.
# A template that expects a string dumps anything else: as Python would, or, in the case of a part, as JSON.
_DUMPED = re.compile(r"""(?:': '|"thinking": ?")\d{9}""")
_THOUGHT_FIELDS = (THOUGHT, "reasoning", "thought", "tool_plan", THOUGHT_PART)
# Most templates show a thought only in some places.
_THOUGHT_SKETCHES = ("user assistant+thought", "user assistant+thought user", "user call+thought result")


class Probe:
    """Answers questions about one template, with or without tools, and remembers the answers."""

    def __init__(self, template: ChatTemplate, name: str, with_tools: bool) -> None:
        self._template = template
        self._variables = {"chat_template": name, "tools": _TOOLS if with_tools else None}
        self._answers: dict[str, bool] = {}

    def accepts(self, *sketches: str) -> bool:
        """Whether the template renders each of the chats whole, and with the tools if it lists any."""
        for sketch in sketches:
            if sketch not in self._answers:
                self._answers[sketch] = self._shows(self.form or Form(), sketch, *self._tool_marks)
        return all(self._answers[sketch] for sketch in sketches)

    def completed(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds the variables that the template takes for granted."""
        if not self._needs_variables:
            return variables
        tools = variables.get("tools") or []
        functions = json.dumps(tools, indent=2, ensure_ascii=False, default=str) if tools else ""
        return {"functions": functions, "datetime": f"{date.today():%b %d %Y}", **variables, "tools": tools}

    @cached_property
    def form(self) -> Form | None:
        """The shape of fields that is nearest to the usual one and that the template shows, if it shows a question."""
        form = self._first_shown(_content_forms(Form(), "user"), "user")
        if form is None:
            return None
        for role, sketch in (("assistant", "user assistant user"), ("system", "system user")):
            form = self._first_shown(_content_forms(form, role), sketch) or form
        call_forms = (
            replace(each, null_beside_calls=null, string_arguments=string)
            for each, null, string in product(_content_forms(form, "tool"), (False, True), (False, True))
        )
        form = self._first_shown(call_forms, "user call result") or form
        thought_forms = (replace(form, thought_field=field) for field in _THOUGHT_FIELDS)
        return self._first_shown(thought_forms, *_THOUGHT_SKETCHES) or form

    @cached_property
    def shows_images(self) -> bool:
        """Whether the template writes a placeholder for a part that is an image."""
        text = {"type": "text", "text": str(_FIRST_MARK)}
        chats = ([{"role": "user", "content": parts}] for parts in ([text], [text, {"type": "image"}]))
        without, shown = (self._render(chat, self.completed(self._variables)) for chat in chats)
        return shown is not None and shown != without and not _DUMPED.search(shown)

    @cached_property
    def _tool_marks(self) -> list[str]:
        return [_PURPOSE] if self._shows(self.form or Form(), "user", _PURPOSE) else []

    @cached_property
    def _needs_variables(self) -> bool:
        chats = (form.apply(_Sketch("user").chat) for form in _content_forms(Form(), "user"))
        return all(self._render(chat, self._variables) is None for chat in chats)

    def _first_shown(self, forms: Iterable[Form], *sketches: str) -> Form | None:
        return next((form for form in forms if any(self._shows(form, sketch) for sketch in sketches)), None)

    def _shows(self, form: Form, words: str, *more_marks: str) -> bool:
        sketch = _Sketch(words)
        marks = (*sketch.marks, *more_marks)
        text = self._render(form.apply(sketch.chat), self.completed(self._variables))
        return text is not None and all(mark in text for mark in marks) and not _DUMPED.search(text)

    def _render(self, chat: Chat, variables: Mapping[str, Any]) -> str | None:
        try:
            return self._template.render(chat, deepcopy(variables))
        except GorgonError:
            return None


def _content_forms(form: Form, role: str) -> tuple[Form, Form]:
    return form, replace(form, roles_with_parts=form.roles_with_parts | {role})


class _Sketch:
    """Builds the chat that a sketch stands for, and lists the texts that its prompt must hold."""

    def __init__(self, words: str) -> None:
        self.marks: list[str] = []
        self._numbers = map(str, count(_FIRST_MARK))
        self._unanswered: list[str] = []
        self.chat = [self._message(*word.split("+")) for word in words.split()]

    def _message(self, kind: str, *traits: str) -> dict[str, Any]:
        message: dict[str, Any]
        if kind in ("call", "calls"):
            calls = [self._call(traits) for _ in range(2 if kind == "calls" else 1)]
            message = {"role": "assistant", "content": self._mark() if "text" in traits else "", "tool_calls": calls}
        elif kind == "result":
            message = {"role": "tool", "content": self._mark()}
            if "no-id" not in traits:
                message["tool_call_id"] = self._unanswered.pop(0) if self._unanswered else next(self._numbers)
            if "nameless" not in traits:
                message["name"] = _FUNCTION
        else:
            message = {"role": kind, "content": "" if "empty" in traits else self._mark()}
        if "thought" in traits:
            message[THOUGHT] = self._mark()
        return message

    def _call(self, traits: tuple[str, ...]) -> dict[str, Any]:
        arguments: str | dict[str, str] = {"key": self._mark()}
        if "string" in traits:
            arguments = json.dumps(arguments)
            self.marks.append(arguments)  # a template that encodes it a second time does not accept it
        elif "cut" in traits:
            arguments = json.dumps(arguments).removesuffix('"}')
        call = {"type": "function", "function": {"name": _FUNCTION, "arguments": arguments}}
        if "no-id" in traits:
            return call
        call_id = ("call_" if "long-id" in traits else "") + next(self._numbers)
        self._unanswered.append(call_id)
        return {"id": call_id, **call}

    def _mark(self) -> str:
        self.marks.append(next(self._numbers))
        return self.marks[-1]
