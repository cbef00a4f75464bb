"""The official Anthropic client against real servers."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support import tiny
from tests.support.scripted_server import call
from tests.support.server import KEY, serving, user

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "input_schema": CITY}
THINKING = {"type": "enabled", "budget_tokens": 1024}
USUAL = {"model": "any", "max_tokens": 500, "messages": user()}


def connect(server, **options):
    return anthropic.Anthropic(base_url=server.url, max_retries=0, **(options or {"api_key": "none"}))


@pytest.fixture
def client(scripted):
    with connect(scripted) as client:
        yield client


def blocks(message):
    """The content without what differs between two answers."""
    kept = ("type", "text", "thinking", "signature", "name", "input")
    return [{name: value for name, value in block.to_dict().items() if name in kept} for block in message.content]


def answer(client, **fields):
    """Returns the whole message, once the client has joined a stream into the same."""
    whole = client.messages.create(**USUAL | fields)
    Message.model_validate(whole.to_dict())
    with client.messages.stream(**USUAL | fields) as stream:
        joined = stream.get_final_message()
    assert blocks(joined) == blocks(whole)
    assert (joined.stop_reason, joined.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert joined.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_a_text_is_the_engines_own(server, plain):
    with connect(server) as client:
        message = answer(client, system="Be brief.", max_tokens=20, extra_body={"temperature": 1.5, "seed": 3})
    chat = [{"role": "system", "content": "Be brief."}, *user()]
    expected = plain.generate(chat, max_tokens=20, temperature=1.5, seed=3)
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    assert (message.usage.input_tokens, message.usage.output_tokens) == (expected.prompt_tokens, 20)


def test_events_come_in_order_and_under_their_names(scripted):
    scripted.script.say("<think>Hm</think>Well" + call("get_weather", city="Oslo"))
    body = USUAL | {"stream": True, "tools": [WEATHER], "thinking": THINKING}
    order = []
    for event in scripted.http.post("/v1/messages?beta=true", json=body).text.removesuffix("\n\n").split("\n\n"):
        name, data = event.split("\n")
        parsed = pydantic.TypeAdapter(RawMessageStreamEvent).validate_json(data.removeprefix("data: "))
        assert name == f"event: {parsed.type}"
        label = parsed.delta.type if parsed.type == "content_block_delta" else parsed.type.split("_")[-1]
        order.append((label, getattr(parsed, "index", None)))
    assert list(dict.fromkeys(order)) == [
        ("start", None),
        *[(label, 0) for label in ("start", "thinking_delta", "signature_delta", "stop")],
        *[(label, 1) for label in ("start", "text_delta", "stop")],
        *[(label, 2) for label in ("start", "input_json_delta", "stop")],
        ("delta", None),
        ("stop", None),
    ]


def test_a_round_trip_keeps_the_thought_the_calls_and_their_results(scripted, client):
    calls = call("get_weather", city='Zürich "2"') + "\n" + call("get_weather", city="Oslo")
    scripted.script.say(f"<think>Two cities</think>Looking.{calls}")
    first = answer(client, tools=[WEATHER], thinking=THINKING)
    thought, text, *uses = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Two cities", "Looking.", "tool_use")
    assert [use.input for use in uses] == [{"city": 'Zürich "2"'}, {"city": "Oslo"}]
    results = [
        {"type": "text", "text": "Thanks"},
        {"type": "tool_result", "tool_use_id": uses[0].id, "content": [{"type": "text", "text": "Sun"}]},
        {"type": "tool_result", "tool_use_id": uses[1].id, "content": "No data", "is_error": True},
    ]
    scripted.script.say("Sunny.")
    messages = [*user(), {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = answer(client, tools=[WEATHER], thinking=THINKING, messages=messages)
    assert (blocks(second), second.stop_reason) == ([{"type": "text", "text": "Sunny."}], "end_turn")
    assert scripted.script.prompts[0].endswith(
        f"<think>Two cities</think>Looking.{calls}</s>"
        "<s>tool: Sun</s><s>tool: Error: No data</s><s>user: Thanks</s><s>assistant: "
    )


def test_the_clients_tool_runner_finishes_a_round_trip(scripted, client):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Gives the weather in a city."""
        return f"Rain in {city}"

    scripted.script.say(call("get_weather", city="Oslo"), "Take a coat.")
    runner = client.beta.messages.tool_runner(**USUAL, tools=[get_weather], stream=True)
    assert runner.until_done().content[0].text == "Take a coat."
    assert "<s>tool: Rain in Oslo</s>" in scripted.script.prompts[1]


@pytest.mark.parametrize(
    ("choice", "forbidden"),
    [
        ({"type": "any"}, "Words"),
        ({"type": "tool", "name": "get_weather"}, call("get_time")),
        ({"type": "auto", "disable_parallel_tool_use": True}, f"{call('get_time')}\n{call('get_time')}"),
    ],
)
def test_tool_choice_binds_the_answer(scripted, client, choice, forbidden):
    tools = [WEATHER, {"name": "get_time", "input_schema": {"type": "object", "properties": {}}}]
    scripted.script.say(forbidden)
    answer(client, tools=tools)
    with (
        pytest.raises(anthropic.APIStatusError, match="forbids"),
        client.messages.stream(**USUAL, tools=tools, tool_choice=choice) as stream,
    ):
        stream.until_done()
    scripted.script.say(call("get_weather", city="Oslo"))
    assert answer(client, tools=tools, tool_choice=choice).stop_reason == "tool_use"


def test_a_strict_tool_keeps_its_order(scripted, client):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    scripted.script.say(call("add", b=1, a=2))
    assert answer(client, tools=[{"name": "add", "input_schema": schema}]).content[0].input == {"a": 2, "b": 1}
    with pytest.raises(anthropic.BadRequestError, match="forbids"):
        answer(client, tools=[{"name": "add", "input_schema": schema, "strict": True}])


def test_a_call_that_is_cut_short_is_no_reason_to_use_a_tool(scripted, client):
    scripted.script.say(call("get_weather", city="Oslo" * 20))
    message = answer(client, tools=[WEATHER], max_tokens=60)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_arguments_that_nest_without_end_are_no_server_error(scripted, client):
    scripted.script.say(call("get_weather", city="?").replace('"?"', "[" * 400))
    anything = WEATHER | {"input_schema": {"type": "object"}}
    with pytest.raises(anthropic.BadRequestError, match="cannot be read"):
        client.messages.create(**USUAL | {"tools": [anything], "max_tokens": 300})


def test_thinking_is_off_unless_it_is_asked_for(scripted, client):
    scripted.script.say("Yes")
    for fields in ({}, {"thinking": {"type": "disabled"}}, {"thinking": THINKING}, {"thinking": {"type": "adaptive"}}):
        client.messages.create(**USUAL | fields)
    assert [prompt.endswith("<think></think>") for prompt in scripted.script.prompts] == [True, True, False, False]


def test_a_prefill_is_continued(scripted, client):
    scripted.script.say(" Paris.")
    message = answer(client, messages=[*user(), {"role": "assistant", "content": "It is"}])
    assert message.content[0].text == " Paris."
    assert scripted.script.prompts[0].endswith("It is")
    scripted.script.say("Paris.")
    client.messages.create(**USUAL | {"messages": [*user(), {"role": "assistant", "content": ""}]})
    client.messages.create(**USUAL)
    with_empty_prefill, without = scripted.script.prompts
    assert with_empty_prefill == without


@pytest.mark.parametrize("tools", [[], [WEATHER]])
def test_the_stop_sequence_is_named(scripted, client, tools):
    scripted.script.say("One, two. Three")
    message = answer(client, stop_sequences=["Three", "two."], tools=tools)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("One, ", "stop_sequence", "two.")


def test_structured_output(scripted, client):
    class Place(pydantic.BaseModel):
        city: str

    scripted.script.say('{"city": "Oslo"}', "Oslo")
    assert client.messages.parse(**USUAL, output_format=Place).parsed_output == Place(city="Oslo")
    with pytest.raises(anthropic.BadRequestError, match="forbids"):
        client.messages.parse(**USUAL, output_format=Place)


def test_documents_and_search_results_are_read_as_text(scripted, client):
    scripted.script.say("Yes")
    content = [
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "One"}},
        {"type": "search_result", "title": "Hit", "source": "wiki", "content": [{"type": "text", "text": "Two"}]},
        {"type": "text", "text": "Well?", "cache_control": {"type": "ephemeral"}},
    ]
    answer(client, messages=user(content))
    assert "<s>user: Notes\nOne\nHit\nwiki\nTwo\nWell?</s>" in scripted.script.prompts[0]


def test_counts_add_up_and_a_billing_line_spoils_no_cache(scripted, client):
    def fields(nonce):
        texts = [f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "A long system prompt. " * 12]
        return {
            "model": "any",
            "messages": user(),
            "tools": [WEATHER],
            "system": [{"type": "text", "text": text} for text in texts],
        }

    scripted.script.say("Yes")
    counted = client.messages.count_tokens(**fields(1)).input_tokens
    harmless = {"metadata": {"user_id": "x"}, "context_management": {"edits": []}, "output_config": {"effort": "low"}}
    usages = [client.beta.messages.create(**fields(nonce), **harmless, max_tokens=9).usage for nonce in (1, 2)]
    assert [usage.input_tokens + usage.cache_read_input_tokens for usage in usages] == [counted, counted]
    assert usages[1].input_tokens <= 64 and "billing" not in scripted.script.prompts[0]


def test_the_context_is_told_apart_from_max_tokens(server):
    with connect(server) as client:
        full = client.messages.create(**USUAL | {"messages": user("x" * 485)}, extra_body={"temperature": 0})
        assert full.stop_reason == "model_context_window_exceeded"
        too_long = {"model": "any", "messages": user("x" * 600)}
        assert client.messages.count_tokens(**too_long).input_tokens > tiny.CONFIG["max_position_embeddings"]
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            client.messages.create(**USUAL | too_long)


def test_either_header_carries_the_key(guarded):
    for options in (
        {"api_key": KEY},
        {"auth_token": KEY},
        {"auth_token": KEY, "default_headers": {"x-api-key": "other"}},
    ):
        with connect(guarded, **options) as client:
            assert client.messages.create(**USUAL | {"max_tokens": 1}).model == "org/name"
            assert [model.id for model in client.models.list()] == ["org/name"]
    with connect(guarded, api_key="other") as client, pytest.raises(anthropic.AuthenticationError) as refusal:
        client.messages.count_tokens(model="any", messages=user())
    assert refusal.value.body["error"]["type"] == "authentication_error"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
PDF = {"type": "document", "source": {"type": "url", "url": "paper.pdf"}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages[0].role is 'tool'"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role is missing"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is missing"),
        ({"messages": user([IMAGE])}, "takes only text"),
        ({"messages": user([{"type": "text", "text": 1}])}, "messages[0].content[0].text is 1"),
        ({"messages": user([PDF])}, "messages[0].content[0].source.type is 'url'"),
        (
            {"messages": user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])},
            "takes only text",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice.name is missing"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "'other'"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
    ],
)
def test_bad_requests_are_refused_by_name(server, fields, named):
    response = server.http.post("/v1/messages", json=USUAL | fields)
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert named in body["error"]["message"], json.dumps(body)
    assert server.http.post("/v1/messages", json=USUAL | {"max_tokens": 1}).status_code == 200


@pytest.mark.slow
def test_granite_streams_an_answer_and_finishes_a_round_trip():
    with serving("ibm-granite/granite-3.1-1b-a400m-instruct", "--temperature", 0) as server, connect(server) as client:
        with client.messages.stream(**USUAL | {"messages": user("What is the capital of France?")}) as stream:
            pieces = list(stream.text_stream)
        assert "Paris" in "".join(pieces) and len(pieces) > 1
        messages = user("What is the weather in Paris?")
        with client.messages.stream(**USUAL | {"messages": messages}, tools=[WEATHER]) as stream:
            first = stream.get_final_message()
        use = first.content[-1]
        assert (first.stop_reason, use.name, use.input) == ("tool_use", "get_weather", {"city": "Paris"})
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "It is sunny and 23 degrees."}
        messages += [{"role": "assistant", "content": first.content}, *user([result])]
        second = client.messages.create(**USUAL | {"messages": messages}, tools=[WEATHER])
        assert second.stop_reason == "end_turn" and "23" in second.content[0].text
