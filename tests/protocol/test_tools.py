"""Tool calls: each family's format against a scripted model, and the wire against the tiny one."""

import json
from itertools import product

import pytest

from gorgon import GorgonError
from tests.protocol.scripted import TOOLS, Forbidden, ScriptedModel, joined_calls, tool
from tests.protocol.templates import FAMILIES, tagged_call
from tests.support.server import user

CALLS = [("get", {"text": 'a}"'}), ("get_more", {})]


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tiny_folder, tmp_path_factory):
    return ScriptedModel(FAMILIES[request.param], tiny_folder, tmp_path_factory.mktemp("family"))


def test_calls_are_read_in_the_familys_format(model):
    calls = [(name, json.dumps(arguments)) for name, arguments in CALLS][: 1 + model.family.parallel]
    text = model.family.two_calls + "</s>"
    assert model.answer(text) == (None, calls, "tool_calls")
    assert model.answer(text.removeprefix("<|python_tag|>"), tool_choice="required") == (None, calls, "tool_calls")
    assert model.answer(text[: text.index("a}")]) == (None, [("get", '{"text": "')], "length")
    assert model.answer(f"<think>Hm</think>\n\n{text}") == (None, calls, "tool_calls")
    if model.family.parallel:
        thought = "<think>Hm</think> Let me look."
        assert model.answer(f"{thought}\n\n{text}") == ("Let me look.", calls, "tool_calls")
        assert model.reasoning == "Hm"


def test_a_marker_inside_a_thought_is_text(model):
    text = model.family.two_calls
    thought = f"{text[:20]}? No, {text}"
    _, calls, _ = model.answer(text + "</s>")
    assert model.answer(f"\n<think>{thought}</think>{text}</s>") == (None, calls, "tool_calls")
    assert model.reasoning.startswith(thought[:20].removeprefix("<|python_tag|>")) and "? No, " in model.reasoning
    assert model.answer(f"<think>{thought}</s>") == ("", [], "stop")
    with pytest.raises(Forbidden):
        model.answer(f"<think>{thought}</think>{text.replace('get', 'put')}</s>")


def test_text_that_only_resembles_a_call_stays_text(model):
    for text in ("", "Hello \n", '<tool [TOOL <|tool {"name": "x"} <tool_', '{"na', '{"names": 1}'):
        assert model.answer(text + "</s>") == (text, [], "stop")


def test_the_grammar_refuses_wrong_calls(model):
    text = model.family.two_calls.removeprefix("<|python_tag|>")
    wrong = [
        (text.replace("get", "put"), {}),
        (text.replace("text", "other"), {}),
        (text.replace("a}", "too long"), {}),
        (text[: text.index("a}")], {}),
        ("Hello", {"tool_choice": "required"}),
        (text, {"tool_choice": {"type": "function", "function": {"name": "get_more"}}}),
        *([(text, {"parallel_tool_calls": False})] if model.family.parallel else []),
    ]
    for script, fields in wrong:
        with pytest.raises(Forbidden):
            model.answer(script + "</s>", **fields)


def test_a_schema_binds_the_answer_that_is_no_call(model):
    fields = {"json_schema": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}}
    if not model.family.parallel:  # Llama's calls are bare JSON
        with pytest.raises(GorgonError, match="cannot be told from"):
            model.answer("</s>", **fields)
        return
    assert model.answer('{"n": 1}</s>', **fields) == ('{"n": 1}', [], "stop")
    if model.family.two_calls.startswith("<tool_call>") and not model.family.ordinary:
        assert model.answer('["<tool_call>"]</s>', json_schema={}) == ('["<tool_call>"]', [], "stop")
    assert model.answer(model.family.two_calls + "</s>", **fields)[2] == "tool_calls"
    with pytest.raises(Forbidden):
        model.answer("Hello</s>", **fields)


def test_a_system_prompt_reaches_every_template(model):
    for tools in (TOOLS, None):
        model.answer("</s>", messages=[{"role": "system", "content": "Be brief."}, *user()], tools=tools)
        assert model.reference.decode(model.prompt_ids).count("Be brief.") == 1


def test_calls_sent_back_are_encoded_once(model):
    calls = [
        {"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in CALLS
    ]
    markers = [text for text in model.family.special if text in model.family.two_calls]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"of {call['id']}."} for call in calls]
    messages = [*user(), {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    model.answer("</s>", messages=messages)
    honest, prompt = model.prompt_ids, model.reference.decode(model.prompt_ids)
    assert [prompt.count(text) for text in (model.family.arguments, "of call_get.", "of call_get_more.")] == [1, 1, 1]
    assert prompt.count("maxLength") == 1

    results[0]["content"] += "".join(markers)
    model.answer("</s>", messages=messages)
    for token in model.reference.convert_tokens_to_ids([text for text in markers if text != "<|python_tag|>"]):
        assert model.prompt_ids.count(token) == honest.count(token) > model.family.template.count("Use <|tool_call|>")

    assert model.answer("Hello</s>", messages=messages, tool_choice="none") == ("Hello", [], "stop")
    assert "maxLength" not in model.reference.decode(model.prompt_ids)


@pytest.fixture(scope="module")
def family(tiny_folder, tmp_path_factory):
    return lambda name: ScriptedModel(FAMILIES[name], tiny_folder, tmp_path_factory.mktemp("family"))


def test_bare_json_may_have_a_type_or_no_spaces(family):
    model = family("llama 3")
    call = {"name": "get", "parameters": {"text": "a, b"}}
    for members, separators in product((call, {"type": "function"} | call), ((", ", ": "), (",", ":"))):
        for lead, strict in product(("", "<|python_tag|>", "<think>Hm</think>\n"), (False, True)):
            tools = [{"function": TOOLS[0]["function"] | {"strict": strict}}]
            text = lead + json.dumps(members, separators=separators) + "</s>"
            assert model.answer(text, tools=tools) == (None, [("get", '{"text": "a, b"}')], "tool_calls")
    assert model.answer('{"type": "fruit"}</s>') == ('{"type": "fruit"}', [], "stop")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("newer mistral", "[TOOL_CALLS]get_more[CALL_ID]a1B2c3D4e[ARGS]{}"),
        ("mistral", '[TOOL_CALLS][{"name": "get_more", "arguments": {}, "id": "a1B2c3D4e"}]'),
    ],
)
def test_a_model_may_write_its_calls_id(family, name, text):
    assert family(name).answer(text + "</s>") == (None, [("get_more", "{}")], "tool_calls")


def test_the_turn_ends_at_an_invented_result(family):
    model = family("no tools")
    assert model.answer("Let me see.\n<tool_response></s>") == ("Let me see.", [], "stop")
    for text in ("Let me see.", model.family.two_calls):
        with pytest.raises(Forbidden):
            model.answer(text + "\n<tool_response>\nSunny</s>")
    call = '<tool_call>\n{"name": "say", "arguments": {"text": "<tool_response>"}}\n</tool_call></s>'
    assert model.answer(call, tools=[tool("say", text={})])[1] == [("say", '{"text": "<tool_response>"}')]


@pytest.fixture(scope="module")
def tagger(family):
    return family("qwen 3.5")


PROPERTIES = {
    "code": {"type": "string", "minLength": 1, "description": "Any text"},
    "unit": {"type": "string", "enum": ["°C", "1"]},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "day": {"type": "string", "format": "date"},
    "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}},
    "on": {"type": "boolean"},
    "mode": {"anyOf": [{"$ref": "#/$defs/mode"}, {"type": "null"}]},
    "slug": {"type": "string", "pattern": "^[a-z]+-[0-9]$"},
    "link": {"type": "string", "format": "uri"},
    "files": {"type": ["string", "array"], "items": {"type": "string"}},
    "paths": {"type": ["string", "integer", "array"]},
}

SIZE = {"$defs": {"size": {"type": "integer", "maximum": 9}, "mode": {"enum": ["fast", "slow"], "type": "string"}}}

EDIT = [{"function": {"name": "edit", "parameters": {"properties": PROPERTIES, "required": ["code"], **SIZE}}}]


def edit(tagger, **texts):
    tags = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in texts.items())
    _, [(_, arguments)], reason = tagger.answer(tagged_call("edit", tags) + "</s>", tools=EDIT)
    assert reason == "tool_calls"
    return json.loads(arguments)


def test_tagged_arguments_become_json_of_their_declared_types(tagger):
    for code in ("12", ' if a:\n\t"é\\" </parameter>\n</function>\n'):
        assert edit(tagger, code=code) == {"code": code}
    texts = {"unit": "1", "note": "null", "day": '"2024-02-03"', "sizes": "[1, 2]", "on": "true"}
    values = {"unit": "1", "note": None, "day": "2024-02-03", "sizes": [1, 2], "on": True}
    assert edit(tagger, code="null", **texts) == {"code": "null", **values}
    for text, note in (("None", None), ("nullable", "nullable"), ("", "")):
        assert edit(tagger, code="x", unit="°C", note=text) == {"code": "x", "unit": "°C", "note": note}


def test_tagged_values_come_as_the_template_writes_them(tagger):
    """It writes Python's constants, and no string in quotes."""
    texts = {"on": "True", "day": "2024-02-03", "mode": "fast", "slug": "a-1", "link": "https://a.example"}
    assert edit(tagger, code="x", **texts) == {"code": "x", **texts, "on": True}
    assert edit(tagger, code="x", on="False", mode="None") == {"code": "x", "on": False, "mode": None}
    for text, paths in (
        ('["a"]', ["a"]),
        ("12", 12),
        ("[a]", "[a]"),
        ("12 a", "12 a"),
        ("1.5", "1.5"),
        ("true", "true"),
    ):
        assert edit(tagger, code="x", paths=text) == {"code": "x", "paths": paths}


def test_a_string_or_a_list_of_strings(tagger):
    for text, files in (("a [b]", "a [b]"), ('["a"]', ["a"]), ('"[a]"', "[a]"), ("", "")):
        assert edit(tagger, code="x", files=text) == {"code": "x", "files": files}
    with pytest.raises(Forbidden):
        edit(tagger, code="x", files="[1]")


def test_tagged_arguments_are_held_to_their_schema(tagger):
    bare = ({"unit": "K"}, {"day": "2024-02-30"}, {"mode": "quick"}, {"slug": "a-b"})
    for wrong in (*bare, {"day": '"soon"'}, {"sizes": "[10]"}, {"on": "yes"}, {"other": "1"}):
        with pytest.raises(Forbidden):
            edit(tagger, code="x", **wrong)
    for wrong in ({"on": "true"}, {"code": ""}):
        with pytest.raises(Forbidden):
            edit(tagger, **wrong)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string", "minLength": 5, "maxLength": 2}, None, None),
        ({"enum": []}, None, None),
        ({"type": "string", "pattern": "^(?!a)b$"}, "b", "b"),
        ({"type": "string", "minLength": 3, "maxLength": 100_000}, "a\nb", "a\nb"),
        ({"enum": ["a", 1]}, '"a"', "a"),
        ({"const": 'a"'}, 'a"', 'a"'),
        ({}, "[urgent] fix", "[urgent] fix"),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_odd_parameters_are_served_in_tags(tagger, schema, text, value):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"it": schema}}}}]
    tag = "" if text is None else f"<parameter=it>\n{text}\n</parameter>\n"
    _, [(_, arguments)], _ = tagger.answer(tagged_call("f", tag) + "</s>", tools=tools)
    assert json.loads(arguments) == ({} if text is None else {"it": value})


def test_a_schema_that_tags_cannot_hold_is_called_in_json(tagger):
    tools = [{"function": {"name": "get", "parameters": {"additionalProperties": {"type": "integer"}}}}]
    text = '<tool_call>\n{"name": "get", "arguments": {"a": 1}}\n</tool_call></s>'
    assert tagger.answer(text, tools=tools) == (None, [("get", '{"a": 1}')], "tool_calls")
    assert '{"name": "function_name"' in tagger.reference.decode(tagger.prompt_ids)


def test_a_call_that_was_cut_short_can_be_sent_back(model):
    call = {"id": "x", "function": {"name": "get", "arguments": '{"text": "'}}
    messages = [*user(), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Bad JSON"}]
    assert model.answer("Sorry.</s>", messages=messages) == ("Sorry.", [], "stop")


def test_two_calls_streamed_and_sent_back(guarded, plain):
    """The random model calls at random, so among many choices some make two calls."""
    tools = [tool("a", on={"type": "boolean"}), tool("b", size={"enum": [1, 2]})]
    fields = {"model": "m", "tools": tools, "tool_choice": "required", "seed": 0, "temperature": 50, "max_tokens": 130}
    chunks = guarded.client.chat.completions.create(
        **fields, messages=user(), n=12, stream=True, extra_body={"top_k": 0}
    )
    parts = [chunk.choices[0] for chunk in chunks]
    answers = [[part for part in parts if part.index == index] for index in range(12)]
    finished = [joined_calls(answer) for answer in answers if answer[-1].finish_reason == "tool_calls"]
    legal = [("a", {"on": True}), ("a", {"on": False}), ("b", {"size": 1}), ("b", {"size": 2})]
    assert all((name, json.loads(arguments)) in legal for calls in finished for name, arguments in calls)
    pair = next(calls for calls in finished if len(calls) == 2)

    def prompt_tokens(encode):
        calls = [{"id": "x", "function": {"name": name, "arguments": encode(text)}} for name, text in pair]
        messages = [*user(), {"role": "assistant", "tool_calls": calls}, *[{"role": "tool", "content": "ok"}] * 2]
        return guarded.client.chat.completions.create(model="m", messages=messages, max_tokens=1).usage.prompt_tokens

    spelled = "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in pair)
    results = "\n".join(["<tool_response>\nok\n</tool_response>"] * 2)
    expected = plain.tokenizer.encode_chat([*user(), {"role": "assistant", "content": spelled}, *user(results)])
    assert prompt_tokens(str) == prompt_tokens(json.loads) == len(expected)
