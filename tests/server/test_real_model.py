"""The official client against SmolLM2-135M-Instruct, with its shipped drafter."""

import json
from typing import Literal

import pydantic
import pytest

from tests.support.server import serving, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

QUESTION = {"model": "m", "messages": user("What is the capital of France?"), "temperature": 0, "max_tokens": 24}


@pytest.fixture(scope="module")
def client(real_model):
    with serving(real_model, "--draft-rows", 4) as server:
        yield server.client


def test_chat_streaming_and_logprobs(client):
    [choice] = client.chat.completions.create(**QUESTION, stop=".", logprobs=True, top_logprobs=2).choices
    assert "Paris" in choice.message.content
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert all(entry.token == entry.top_logprobs[0].token for entry in choice.logprobs.content)
    with client.chat.completions.stream(**QUESTION, stop=".") as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content


def test_completion(client):
    fields = {"prompt": "One, two, three, four,", "temperature": 0, "max_tokens": 12, "stop": ", seven"}
    assert client.completions.create(model="m", **fields).choices[0].text == " five, six"


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Asia", "Europe"]


def test_json_schema(client):
    response = client.chat.completions.parse(**QUESTION | {"max_tokens": 60}, response_format=Capital)
    assert response.choices[0].message.parsed.city == "Paris"


def test_a_tool_round_trip(client):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather in a city", "parameters": parameters}
    messages = user("What is the weather in Paris?")
    fields = QUESTION | {"messages": messages, "tools": [{"type": "function", "function": function}], "max_tokens": 48}
    with client.chat.completions.stream(**fields, tool_choice="required", parallel_tool_calls=False) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is sunny and 23 degrees."}]
    answer = client.chat.completions.create(**fields, tool_choice="none").choices[0].message
    assert not answer.tool_calls and ("sunny" in answer.content or "23" in answer.content)
