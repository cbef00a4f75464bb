"""Checks responses and their streams against the `openai` package's types, and against each other."""

import copy
import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
WEATHER = {
    "type": "function",
    "name": "get_weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def validate(adapter, value):
    """Allows no conversion, and no unknown field but three that the types lack."""
    return adapter.validate_json(json.dumps(_typed_part(value)), strict=True, extra="forbid")


def _typed_part(value):
    if isinstance(value, list):
        return list(map(_typed_part, value))
    if not isinstance(value, dict):
        return value
    typed = {name: _typed_part(field) for name, field in value.items()}
    if value.get("object") == "response":
        del typed["store"]
    elif value.get("type") == "custom_tool_call":
        del typed["status"]
    elif value.get("type") in ("response.output_text.delta", "response.output_text.done"):
        for entry in typed["logprobs"]:
            for token in (entry, *entry["top_logprobs"]):
                del token["bytes"]
    return typed


def read_events(text):
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        validate(_EVENT, event)
        events.append(event)
    return events


def replay(events):
    """Builds the output from the deltas alone, which each `done` event must equal. Returns the last response."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, started, *middle, last = copy.deepcopy(events)
    assert (created["type"], started["type"]) == ("response.created", "response.in_progress")
    response = last["response"]
    assert (last["type"], response["id"]) == (f"response.{response['status']}", created["response"]["id"])
    if response["status"] == "failed":
        assert middle.pop()["message"] == response["error"]["message"]
    output = []
    item = None
    for event in middle:
        if event["type"] == "response.in_progress":  # repeated during a long wait
            continue
        assert event["output_index"] == len(output)
        subject, action = event["type"].split(".")[1:]
        if (subject, action) == ("output_item", "added"):
            assert item is None and event["item"]["status"] == "in_progress"
            item = event["item"]
        elif subject == "output_item":
            late = ["status", "encrypted_content", *["arguments"] * (item["type"] == "tool_search_call")]
            assert event["item"] == item | {name: event["item"][name] for name in late if name in event["item"]}
            output.append(event["item"])
            item = None
        else:
            assert event["item_id"] == item["id"]
            _apply(event, item, subject, action)
    assert item is None and output == response["output"]
    return response


def _apply(event, item, subject, action):
    holder = item
    field = {"function_call_arguments": "arguments", "custom_tool_call_input": "input"}.get(subject, "text")
    if field == "text":
        place = "summary" if "summary" in subject else "content"
        if action == "added":
            item[place].append(event["part"])
        holder = item[place][event[f"{place}_index"]]
    if action == "delta":
        assert event["delta"]
        holder[field] += event["delta"]
        if subject == "output_text":
            holder["logprobs"] += event["logprobs"]
    elif "part" in event:
        assert event["part"] == holder
    else:
        assert (event[field], event.get("logprobs")) == (holder[field], holder.get("logprobs"))


def post(server, **fields):
    return server.http.post("/v1/responses", json={"model": "any", "input": "Hi", **fields})


def create(server, **fields):
    """Returns a response that was not streamed."""
    answer = post(server, **fields)
    assert answer.status_code == 200, answer.text
    validate(TypeAdapter(Response), answer.json())
    return answer.json()


def stream(server, **fields):
    answer = post(server, **fields, stream=True)
    assert answer.status_code == 200, answer.text
    return read_events(answer.text)


def respond(server, **fields):
    """Returns a streamed response, whose output that of a plain one must equal."""
    whole = create(server, **fields)
    streamed = replay(stream(server, **fields))
    assert without_ids(streamed["output"]) == without_ids(whole["output"])
    assert streamed["usage"]["output_tokens_details"] == whole["usage"]["output_tokens_details"]
    return streamed


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for message in messages for part in message["content"])


def refusal(server, status=400, **fields):
    answer = post(server, **fields)
    assert answer.status_code == status, answer.text
    return answer.json()["error"]
