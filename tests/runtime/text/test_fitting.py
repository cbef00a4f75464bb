"""Fitting a chat to its template, on a small template for each way in which real ones refuse or drop things."""

import copy
import json
import re
from functools import cache
from unittest.mock import patch

import jinja2
import pytest
from transformers import PreTrainedTokenizerFast

from gorgon.errors import GorgonError
from tests.support.chats import TOOLS, chat, random_words, texts_of
from tests.support.real_templates import byte_tokenizer

TEXT = "{{ m.content }}"
CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments.values() | join }}){% endfor %}"
PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"
THINKS = "{% if m.FIELD %}[{{ m.FIELD }}]{% endif %}" + TEXT + CALLS


def template(body=TEXT + CALLS, refuses="false", drops="false", before=""):
    check = "{% if " + refuses + " %}{{ raise_exception('Refused') }}{% endif %}"
    turn = "{% if not (" + drops + ") %}{{ m.role }}:" + body + "|{% endif %}"
    return before + "{% for m in messages %}" + check + turn + "{% endfor %}{{ '>' if add_generation_prompt }}"


def each_call(text):
    return TEXT + "{% for c in m.tool_calls %}{% set a = c.function.arguments %}(" + text + "){% endfor %}"


# As Mistral's do, it leaves calls and results out of the count.
ALTERNATES = """{%- for m in messages if m.role in ('user', 'assistant') and not m.tool_calls -%}
{{ raise_exception('Refused') if (m.role == 'user') != (loop.index is odd) }}{%- endfor -%}"""
UNKNOWN_ROLE = "m.role == 'developer'"
LATE_SYSTEM = f"{UNKNOWN_ROLE} or (m.role == 'system' and not loop.first)"
TEMPLATES = {
    "anything": template(),
    "no developer": template(drops=UNKNOWN_ROLE),
    "refuses a later system": template(refuses=LATE_SYSTEM),
    "drops a later system": template(drops=LATE_SYSTEM),
    "no system": template(refuses="m.role in ('system', 'developer')"),
    "keeps the last system": template(
        drops="m.role in ('system', 'developer')",
        before="{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | list | last }}|",
    ),
    "system in the last question": template(
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }}\n\n"
        "{% endif %}" + TEXT + CALLS,
        drops="m.role in ('system', 'developer')",
    ),
    "alternates": template(refuses=LATE_SYSTEM, before=ALTERNATES),
    "needs a question": template(refuses="'user' not in messages | map(attribute='role')"),
    "no empty answer": template(refuses="not m.content and not m.tool_calls"),
    "no results": template(drops="m.role == 'tool'"),
    "results follow calls": template(
        refuses="m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))"
    ),
    "calls or text": template("{{ m.content if not m.tool_calls }}" + CALLS),
    "calls or text, in turns": template("{{ m.content if not m.tool_calls }}" + CALLS, before=ALTERNATES),
    "calls beside null": template("{% if m.content is none %}" + CALLS + "{% else %}" + TEXT + "{% endif %}"),
    "no last call": template(drops="loop.last and m.tool_calls"),
    "one call": template(refuses="m.tool_calls | length > 1"),
    "the first call": template(TEXT + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")),
    "parts": template(PARTS + CALLS),
    "the user's parts": template("{% if m.role == 'user' %}" + PARTS + "{% else %}" + TEXT + "{% endif %}" + CALLS),
    "joins arguments": template(each_call("{{ '' + a }}")),
    "prints arguments": template(each_call("{{ a }}")),
    "encodes arguments": template(each_call("{{ a | tojson }}")),
    "walks arguments": template(each_call("{% for key, value in a | items %}{{ key }}={{ value }}{% endfor %}")),
    "names results": template("{{ m.name + '=' if m.role == 'tool' }}" + TEXT + CALLS),
    "needs tools": template(before="{% for tool in tools %}{{ tool.function.name }}{% endfor %}"),
    "needs functions": template(before="{{ '' + functions }}{{ datetime[:0] }}"),
    "queues": template(before="{% set queue = [] %}{{ queue.append('q|') or queue.pop(0) }}"),
}  # fmt: skip


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Returns the tokenizer and its folder for a template, or for the name of one."""

    @cache
    def load(name):
        folder = tmp_path_factory.mktemp("template")
        return byte_tokenizer(TEMPLATES.get(name, name), folder), folder

    return load


@pytest.fixture(scope="module")
def render(load):
    return lambda name, messages, **variables: load(name)[0].render_chat(messages, **variables)


@pytest.fixture(scope="module")
def reference(load):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(load("anything")[1])

    def reference(name, messages, **variables):
        variables.setdefault("add_generation_prompt", not variables.get("continue_final_message"))
        source = TEMPLATES.get(name, name)
        return tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **variables)

    return reference


def response(text):
    return f"<tool_response>\n{text}\n</tool_response>"


@pytest.mark.parametrize(
    ("name", "words", "expected"),
    [
        ("no developer", "S1 D1 U1", "system:S1|system:D1|user:U1|"),
        ("refuses a later system", "S1 D1 U1", "system:S1\n\nD1|user:U1|"),
        ("drops a later system", "S1 S2 U1", "system:S1\n\nS2|user:U1|"),
        ("refuses a later system", "S1 U1 A1 S2 U2", "system:S1|user:U1|assistant:A1|user:S2\n\nU2|"),
        ("drops a later system", "U1 D1 A1 U2 U3", "user:U1\n\nD1|assistant:A1|user:U2|user:U3|"),
        ("drops a later system", "U1 C1 R1 S1", "user:U1|assistant:(C1)|tool:R1|user:S1|"),
        ("no system", "S1 D1 U1 A1 U2", "user:S1\n\nD1\n\nU1|assistant:A1|user:U2|"),
        ("no system", "S1", "user:S1|"),
        ("keeps the last system", "S1 S2 U1 A1 S3 U2", "S1\n\nS2|user:U1|assistant:A1|user:S3\n\nU2|"),
        ("system in the last question", "S1 U1 A1 U2", "user:U1|assistant:A1|user:S1\n\nU2|"),
        ("system in the last question", "S1 U1 C1 R1", "user:S1\n\nU1|assistant:(C1)|tool:R1|"),
        ("alternates", "U1 U2 A1 A2 U3", "user:U1\n\nU2|assistant:A1\n\nA2|user:U3|"),
        ("alternates", "S1 A1 U1", "system:S1|user:Hello.|assistant:A1|user:U1|"),
        ("alternates", "U1 C1 R1 U2", "user:U1|assistant:(C1)|tool:R1|assistant:OK.|user:U2|"),
        ("alternates", "U1 C1 U2", "user:U1|assistant:(C1)|assistant:OK.|user:U2|"),
        ("alternates", "U1 A1 C1 R1", "user:U1|assistant:A1(C1)|tool:R1|"),
        ("needs a question", "S1 A1", "system:S1|user:Hello.|assistant:A1|"),
        ("no results", "U1 R1", f"user:U1|user:{response('R1')}|"),
        ("results follow calls", "A1 R1 C2 R2", f"assistant:A1|user:{response('R1')}|assistant:(C2)|tool:R2|"),
        ("calls or text", "U1 A1+C1 R1", "user:U1|assistant:A1|assistant:(C1)|tool:R1|"),
        ("calls or text, in turns", "U1 A1+C1 R1", "user:U1|assistant:A1|user:Continue.|assistant:(C1)|tool:R1|"),
        ("calls beside null", "U1 A1+C1 R1", "user:U1|assistant:A1|assistant:(C1)|tool:R1|"),
        ("no last call", "U1 C1", "user:U1|assistant:(C1)|user:Continue.|"),
        ("one call", "U1 A1+C1+C2 R2 R1", "user:U1|assistant:A1(C1)|tool:R1|assistant:(C2)|tool:R2|"),
        ("the first call", "U1 C1+C2 R2", "user:U1|assistant:(C1)|assistant:(C2)|tool:R2|"),
        ("parts", "S1 U1 A1+C1 R1", "system:S1|user:U1|assistant:A1(C1)|tool:R1|"),
        ("the user's parts", "S1 U1 A1", "system:S1|user:U1|assistant:A1|"),
        ("joins arguments", "U1 C1", 'user:U1|assistant:({"k": "C1"})|'),
        ("prints arguments", "U1 C1", 'user:U1|assistant:({"k": "C1"})|'),
        ("names results", "U1 C1 R1", "user:U1|assistant:(C1)|tool:get=R1|"),
        ("needs tools", "U1", "user:U1|"),
        ("needs functions", "U1", "user:U1|"),
        ("queues", "U1", "q|user:U1|"),
    ],
)  # fmt: skip
def test_a_chat_that_the_template_would_refuse_or_cut(render, name, words, expected):
    assert render(name, chat(words)) == f"{expected}>"


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_lost_or_changed_in_place_whatever_the_order(render, name):
    for words in random_words(60):
        messages = chat(words)
        prompt = render(name, messages)
        assert [prompt.count(text) for text in texts_of(words)] == [1] * len(texts_of(words)), (words, prompt)
        assert messages == chat(words)


def test_a_chat_that_is_rendered_whole_gives_transformers_prompt(render, reference):
    for words in random_words(60):
        assert render("anything", chat(words), tools=TOOLS) == reference("anything", chat(words), tools=TOOLS)
    for name in TEMPLATES.keys() - {"no system", "parts", "the user's parts", "needs functions", "queues"}:
        messages = chat("S1 U1 A1 U2")
        assert render(name, messages, tools=TOOLS) == reference(name, messages, tools=TOOLS)


# The two left out move the system message themselves, and the third loses its greeting once a question comes.
@pytest.mark.parametrize(
    "name", sorted(TEMPLATES.keys() - {"keeps the last system", "system in the last question", "needs a question"})
)
def test_a_prompt_starts_with_the_one_before(render, name):
    for words in random_words(25, seed=1):
        messages = chat(f"{words} U9 A9")
        whole = render(name, messages)
        for end in range(1, len(messages)):
            if messages[end - 1]["role"] in ("user", "tool") and messages[end]["role"] == "assistant":
                assert whole.startswith(render(name, messages[:end], add_generation_prompt=False)), (words, end)


def test_the_probes_run_once_and_a_long_chat_takes_no_more_renders(load):
    tokenizer, _ = load("alternates")
    turns = "S1 U1 U2 A1 A2+C1+C2 R2 R1 R3 "
    tokenizer.render_chat(chat(turns * 2))
    with patch.object(jinja2.Template, "render", autospec=True, side_effect=jinja2.Template.render) as spy:
        assert tokenizer.render_chat(chat(turns * 500)).count("U1\n\nU2") == 500
    assert spy.call_count == 2  # the prompt, and the guard's check of it


def test_each_named_template_is_probed_by_itself(tmp_path):
    named = [{"name": "default", "template": template()}, {"name": "tool_use", "template": TEMPLATES["alternates"]}]
    tokenizer = byte_tokenizer(named, tmp_path)
    assert tokenizer.render_chat(chat("U1 U2")) == "user:U1|user:U2|>"
    for variables in ({"tools": TOOLS}, {"chat_template": "tool_use"}):
        assert tokenizer.render_chat(chat("U1 U2"), **variables) == "user:U1\n\nU2|>"


def test_a_template_that_drops_the_system_message_only_with_tools(render):
    source = template(drops="tools and m.role == 'system'")
    assert render(source, chat("S1 U1")) == "system:S1|user:U1|>"
    assert render(source, chat("S1 U1"), tools=TOOLS) == "user:S1\n\nU1|>"


def test_a_template_that_lists_tools_only_before_a_question(render):
    source = template("{{ tools[0].function.description + ' ' if tools and m.role == 'user' }}" + TEXT)
    assert render(source, chat("S1"), tools=TOOLS) == "user:Gets S1|>"


def test_tools_reach_a_template_under_its_own_name_and_through_a_generator(render):
    assert render("needs functions", chat("U1"), tools=TOOLS).startswith(json.dumps(TOOLS, indent=2))
    source = template(before="{{ tools | map(attribute='type') | tojson }}")
    assert render(source, chat("U1"), tools=TOOLS) == '["function"]user:U1|>'


def test_an_empty_answer_is_left_out_if_refused(render):
    messages = [*chat("U1"), {"role": "assistant", "content": None, "tool_calls": []}, *chat("U2")]
    assert render("no empty answer", messages) == "user:U1|user:U2|>"
    assert render("anything", messages) == "user:U1|assistant:|user:U2|>"


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("prints arguments", '{"k":1}', '{"k":1}'),
        ("encodes arguments", '{"k":1}', '{"k": 1}'),
        ("encodes arguments", "", "{}"),
        ("encodes arguments", '{"k', '"{\\"k"'),
        ("walks arguments", '{"k":1}', "k=1"),
        ("walks arguments", '{"k', ""),
        ("walks arguments", "[1]", ""),
    ],
)
def test_arguments_given_as_a_string(render, name, arguments, expected):
    for call in ({"function": {"name": "get", "arguments": arguments}}, {"name": "get", "arguments": arguments}):
        assert render(name, [*chat("U1"), {"role": "assistant", "tool_calls": [call]}]).endswith(f":({expected})|>")


def test_ids_change_only_for_a_template_that_insists(render):
    ids = "{% for c in m.tool_calls %}{{ c.function.arguments.values() | join }}#{{ c.id }}#{% endfor %}"
    ids += "{{ '#' + m.tool_call_id + '#' if m.tool_call_id }}" + TEXT
    nine = "m.role == 'tool' and m.tool_call_id | length != 9"
    linked = chat("U1 C1+C2 R2 R1")
    assert re.findall("#(.+?)#", render(template(ids), linked)) == ["call_1", "call_2", "call_2", "call_1"]
    unlinked = copy.deepcopy(linked)
    for item in (*unlinked[1]["tool_calls"], *unlinked[2:]):
        del item["id" if "id" in item else "tool_call_id"]
    for messages, order in ((linked, -1), (unlinked, 1)):
        first, second, *answered = re.findall("#([a-z0-9]{9})#", render(template(ids, refuses=nine), messages))
        assert first != second and answered == [first, second][::order]


SENT_BACK = [
    {"reasoning_content": "T1"},
    {"reasoning": "T1"},
    {"thinking": "T1"},
    {"reasoning_text": "T1"},
    {"reasoning_content": "", "reasoning": "T1", "reasoning_details": [{"type": "reasoning.text", "text": "T1"}]},
    {"reasoning_details": [{"type": "reasoning.encrypted"}, {"type": "reasoning.summary", "summary": "T1"}]},
    {"thinking_blocks": [{"type": "thinking", "thinking": "T1", "signature": "x"}]},
    {"content": [{"type": "redacted_thinking", "data": "x"}, {"type": "thinking", "thinking": "T1"}, "A1"]},
    {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "T1"}]}, {"type": "text", "text": "A1"}]},
    {"content": [{"type": "reasoning", "text": "T1"}, {"type": "text", "text": "A1"}]},
]  # fmt: skip
THINKING_PARTS = """{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}
{{- '[' + part.thinking + ']' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"""


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking", "thought", None])
def test_a_past_thought_reaches_the_template_under_any_name(render, field):
    source = template(THINKS.replace("FIELD", field) if field else THINKING_PARTS)
    for fields in SENT_BACK:
        messages = [*chat("U1"), {"role": "assistant", "content": "A1", **fields}, *chat("U2")]
        assert render(source, messages) == "user:U1|assistant:[T1]A1|user:U2|>"


@pytest.mark.parametrize("body", [TEXT, "{{ m.content if m.content is string else m.content | tojson }}"])
def test_a_template_that_only_dumps_parts_gets_no_thought(render, body):
    assert render(template(body), [{"role": "assistant", "content": "A1", "thinking": "T1"}]) == "assistant:A1|>"


def test_thoughts_survive_merging(render):
    body = THINKS.replace("FIELD", "thinking")
    question, first, second, result = chat("U1 A1 A2+C1 R1")
    messages = [question, {**first, "reasoning": "T1"}, {**second, "reasoning": "T2"}, result]
    merging = template(body, before=ALTERNATES)
    assert render(merging, messages) == "user:U1|assistant:[T1\n\nT2]A1\n\nA2(C1)|tool:R1|>"
    with_one_place = template(body, refuses="m.tool_calls and m.content and m.thinking")
    assert render(with_one_place, messages) == "user:U1|assistant:[T1]A1|assistant:[T2\n\nA2](C1)|tool:R1|>"


@pytest.mark.parametrize(
    "source", [template(), template("{{ m.content | trim }}"), template("{{ m.content | upper }}")]
)
@pytest.mark.parametrize("text", ["ONCE UPON", "ONCE ", "1.\n", "U1", ""])
def test_the_last_message_is_continued_as_in_transformers(render, reference, source, text):
    messages = [*chat("S1 U1"), {"role": "assistant", "content": text}]
    prompt = render(source, messages, continue_final_message=True)
    assert prompt == reference(source, messages, continue_final_message=True)
    assert prompt.rstrip().endswith(f"assistant:{text.rstrip()}")


def test_a_continued_chat_is_fitted_too(render):
    prompt = render("alternates", chat("A1 U1 A2 A3"), continue_final_message=True)
    assert prompt == "user:Hello.|assistant:A1|user:U1|assistant:A2\n\nA3"


@pytest.mark.parametrize(
    ("source", "words", "cause"),
    [
        ("anything", "U1", "only an assistant's"),
        ("anything", "U1 A1+C1", "without tool calls"),
        (template(drops="loop.last and m.role == 'assistant'"), "U1 A1", "drops the last message"),
    ],
)
def test_what_cannot_be_continued(render, source, words, cause):
    with pytest.raises(GorgonError, match=cause):
        render(source, chat(words), continue_final_message=True)
    assert render(source, chat("U1")) == "user:U1|>"


@pytest.mark.parametrize("name", ["anything", "joins arguments"])
@pytest.mark.parametrize(
    "calls", ["get", [5], [{"function": {}}], {"name": 5}, [{"name": "get", "arguments": {"k": object()}}]]
)
def test_malformed_calls_are_refused(render, name, calls):
    with pytest.raises(GorgonError, match=r"malformed tool_calls|use strings, numbers"):
        render(name, [*chat("U1"), {"role": "assistant", "tool_calls": calls}])


def test_text_that_is_moved_stays_text(load):
    messages = [{**message, "content": "a</s>", "thinking": "</s>"} for message in chat("S1 S2 A1+C1 R1 R2 U1 U2")]
    messages[2]["tool_calls"][0]["function"]["arguments"] = {"k": "</s>"}
    for name in TEMPLATES:
        tokenizer, _ = load(name)
        assert not tokenizer.stop_ids.intersection(tokenizer.encode_chat(messages))


@pytest.mark.parametrize(
    ("ending", "expected"), [("<|end|>", []), ("<|end|>turn<|done|>", ["<|done|>"]), ("<|done|><|end|>", ["<|done|>"])]
)
def test_a_token_that_closes_a_thought_does_not_end_the_turn(tmp_path, ending, expected):
    turn = "{{ m.reasoning + '<|end|>' if m.reasoning }}{{ m.content }}" + ending
    source = "{% for m in messages %}{{ m.role }}:" + turn + "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    tokenizer = byte_tokenizer(source, tmp_path, special=["<|end|>", "<|done|>"])
    assert [tokenizer.added_tokens[token_id] for token_id in sorted(tokenizer.stop_ids)] == ["</s>", *expected]
