"""Call formats and the markers of thoughts are derived from any template, with no code for it."""

import json
import random
from dataclasses import replace

import pytest

from gorgon.protocol.tools.notation import Notation, ValueReader
from gorgon.protocol.tools.support import tool_support
from tests.protocol.invented import JSON, NAME, SHAPES, Shape, each_argument, random_shape, say
from tests.protocol.round_trip import CALLS, assistant, check_round_trip, read, written
from tests.protocol.scripted import Forbidden, ScriptedModel
from tests.support.real_templates import byte_tokenizer


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_round_trips(name, tmp_path):
    shape = SHAPES[name]
    model = shape.model(tmp_path)
    kinds = check_round_trip(model)
    assert "thought" in kinds and ("parallel" in kinds) == (shape.separator is not None)
    text = written(model, assistant([CALLS[2]]))
    for wrong in (text.replace("set.mode", "set.other"), text.replace("code", "mode"), text[: text.index("12")]):
        with pytest.raises(Forbidden):
            read(model, wrong)


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 200))])
def test_a_random_format_round_trips(seed, tmp_path):
    shape = random_shape(random.Random(seed))
    kinds = check_round_trip(shape.model(tmp_path))
    assert kinds == {"call", "thought", "content"} | ({"parallel"} if shape.separator is not None else set())


@pytest.mark.parametrize(
    "call",
    [
        say(NAME) + each_argument("' '", "key", "'='", "value"),
        say(NAME, JSON, "call.function.arguments | length"),
        say(NAME, "call.function.arguments | tojson(ensure_ascii=true) | upper"),
        say(JSON),
    ],
    ids=["strings without an end", "more than a shape holds", "changed arguments", "no name"],
)
def test_a_format_that_fails_its_check_gives_way_to_the_described_one(call, tmp_path):
    model = Shape(call, "<do>").model(tmp_path)
    assert not tool_support(model.tokenizer, []).writes_calls
    assert read(model, '<tool_call>\n{"name": "search_more", "arguments": {}}\n</tool_call>')[2] == [CALLS[1]]
    assert '{"name": "function_name"' in model.spelled(model.prompt_ids)


def test_a_template_that_asks_for_the_usual_format_in_words_is_not_told_again(tmp_path):
    request = '{% if tools %}Write <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}'
    model = ScriptedModel.of(byte_tokenizer(request + Shape("").template(), tmp_path))
    assert read(model, '<tool_call>\n{"name": "search_more", "arguments": {}}\n</tool_call>')[2] == [CALLS[1]]
    assert model.spelled(model.prompt_ids).count("<tool_call>") == 1


def test_a_header_may_name_its_channel_first(tmp_path):
    model = SHAPES["channels"].model(tmp_path)
    for content_type in (" <|as|>json", " json", ""):
        text = f"<|lane|>notes<|say|>Hm<|next|>assistant<|lane|>tools for=fn.search_more{content_type}<|say|>{{}}"
        assert read(model, text) == ("Hm", "", [CALLS[1]])


def test_a_template_is_probed_once(tmp_path, monkeypatch):
    model = replace(SHAPES["tags"], opens_thought=False).model(tmp_path)
    read(model, "Hello")
    monkeypatch.setattr("gorgon.runtime.text.turn_probe.TurnProbe.__init__", None)
    assert read(model, "Hello") == (None, "Hello", [])


@pytest.mark.parametrize("key", ["नाम", "ชื่อ", "e\u0301"])
def test_a_bare_key_may_hold_combining_marks(key):
    reader = ValueReader(Notation(quote="<q>", key_quote=""))
    written_json, unread = reader.take(f"{{{key}:<q>a<q>}}")
    assert (json.loads(written_json), unread) == ({key: "a"}, "")
