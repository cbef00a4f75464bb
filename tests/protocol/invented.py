"""Chat templates for call formats that no model has: one for each shape, and random ones."""

import json
import string
from dataclasses import dataclass

from tests.protocol.scripted import ScriptedModel
from tests.support.real_templates import byte_tokenizer

_MACROS = """
{%- macro fenced(value, fence) -%}
  {%- if value is string %}{{ fence ~ value ~ fence }}
  {%- elif value is mapping %}{{ '{' }}{% for key, each in value | dictsort %}{{ key }}:{{ fenced(each, fence) }}
    {{- '' if loop.last else ',' }}{% endfor %}{{ '}' }}
  {%- elif value is sequence %}[{% for each in value %}{{ fenced(each, fence) }}
    {{- '' if loop.last else ',' }}{% endfor %}]
  {%- else %}{{ value | tojson }}{% endif -%}
{%- endmacro -%}
{%- macro kind(value) -%}
  {{- 'text' if value is string else 'flag' if value is boolean else 'number' if value is number else 'other' -}}
{%- endmacro -%}"""

NAME = "call.function.name"
ARGUMENTS = "call.function.arguments"
BARE = "(value if value is string else value | tojson)"


def text(literal):
    """Returns the Jinja expression for a text."""
    return json.dumps(literal)


def say(*expressions):
    return "{{ " + " ~ ".join(f"({each})" for each in expressions) + " }}"


def each_argument(*expressions, separator=""):
    between = say(f"'' if loop.last else {text(separator)}")
    return f"{{% for key, value in {ARGUMENTS} | items %}}{say(*expressions)}{between}{{% endfor %}}"


@dataclass(frozen=True)
class Shape:
    call: str  # Jinja
    opening: str = ""
    separator: str | None = ""
    closing: str = ""
    thought: tuple[str, str] = ("<think>", "</think>")
    opens_thought: bool = False
    content_start: str = ""
    keeps_content: bool = True  # beside calls
    special: tuple[str, ...] = ()
    ordinary: tuple[str, ...] = ()

    def template(self):
        start, end = map(text, self.thought)
        calls = "m.tool_calls[:1]" if self.separator is None else "m.tool_calls"
        between = say(f"'' if loop.last else {text(self.separator or '')}")
        thinks = f"m.reasoning_content or ({json.dumps(self.opens_thought)} and m.role == 'assistant')"
        shows_content = f"m.role == 'assistant' and m.content and not m.tool_calls and {text(self.content_start)}"
        return (
            _MACROS + "{% if tools %}<s>tools: {{ tools | tojson }}</s>{% endif %}"
            "{% for m in messages %}<s>{{ m.role }}:"
            f"{{% if {thinks} %}}{say(start, 'm.reasoning_content', end)}{{% endif %}}"
            f"{{% if {shows_content} %}}{say(text(self.content_start), 'm.content')}"
            f"{{% elif {json.dumps(self.keeps_content)} or not m.tool_calls %}}{{{{ m.content }}}}{{% endif %}}"
            f"{{% if m.tool_calls %}}{say(text(self.opening))}"
            f"{{% for call in {calls} %}}{self.call}{between}{{% endfor %}}{say(text(self.closing))}{{% endif %}}"
            "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:"
            f"{say(start) if self.opens_thought else ''}{{% endif %}}"
        )

    def model(self, folder):
        return ScriptedModel.of(byte_tokenizer(self.template(), folder, self.special, self.ordinary))


JSON = f"{ARGUMENTS} | tojson"
_XML = each_argument("'<arg '", "key", "'>'", BARE, "'</arg>'")
_CHANNELS = ("<|lane|>", "<|say|>", "<|next|>")

SHAPES = {
    "name as the key": Shape(say(f"{{{NAME}: {ARGUMENTS}}} | tojson"), "<|do|>[", ", ", "]", special=("<|do|>",)),
    "name after the arguments": Shape(say(f"{{'with': {ARGUMENTS}, 'run': {NAME}}} | tojson"), "<do>", "\n", "</do>"),
    "one call, name last": Shape(say(f"{{'with': {ARGUMENTS}, 'run': {NAME}}} | tojson"), "<do>", None),
    "indented": Shape(say(f"{{'run': {NAME}, 'with': {ARGUMENTS}}} | tojson(indent=2)"), "Steps:\n", "\n"),
    "compact": Shape(say(NAME, "' '", f"{ARGUMENTS} | tojson(separators=(',', ':'))"), "<do>", ";", "</do>"),
    "ASCII": Shape(say("'<do '", NAME, "'>'", f"{ARGUMENTS} | tojson(ensure_ascii=true)")),
    "bare JSON": Shape(
        say(f"{{'name': {NAME}, 'parameters': {ARGUMENTS}}} | tojson"), separator=None, keeps_content=False
    ),
    "index": Shape(say("'<do>fn.'", NAME, "':'", "loop.index0", "'<with>'", JSON), ordinary=("<do>", "<with>")),
    "id first": Shape(say("'<|do|>'", "call.id", "'<|is|>'", NAME, "'<|is|>'", JSON), special=("<|do|>", "<|is|>")),
    "name twice": Shape(say("'<do '", NAME, "'>'", JSON, "'</do '", NAME, "'>'")),
    "tags": Shape(say("'<do>'", NAME) + _XML + "</do>", opens_thought=True),
    "tags of special tokens": Shape(
        say("'<|do|>'", NAME) + each_argument("'<|k|>'", "key", "'<|v|>'", BARE, "'\\n<|e|>'") + "<|done|>",
        special=("<|do|>", "<|k|>", "<|v|>", "<|e|>", "<|done|>", "[MUSE]", "[/MUSE]"),
        thought=("[MUSE]", "[/MUSE]"),
    ),
    "typed tags": Shape(
        say("'<do '", NAME, "'>'")
        + each_argument("'<arg '", "key", "' '", "kind(value)", "'>'", BARE, "'</arg>'")
        + "</do>"
    ),
    "tags named by their keys": Shape(
        say("'<do '", NAME, "'>'") + each_argument("'<'", "key", "'>'", "value", "'</'", "key", "'>'") + "</do>"
    ),
    "CDATA": Shape(
        say("'<do '", NAME, "'>'")
        + each_argument(
            "'<arg '", "key", "'>'", f"'<![CDATA[' ~ value ~ ']]>' if '<' in value | string else {BARE}", "'</arg>'"
        )
        + "</do>"
    ),
    "Python": Shape(
        say(NAME, "'('") + each_argument("key", "'='", "([value] | string)[1:-1]", separator=", ") + ")",
        "<do>[",
        ", ",
        "]",
    ),
    "fenced strings": Shape(say("'<|do|>'", NAME, f"fenced({ARGUMENTS}, '<|q|>')"), special=("<|do|>", "<|q|>")),
    "channels": Shape(
        say("' for=fn.'", NAME, "'<|lane|>tools json<|say|>'", JSON),
        separator=None,
        thought=("<|lane|>notes<|say|>", "<|next|>assistant"),
        keeps_content=False,
        content_start="<|lane|>answer<|say|>",
        special=(*_CHANNELS, "<|as|>"),
    ),
    "recipients": Shape(
        say("' for='", NAME, "'<|say|>'", JSON),
        separator="<|next|>",
        thought=(" for=self<|say|>", "<|next|>"),
        keeps_content=False,
        content_start=" for=user<|say|>",
        special=_CHANNELS,
    ),
}


def random_shape(random):
    """Returns a shape whose markers, tokens, spacing and kind of arguments are all drawn at random."""
    special = []
    ordinary = []

    def word():
        return "".join(random.choices(string.ascii_lowercase, k=5))

    def marker():
        spelled = random.choice(["<{}>", "<|{}|>", "</{}>", "<{}:x>"]).format(word())
        spelled = random.choice([spelled, spelled, f"[{word().upper()}]"])
        random.choice([special, ordinary, []]).append(spelled)
        return spelled

    def spaced():
        return random.choice(["", "\n"]) + marker() + random.choice(["", "", "\n", " "])

    def json_call():
        members = [f"{text(word())}: {NAME}", f"{text(word())}: {ARGUMENTS}"]
        members += [f"{text(word())}: {each}" for each in ("call.id", "loop.index", "'fn'") if random.random() < 0.3]
        random.shuffle(members)
        style = random.choice(["", "(indent=1)", "(separators=(',', ':'))"])
        return say(f"{{{', '.join(members)}}} | tojson{style}")

    def head():
        extra = random.choice([[], [], [text(spaced()), "call.id"], ["'#'", "loop.index0"], [text(spaced()), NAME]])
        return say(NAME, *extra, text(spaced()))

    def tags():
        value = random.choice([BARE, "value", "value | tojson"])
        kind = random.choice([[], ["' is '", "kind(value)"]])
        tag = [text(marker()), "key", *kind, text(spaced()), value, text(spaced())]
        return each_argument(*tag, separator=random.choice(["", "\n", ", "]))

    body = random.choice(
        [
            json_call,
            lambda: head() + say(JSON),
            lambda: head() + say(f"fenced({ARGUMENTS}, {text(marker())})"),
            lambda: head() + tags(),
            lambda: head() + tags(),
        ]
    )()
    is_listed = random.random() < 0.5
    return Shape(
        call=say(text(spaced())) + body + say(text(spaced())),
        opening=spaced() * is_listed,
        separator=random.choice(["", "\n", ",", None]),
        closing=spaced() * is_listed,
        thought=(marker(), marker()),
        opens_thought=random.random() < 0.3,
        special=special,
        ordinary=ordinary,
    )
