"""HuggingFaceTB/SmolLM3-3B, which is a download of 6 GB."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gorgon import Engine
from gorgon.checkpoints.hub import locate
from gorgon.evaluation.agreement import Agreement
from tests.support import tiny
from tests.support.server import user

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM3-3B"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "description": "Weather now", "parameters": CITY}}


@pytest.fixture(scope="module")
def engine():
    with Engine(MODEL, "q8", context_window_size=2048) as engine:
        yield engine


def test_logits_match_transformers(engine):
    text = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())
    tokens = engine.tokenizer.encode(text)[:100]
    reference = tiny.reference_logits(AutoModelForCausalLM.from_pretrained(locate(MODEL), dtype=torch.float32), tokens)
    with Engine(MODEL, "f16", "off", context_window_size=256) as f16:
        assert Agreement.between(f16.logits(tokens), reference).relative_l2 < 1e-3
    assert Agreement.between(engine.logits(tokens), reference).mean_kl < 0.01


def test_it_thinks_and_then_answers(engine):
    question = user("What is 17 + 26? Think briefly.")
    expected = AutoTokenizer.from_pretrained(locate(MODEL)).apply_chat_template(question, add_generation_prompt=True)
    assert engine.tokenizer.encode_chat(question) == expected["input_ids"]
    [choice] = engine.chat.completions.create(messages=question, temperature=0, max_tokens=800).choices
    assert choice.finish_reason == "stop"
    assert "26" in choice.message.reasoning_content
    assert "43" in choice.message.content and "think>" not in choice.message.content


def test_it_calls_a_tool_unforced_and_reads_the_result(engine):
    messages = user("What is the weather in Lisbon?")
    fields = {"tools": [WEATHER], "temperature": 0, "max_tokens": 100, "reasoning_effort": "none"}
    [choice] = engine.chat.completions.create(messages=messages, **fields).choices
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lisbon"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 23 degrees."}]
    answer = engine.chat.completions.create(messages=messages, **fields).choices[0].message
    assert not answer.tool_calls and "23" in answer.content
