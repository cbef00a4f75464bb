"""The official client's Chat Completions against a scripted model."""

import json

import openai
import pytest

from tests.protocol.scripted import tool
from tests.support.scripted_server import call
from tests.support.server import user

WEATHER = tool("get_weather", city={"type": "string"})


def create(server, **fields):
    return server.client.chat.completions.create(model="any", messages=user(), **fields).choices[0]


def test_a_thought_and_a_call_are_read(scripted):
    scripted.script.say("<think>Hm</think>" + call("get_weather", city="Zürich"))
    choice = create(scripted, tools=[WEATHER])
    [made] = choice.message.tool_calls
    assert (choice.message.reasoning_content, json.loads(made.function.arguments)) == ("Hm", {"city": "Zürich"})
    assert scripted.script.prompts[0].endswith("<s>user: Hi</s><s>assistant: ")


def test_the_script_is_held_to_the_requests_grammar(scripted):
    scripted.script.say(call("get_weather", town="Zürich"))
    with pytest.raises(openai.BadRequestError, match="forbids"):
        create(scripted, tools=[WEATHER])
