"""How a chat's prompt is prepared, and how a reasoning model's thought is read."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from gorgon.protocol.openai.chat import ChatCompletionExchange
from tests.protocol.scripted import TOOLS, Forbidden, ScriptedModel
from tests.protocol.templates import FAMILIES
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
    encode = reasoner.reference.encode
    monkeypatch.setattr(
        reasoner.reference, "encode", lambda text: [t for part in text.split("|") for t in encode(part)]
    )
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
    assert reasoner.answer("{}</s>", json_schema={}, chat_template_kwargs={"always": True} | variables)[0] == "{}"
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
