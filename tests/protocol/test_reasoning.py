"""How a chat's prompt is prepared, and how a reasoning model's thought is read."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from gorgon import GorgonError
from gorgon.protocol.openai.chat import ChatCompletionExchange
from gorgon.runtime.results import Delta
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.protocol.invented import SHAPES
from tests.protocol.scripted import TOOLS, Forbidden, ScriptedModel
from tests.protocol.templates import FAMILIES
from tests.runtime.text.test_text import sentencepiece_folder
from tests.support.real_templates import byte_tokenizer
from tests.support.server import user


@pytest.fixture(scope="module", params=[(), ("</think>",)], ids=["spelled end", "end token"])
def reasoner(request, tiny_folder, tmp_path_factory):
    opening = "{{ '<think>\\n' if opens }}{{ '<think></think>' if enable_thinking is false }}{{ reasoning_effort }}"
    template = FAMILIES["qwen"].template.removesuffix("assistant: ") + opening + "{{ '<think>\\n' if always }}"
    family = replace(FAMILIES["qwen"], template=template, ordinary=FAMILIES["qwen"].ordinary + request.param)
    return ScriptedModel(family, tiny_folder, tmp_path_factory.mktemp("reasoner"))


OPENED = {"chat_template_kwargs": {"opens": True}}


@pytest.mark.parametrize("tools", [TOOLS, None])
@pytest.mark.parametrize(
    ("text", "fields", "reasoning", "content"),
    [
        ("\n<think>\nA </b>\n\nB\n</think>\n\nYes. </think>\n</s>", {}, "A </b>\n\nB", "Yes. </think>\n"),
        ("<think>\n\n</think>\n\nYes.</s>", {}, None, "Yes."),
        ("<think>Cut </thi", {}, "Cut </thi", ""),
        (" <thi", {}, None, " <thi"),
        (" Use <think>A</think></s>", {}, None, " Use <think>A</think>"),
        ("A\n</think>\nYes.</s>", OPENED, "A", "Yes."),
        ("A <tool_call>?</think>Yes.</s>", OPENED, "A <tool_call>?", "Yes."),
        ("<think><tool_call></think></s>", {"reasoning_format": "none"}, None, "<think><tool_call></think>"),
        ("{}</s>", OPENED | {"response_format": {"type": "json_object"}}, None, "{}"),
        ("Yes.</s>", {"messages": user("<think>")}, None, "Yes."),
        ("<think>A</think> Yes.</s>", {"reasoning_format": "none"}, None, "<think>A</think> Yes."),
    ],
)
def test_an_opening_thought_is_reasoning_content(reasoner, tools, text, fields, reasoning, content):
    for _ in range(5):  # each streams in other runs
        assert (reasoner.answer(text, tools=tools, **fields)[0], reasoner.reasoning) == (content, reasoning)


def test_a_thought_is_known_by_its_text_and_its_place(reasoner, monkeypatch):
    with pytest.raises(Forbidden):
        reasoner.answer("Use <think><tool_call>?</s>")
    encode = reasoner.encode
    monkeypatch.setattr(reasoner, "encode", lambda text: [t for part in text.split("|") for t in encode(part)])
    assert reasoner.answer(" <thi|nk><tool|_call>?</thi|nk>Yes.</s>") == ("Yes.", [], "stop")
    assert reasoner.reasoning == "<tool_call>?"


@pytest.mark.parametrize(("effort", "ending"), [("none", "<s><think></think>"), ("low", "<s>low")])
def test_reasoning_effort_reaches_the_template(reasoner, effort, ending):
    assert reasoner.answer("Yes.</s>", reasoning_effort=effort)[0] == "Yes."
    assert reasoner.reference.decode(reasoner.prompt_ids).endswith(ending)


def test_a_bound_answer_turns_thinking_off(reasoner):
    def thinks(text, **fields):
        reasoner.answer(text + "</s>", **fields)
        return not reasoner.reference.decode(reasoner.prompt_ids).endswith("</think>")

    assert thinks(reasoner.family.two_calls)
    assert not thinks(reasoner.family.two_calls, tool_choice="required")
    assert not thinks("{}", json_schema={}, tools=None)
    assert thinks("{}", json_schema={}, chat_template_kwargs={"enable_thinking": True})


@pytest.mark.parametrize(("variables", "ending"), [({}, "</think>\n\n"), ({"enable_thinking": True}, "<s><think>\n")])
def test_a_bound_answer_closes_the_templates_thought(reasoner, variables, ending):
    text = "Hm</think>{}</s>" if variables else "{}</s>"
    assert reasoner.answer(text, json_schema={}, chat_template_kwargs={"always": True} | variables)[0] == "{}"
    assert reasoner.reference.decode(reasoner.prompt_ids).endswith(ending)


def test_choices_share_one_rendering_and_one_tokenising(plain):
    create = partial(plain.chat.completions.create, messages=user(), max_tokens=1)
    create()  # the first request probes the template
    with (
        patch.object(plain.tokenizer, "render_chat", wraps=plain.tokenizer.render_chat) as render,
        patch.object(plain.tokenizer, "encode_rendered", wraps=plain.tokenizer.encode_rendered) as encode,
    ):
        assert len(create(n=3).choices) == 3
    assert render.call_count == encode.call_count == 1


def test_asking_for_text_lifts_a_default_format(reasoner):
    for given, is_bound in ((None, True), ({"type": "text"}, False)):
        ChatCompletionExchange(
            reasoner, {"messages": user(), "response_format": given}, {"response_format": {"type": "json_object"}}
        )
        assert (reasoner._constraint is not None) == is_bound


SCHEMA = {"json_schema": {"properties": {"n": {"type": "integer"}}, "required": ["n"]}}


@pytest.mark.parametrize("variables", [{"enable_thinking": True}, {"reasoning_effort": "low"}])
@pytest.mark.parametrize("opens", [False, True])
def test_a_thought_that_is_asked_for_comes_before_json_or_a_required_call(reasoner, variables, opens):
    fields = {"chat_template_kwargs": variables | {"always": opens}}
    thought = "<think>" * (not opens) + "Is it {1}?\n</think>\n\n"
    for tools in (TOOLS, None):
        assert reasoner.answer(thought + '{"n": 1}</s>', tools=tools, **SCHEMA, **fields)[0] == '{"n": 1}'
        assert reasoner.reasoning == "Is it {1}?"
        for wrong in (thought + "One", thought + "{}", thought.partition("</")[0]):
            with pytest.raises(Forbidden):
                reasoner.answer(wrong + "</s>", tools=tools, **SCHEMA, **fields)
    assert reasoner.answer(thought + reasoner.family.two_calls + "</s>", tool_choice="required", **fields)[1]
    assert reasoner.reasoning == "Is it {1}?"
    with pytest.raises(Forbidden):
        reasoner.answer(thought + "No call.</s>", tool_choice="required", **fields)


@pytest.mark.parametrize("name", ["qwen", "qwen 3.5", "newer mistral"])
def test_a_call_ends_a_thought_that_the_template_opened(name, tiny_folder, tmp_path):
    family = replace(FAMILIES[name], template=FAMILIES[name].template + "<think>\n")
    model = ScriptedModel(family, tiny_folder, tmp_path)
    for thought in ("", "I will look."):
        content, calls, reason = model.answer(f"{thought}\n\n{family.two_calls}</s>")
        assert (model.reasoning or "", content, len(calls), reason) == (thought, None, 2, "tool_calls")
    with pytest.raises(Forbidden):
        model.answer(family.two_calls.replace("get", "put") + "</s>")


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_a_thought_between_special_tokens(tmp_path, tools):
    """The template renders no thought, so only the vocabulary tells its markers."""
    family = FAMILIES["newer mistral"]
    model = ScriptedModel.of(byte_tokenizer(family.template, tmp_path, (*family.special, "[THINK]", "[/THINK]")))
    assert (model.answer("[THINK]Hm[/THINK]Yes.</s>", tools=tools)[0], model.reasoning) == ("Yes.", "Hm")
    assert model.answer("[THINK]Hm[/THINK]Yes.</s>", tools=tools, reasoning_format="none")[0] == "[THINK]Hm[/THINK]Yes."


def continued(model, prefill, text, **fields):
    """Returns the end of the prompt, and the reasoning and the content that the answer adds."""
    messages = [*user("<think>"), {"role": "assistant", **prefill}]
    content, _, _ = model.answer(text + "</s>", messages=messages, continue_final_message=True, **fields)
    return model.spelled(model.prompt_ids).rpartition("<s>assistant:")[2], model.reasoning, content


@pytest.mark.parametrize("tools", [TOOLS, None])
@pytest.mark.parametrize("opens", [False, True])
def test_a_prefill_may_end_anywhere_in_the_turn(tmp_path, tools, opens):
    model = replace(SHAPES["index"], opens_thought=opens).model(tmp_path)
    go_on = partial(continued, model, tools=tools)
    empty = "<think></think>" * opens
    assert go_on({"content": "It is"}, " <think>a</think>") == (empty + "It is", None, " <think>a</think>")
    assert go_on({"content": "<think>It"}, " is.</think>\nYes.") == ("<think>It", " is.", "Yes.")
    assert go_on({"reasoning_content": "It"}, " is.</think>Yes.") == ("<think>It", " is.", "Yes.")
    assert go_on({"content": "<think>A</think>"}, "\n\nYes.") == ("<think>A</think>", None, "Yes.")
    for prefill in ({"content": "<think>A</think>It"}, {"reasoning_content": "A", "content": "It"}):
        assert go_on(prefill, " is.") == ("<think>A</think>It", None, " is.")
    assert go_on({"content": ""}, "<think>" * (not opens) + "A</think>B") == ("<think>" * opens, "A", "B")


def test_calls_and_json_follow_a_prefill(tmp_path):
    model = SHAPES["index"].model(tmp_path)
    call = "<do>fn.get_more:0<with>{}"
    for prefill, rest in (("Wait.", "\n"), ("<think>A", "</think>"), ("<think>A</think>", "")):
        for choice in ("auto", "required"):
            assert continued(model, {"content": prefill}, rest + call, tool_choice=choice)[2] is None
    assert continued(model, {"content": "<think>A"}, '.</think>{"n": 1}', **SCHEMA)[1:] == (".", '{"n": 1}')
    with pytest.raises(GorgonError, match="content that has begun"):
        continued(model, {"content": '{"n"'}, ": 1}", **SCHEMA)


def test_a_required_call_in_bare_json_follows_a_prefill(tmp_path):
    call = '\n{"name": "get_more", "parameters": {}}'
    assert continued(SHAPES["bare JSON"].model(tmp_path), {"content": "Wait."}, call, tool_choice="required")[2] is None


def test_a_prefilled_thought_cannot_hold_control_tokens(tmp_path):
    model = SHAPES["tags of special tokens"].model(tmp_path)
    ids = {text: token for token, text in model.tokenizer.added_tokens.items()}
    assert continued(model, {"content": "[MUSE]A <|do|>"}, "[/MUSE]B") == ("[MUSE]A <|do|>", None, "B")
    assert ids["[MUSE]"] in model.prompt_ids and ids["<|do|>"] not in model.prompt_ids


def test_a_prefilled_thought_outlasts_a_template_that_strips_thoughts(tmp_path):
    template = FAMILIES["qwen"].template.replace("m.content", "m.content.split('<think>')[0]")
    model = ScriptedModel.of(byte_tokenizer(template, tmp_path))
    assert continued(model, {"content": "<think>It"}, " is.</think>Yes.") == (" <think>It", " is.", "Yes.")
    with pytest.raises(GorgonError, match="only an assistant's message"):
        continued(model, {"role": "user", "content": "<think>It"}, "")


@pytest.mark.parametrize("fields", [{"json_schema": {}, "tools": None}, {"tool_choice": "required"}])
def test_an_effort_opens_no_thought_for_a_model_that_knows_none(tmp_path, fields):
    model = ScriptedModel.of(byte_tokenizer(FAMILIES["qwen"].template, tmp_path))
    answer = FAMILIES["qwen"].two_calls if "tool_choice" in fields else "{}"
    assert any(model.answer(answer + "</s>", reasoning_effort="low", **fields)[:2])
    with pytest.raises(Forbidden):
        model.answer("<think>", reasoning_effort="low", **fields)


@pytest.mark.parametrize("stop", ["]", "THINK", "]Yes", "m[/"])
def test_a_stop_string_that_is_only_part_of_a_special_token_loses_no_text(tmp_path, stop):
    family = FAMILIES["newer mistral"]
    model = ScriptedModel.of(byte_tokenizer(family.template, tmp_path, (*family.special, "[THINK]", "[/THINK]")))
    content, calls, _ = model.answer(f"[THINK]Hm[/THINK]Yes.{family.two_calls}</s>", stop=[stop])
    assert (model.reasoning, content, len(calls)) == ("Hm", "Yes.", 2)


def test_the_tokens_of_a_continuation_keep_its_leading_space(tmp_path):
    model = ScriptedModel.of(Tokenizer(sentencepiece_folder(tmp_path)))
    messages = [*user(), {"role": "assistant", "content": "Oh"}]
    fields = {"messages": messages, "continue_final_message": True, "token_sources": True}
    exchange = ChatCompletionExchange(model, fields, {})
    ids = model.tokenizer.encode_rendered("hi")
    model._sink(Delta(" hi", ids, "length", sources=["model"] * len(ids)))
    exchange.advance()
    [choice] = exchange.response()["choices"]
    assert "".join(token["text"] for token in choice["token_sources"]) == choice["message"]["content"] == " hi"
