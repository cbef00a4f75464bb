"""Renders a checkpoint's own chat template in a sandbox, with what transformers offers to templates."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import filterfalse
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gorgon.errors import GorgonError
from gorgon.runtime.text.past_thoughts import THOUGHT, is_thought_part, past_thought
from gorgon.support.files import one_line

Chat = list[dict[str, Any]]  # as `check_messages` returns it

_ROLE = re.compile(r"[\w-]+")


class ChatTemplate:
    """Holds one template, or several by name. `origin` is the file they came from, for error messages."""

    def __init__(self, templates: Any, origin: str, special_tokens: Mapping[str, Any]) -> None:
        self._origin = origin
        self._special_tokens = special_tokens
        self._sources = _by_name(templates, origin)
        self._compiled: dict[str, jinja2.Template] = {}

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._sources.values())

    def rewritten(self, change: Callable[[str], str]) -> "ChatTemplate":
        """Returns a copy with `change` applied to its sources and its named tokens."""
        sources = {name: change(source) for name, source in self._sources.items()}
        special_tokens = {key: change(text) for key, text in self._special_tokens.items()}
        return ChatTemplate(sources, self._origin, special_tokens)

    def selected(self, variables: Mapping[str, Any]) -> str:
        """Returns the name of the template to use, which a variable named `chat_template` may give."""
        for_tools = variables.get("tools") is not None and "tool_use" in self._sources
        name = variables.get("chat_template") or ("tool_use" if for_tools else "default")
        if not isinstance(name, str) or name not in self._sources:
            raise GorgonError(
                f"{self._origin} has no chat template named {name!r}; set chat_template to one of {list(self._sources)}"
            )
        return name

    def render(self, messages: Chat, variables: Mapping[str, Any]) -> str:
        """Returns the prompt for the messages. The template may change the lists that it is given."""
        context = {"tools": None, "documents": None, "add_generation_prompt": True, **self._special_tokens, **variables}
        context.pop("chat_template", None)
        template = self._template(self.selected(variables))
        try:
            return template.render({**context, "messages": messages})
        except Exception as error:  # a template is a foreign program, and can fail in any way
            raise GorgonError(
                f"the model's chat template rejected the chat: {one_line(error)}; change the messages, or send raw text"
            ) from error

    def _template(self, name: str) -> jinja2.Template:
        if name not in self._compiled:
            try:
                self._compiled[name] = _environment().from_string(self._sources[name])
            except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
                raise GorgonError(
                    f"the chat template in {self._origin} is invalid at its line {getattr(error, 'lineno', 1)}: "
                    f"{one_line(error)}; correct it, or send raw text"
                ) from error
        return self._compiled[name]


def check_messages(messages: Any) -> Chat:
    """Returns copies of the messages in one shape, without the fields that are None.

    Each content is one string, a past thought is `reasoning_content`, and each tool call has a `function`.
    """
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise GorgonError("messages must be a non-empty list, such as [{'role': 'user', 'content': 'Hello'}]")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise GorgonError(f"messages[{index}] is a {type(message).__name__}; give a dict with a role and content")
        role = message.get("role")
        if not isinstance(role, str) or not _ROLE.fullmatch(role):
            raise GorgonError(f"messages[{index}] has the role {one_line(repr(role), 40)}; give one such as 'user'")
        if "content" not in message and role != "assistant":
            raise GorgonError(f"messages[{index}] has no content; give its text under the key 'content'")
        fields = {key: value for key, value in message.items() if value is not None}
        fields["content"] = content_text(message.get("content"), index)
        if thought := past_thought(message):
            fields[THOUGHT] = thought
        if calls := fields.pop("tool_calls", None):
            fields["tool_calls"] = _checked_calls(calls, index)
        checked.append(fields)
    return checked


def _checked_calls(calls: Any, index: int) -> list[dict[str, Any]]:
    checked = []
    call: Any
    for call in calls if isinstance(calls, list | tuple) else [calls]:
        match call:
            case {"function": {"name": str()} as function} | ({"name": str()} as function):
                arguments = map_strings(function.get("arguments", {}), str)  # so that they can be written as JSON
                checked.append({**call, "function": {**function, "arguments": arguments}})
            case _:
                raise GorgonError(
                    f"messages[{index}] has malformed tool_calls; give a list of {{'name': ..., 'arguments': ...}}"
                )
    return checked


def content_text(content: Any, index: int) -> str:
    """Returns the text of the content of `messages[index]`."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise GorgonError(f"messages[{index}] has {type(content).__name__} content; give a string or a list of parts")
    texts = []
    for part in filterfalse(is_thought_part, content):
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise GorgonError(
                    f"messages[{index}] has a part of type {kind[:40]!r}, which cannot be read; give text"
                )
            case _:
                raise GorgonError(f"messages[{index}] has a malformed part; give {{'type': 'text', 'text': '...'}}")
    return "\n".join(filter(None, texts))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Returns a deep copy of plain data with `change` applied to its strings. Anything else is refused."""
    try:
        return _map_strings(value, change)
    except RecursionError as error:
        raise GorgonError("the messages or template variables are nested too deeply; flatten them") from error


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    # A template could call an object's methods, and the sandbox does not know which are harmless.
    raise GorgonError(
        f"a chat template cannot be given a {type(value).__name__}; use strings, numbers, lists and dicts"
    )


def _by_name(templates: Any, origin: str) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list) and all(isinstance(item, dict) for item in templates):
        templates = {str(item.get("name")): item.get("template") for item in templates}
    if not isinstance(templates, dict) or not all(isinstance(source, str) for source in templates.values()):
        raise GorgonError(f"chat_template in {origin} is neither text nor a list of named templates; correct it")
    return templates


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training; here it just yields its body."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Replaces jinja2's filter, which escapes HTML and sorts keys."""
    value = list(value) if isinstance(value, Iterator) else value  # as `map` and `select` yield
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class _Namespace(jinja2.utils.Namespace):
    """Refuses private names, through which a template could reach Python's internals."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        jinja2.utils.Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"a namespace cannot hold the private name {name!r}")
        jinja2.utils.Namespace.__setitem__(self, name, value)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also lets a template use a list as a queue, as those written for llama.cpp do."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(obj, attr, value)


def _environment() -> jinja2.Environment:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
        # Functions rather than classes, so that templates get no type to work from.
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
        namespace=lambda *args, **kwargs: _Namespace(*args, **kwargs),
    )
    return environment
