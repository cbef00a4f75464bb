"""The official `openai` and `openai-agents` packages, untouched, against a scripted model and against Granite."""

import asyncio
import json
from typing import Literal

import agents
import openai
import pydantic
import pytest

from tests.support.responses import WEATHER
from tests.support.scripted_server import call
from tests.support.server import serving, user

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CAPITAL = "What is the capital of France?"
FORECAST = "What is the weather in Paris?"
REPORT = "It is sunny and 23 degrees."
SAMPLING = {"model": "any", "temperature": 0, "max_output_tokens": 100}


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Asia", "Europe"]


@pytest.fixture(scope="module")
def granite():
    with serving(GRANITE) as server:
        yield server


@pytest.fixture(params=["scripted", pytest.param("granite", marks=pytest.mark.slow)])
def serve(request):
    """Gives a function that returns the server, and takes what a scripted model is to say."""
    server = request.getfixturevalue(request.param)

    def saying(*answers):
        if request.param == "scripted":
            server.script.say(*answers)
        return server

    return saying


def test_openai_streams_an_answer_and_goes_on_from_it(serve):
    responses = serve("<think>Easy</think>It is Paris.", "It is Rome.").client.responses
    with responses.stream(input=CAPITAL, **SAMPLING) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert len(deltas) > 1 and "".join(deltas) == response.output_text and "Paris" in response.output_text
    assert "Rome" in responses.create(input="And of Italy?", previous_response_id=response.id, **SAMPLING).output_text


def test_openai_parses_an_answer(serve):
    responses = serve('{"city": "Paris", "continent": "Europe"}').client.responses
    parsed = responses.parse(input=CAPITAL, text_format=Capital, **SAMPLING).output_parsed
    assert parsed == Capital(city="Paris", continent="Europe")
    with responses.stream(input=CAPITAL, text_format=Capital, **SAMPLING) as stream:
        assert stream.get_final_response().output_parsed == parsed


@pytest.mark.parametrize("store", [True, False])
def test_openai_finishes_a_tool_round_trip(serve, store):
    responses = serve("<think>Ask</think>" + call("get_weather", city="Paris"), REPORT).client.responses
    fields = SAMPLING | {"tools": [WEATHER], "store": store}
    with responses.stream(input=FORECAST, **fields) as stream:
        first = stream.get_final_response()
    made = first.output[-1]
    assert (made.name, json.loads(made.arguments)) == ("get_weather", {"city": "Paris"})
    output = {"type": "function_call_output", "call_id": made.call_id, "output": REPORT}
    if store:
        second = responses.create(input=[output], previous_response_id=first.id, **fields)
    else:
        second = responses.create(input=[*user(FORECAST), *first.output, output], **fields)
    assert "23" in second.output_text


def run_agent(server, question, streams=True, chains=False, **fields):
    """Returns the run's result, and the text that it streamed."""

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
            model = agents.OpenAIResponsesModel("any", client)
            settings = agents.ModelSettings(temperature=0, max_tokens=100)
            agent = agents.Agent("Assistant", model=model, model_settings=settings, **fields)
            if not streams:
                return await agents.Runner.run(agent, question, auto_previous_response_id=chains), ""
            result = agents.Runner.run_streamed(agent, question, auto_previous_response_id=chains)
            raw = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
            return result, "".join(event.delta for event in raw if event.type == "response.output_text.delta")

    agents.set_tracing_disabled(True)
    return asyncio.run(run())


def test_an_agent_streams_an_answer(serve):
    result, streamed = run_agent(serve("<think>Easy</think>It is Paris."), CAPITAL, instructions="Be brief.")
    assert "Paris" in streamed and result.final_output == streamed
    assert result.context_wrapper.usage.output_tokens > 0


def test_an_agent_gives_a_typed_answer(serve):
    result, _ = run_agent(serve('{"city": "Paris", "continent": "Europe"}'), CAPITAL, output_type=Capital)
    assert result.final_output.city == "Paris"


@pytest.mark.parametrize("streams, chains", [(True, False), (False, False), (True, True)])
def test_an_agent_finishes_a_tool_round_trip(serve, streams, chains):
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """The weather in a city"""
        asked.append(city)
        return REPORT

    server = serve("<think>Ask</think>" + call("get_weather", city="Paris"), REPORT)
    result, _ = run_agent(server, FORECAST, streams, chains, tools=[get_weather])
    assert asked == ["Paris"] and "23" in result.final_output
