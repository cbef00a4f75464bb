"""The routes and the fields that reach stored responses."""

import httpx
import openai
import pytest
from openai.types.responses import ResponseItemList
from pydantic import TypeAdapter

from tests.support.responses import WEATHER, create, refusal, replay, stream, validate
from tests.support.scripted_server import call
from tests.support.server import user


def test_a_chain_holds_every_turn_and_only_the_last_instructions(scripted):
    scripted.script.say("A", "B", "C", "D")
    first = create(scripted, input="One", instructions="Old")
    second = replay(stream(scripted, input="Two", previous_response_id=first["id"]))
    create(scripted, input="Three", instructions="New", previous_response_id=second["id"])
    create(scripted, input="Other", previous_response_id=first["id"])
    start = "<s>user: One</s><s>assistant: A</s>"
    assert scripted.script.prompts[2:] == [
        f"<s>system: New</s>{start}<s>user: Two</s><s>assistant: B</s><s>user: Three</s><s>assistant: ",
        f"{start}<s>user: Other</s><s>assistant: ",
    ]


def test_a_response_is_stored_by_the_time_of_its_last_event(scripted):
    scripted.script.say("Hello")
    with scripted.client.responses.create(model="any", input="Hi", stream=True) as events:
        last = next(event for event in events if event.type == "response.completed")
        assert scripted.client.responses.retrieve(last.response.id).to_dict() == last.response.to_dict()


def test_a_response_that_is_not_stored_is_not_found(scripted):
    scripted.script.say("Hello")
    responses = scripted.client.responses
    deleted = create(scripted)
    assert scripted.http.get(f"/responses/{deleted['id']}").json() == deleted
    responses.delete(deleted["id"])
    for response in (deleted, create(scripted, store=False), {"id": "resp_1", "output": [{"id": "msg_1"}]}):
        for ask in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match=response["id"]):
                ask(response["id"])
        error = refusal(scripted, previous_response_id=response["id"], stream=True)
        assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")
        assert refusal(scripted, 404, input=[*user(), {"id": response["output"][0]["id"]}])["param"] == "input[1]"


def test_a_chain_survives_the_deletion_of_its_start(scripted):
    scripted.script.say("Hello")
    first = create(scripted, input="One")
    second = create(scripted, previous_response_id=first["id"])
    scripted.client.responses.delete(first["id"])
    create(scripted, previous_response_id=second["id"])
    assert "One" in scripted.script.prompts[-1]


def test_a_request_cannot_recall_without_bound(scripted):
    scripted.script.say("Hello")
    fields = {"input": [*user("a" * (3 << 19)), *user()], "truncation": "auto"}
    previous = create(scripted, **fields)["id"]
    large = scripted.client.responses.input_items.list(previous, order="asc", limit=1).data[0]
    assert refusal(scripted, input=[{"id": large.id}] * 10_000)["param"] == "input[2]"
    for _ in range(2):
        previous = create(scripted, **fields, previous_response_id=previous)["id"]
    assert "4 MiB" in refusal(scripted, previous_response_id=previous)["message"]


def test_input_items_are_listed_in_pages(scripted):
    scripted.script.say("<think>Hm</think>Wait" + call("get_weather", city="Oslo"), "Done")
    twins = [{"role": role, "content": "Hi", "id": "same"} for role in ("developer", "assistant", "user")]
    first = create(scripted, input=twins, tools=[WEATHER])
    output = {"type": "function_call_output", "call_id": first["output"][2]["call_id"], "output": "Snow"}
    second = create(scripted, input=[output], previous_response_id=first["id"])
    path = f"/v1/responses/{second['id']}/input_items"
    items = validate(TypeAdapter(ResponseItemList), scripted.http.get(path, params={"order": "asc"}).json()).data
    kinds = ["message"] * 3 + ["reasoning", "message", "function_call", "function_call_output"]
    assert [item.type for item in items] == kinds
    ids = [item.id for item in items]
    assert len(set(ids)) == len(ids) and ids[3:6] == [item["id"] for item in first["output"]]
    assert [item.id for item in scripted.client.responses.input_items.list(second["id"], limit=2)] == ids[::-1]
    for name, value in {"limit": 0, "order": "up", "after": "msg_0"}.items():
        answer = scripted.http.get(path, params={name: value})
        assert (answer.status_code, answer.json()["error"]["param"]) == (400, name)


def test_every_kind_of_item_is_listed_in_openais_shape(scripted):
    scripted.script.say("Hello")
    tools = [WEATHER, {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "edit"}]}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": tools},
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]},
        {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "edit"}},
        {"type": "tool_search_output", "call_id": "a", "tools": tools},
        {"type": "custom_tool_call", "call_id": "b", "namespace": "files", "name": "edit", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Done"}]},
        {"type": "function_call_output", "name": "timer", "output": "Time is up"},
    ]
    listed = scripted.http.get(f"/v1/responses/{create(scripted, input=items)['id']}/input_items?order=asc")
    page = ResponseItemList.model_validate_json(listed.text, strict=True, extra="forbid")
    assert [item.type for item in page.data] == [item["type"] for item in items]
    assert "Time is up" in scripted.script.prompts[0]


def test_a_stored_response_is_not_streamed_again(scripted):
    scripted.script.say("Hello")
    with pytest.raises(openai.BadRequestError, match="streamed again"):
        scripted.client.responses.retrieve(create(scripted)["id"], stream=True)


def test_every_route_needs_the_key(guarded):
    stored = f"/v1/responses/{create(guarded, max_output_tokens=1)['id']}"
    routes = [("POST", "/v1/responses"), ("POST", "/v1/responses/input_tokens")]
    routes += [("GET", stored), ("GET", f"{stored}/input_items"), ("DELETE", stored)]
    for method, path in routes:
        body = {"input": "Hi", "max_output_tokens": 1} if method == "POST" else None
        assert httpx.request(method, guarded.url + path, json=body, trust_env=False).status_code == 401
        assert guarded.http.request(method, path, json=body).status_code == 200
