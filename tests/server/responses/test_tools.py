"""Each kind of tool: how it is offered, chosen, called and answered."""

import json

import pytest

from tests.support.responses import WEATHER, create, refusal, respond, text_of, without_ids
from tests.support.scripted_server import call
from tests.support.server import user

CLOCK = {"type": "function", "name": "get_time", "parameters": None, "strict": None}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: PATCH_RULE"},
}
FILES = {"type": "namespace", "name": "files", "description": "The user's files.", "tools": [WEATHER, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools", "parameters": {"type": "object"}}
OSLO = call("get_weather", city="Oslo")
TIME = call("get_time")
EDIT = call("apply_patch", input="x")


def output_for(item, output):
    return {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": output}


def test_a_round_trip_has_the_prompt_of_chat_completions(scripted):
    scripted.script.say(f"<think>Both</think>Wait.\n{OSLO}\n" + call("get_weather", city="Zürich"))
    first = respond(scripted, tools=[WEATHER])
    assert [item["type"] for item in first["output"]] == ["reasoning", "message", "function_call", "function_call"]
    calls = first["output"][2:]
    assert [json.loads(item["arguments"]) for item in calls] == [{"city": "Oslo"}, {"city": "Zürich"}]
    assert calls[0]["call_id"] != calls[1]["call_id"]

    scripted.script.say("Done")
    outputs = [output_for(calls[0], "Snow"), output_for(calls[1], [{"type": "input_text", "text": "Sun"}])]
    create(scripted, tools=[WEATHER], input=outputs, previous_response_id=first["id"])
    create(scripted, tools=[WEATHER], input=[*user(), *first["output"], *outputs])
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    create(scripted, tools=[WEATHER], input=[*user(), *references, *outputs])
    made = [{"id": item["call_id"], "function": item} for item in calls]
    messages = [
        *user(),
        {"role": "assistant", "reasoning_content": "Both", "content": "Wait.", "tool_calls": made},
        {"role": "tool", "tool_call_id": made[0]["id"], "content": "Snow"},
        {"role": "tool", "tool_call_id": made[1]["id"], "content": "Sun"},
    ]
    scripted.client.chat.completions.create(model="any", messages=messages, tools=[{"function": WEATHER}])
    assert len(set(scripted.script.prompts)) == 1


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": [{"type": t["type"], "name": t["name"]} for t in tools]}


@pytest.mark.parametrize(
    "fields, right, wrong",
    [
        ({"tool_choice": "required"}, [OSLO, f"{TIME}\n{EDIT}"], ["Hello"]),
        ({"tool_choice": {"type": "function", "name": "get_time"}}, [TIME], [OSLO, "Hello", f"{TIME}\n{TIME}"]),
        ({"tool_choice": {"type": "custom", "name": "apply_patch"}}, [EDIT], [TIME]),
        ({"tool_choice": allowed("auto", CLOCK, PATCH)}, ["Hello", TIME, EDIT], [OSLO]),
        ({"tool_choice": allowed("required", CLOCK)}, [TIME], ["Hello", EDIT]),
        ({"parallel_tool_calls": False}, [TIME], [f"{TIME}\n{OSLO}"]),
    ],
)
def test_tool_choice_binds_the_model(scripted, fields, right, wrong):
    for script in right:
        scripted.script.say(script)
        response = create(scripted, tools=[WEATHER, CLOCK, PATCH], **fields)
        assert sum("call_id" in item for item in response["output"]) == script.count("<tool_call>")
        assert fields.items() <= response.items()
    for script in wrong:
        scripted.script.say(script)
        assert "forbids" in refusal(scripted, tools=[WEATHER, CLOCK, PATCH], **fields)["message"]


def test_tool_choice_none_offers_no_tool(scripted):
    scripted.script.say("Hello")
    create(scripted, tools=[WEATHER], tool_choice="none")
    assert "get_weather" not in scripted.script.prompts[0]


def test_strict_holds_arguments_to_their_order(scripted):
    tool = {"type": "function", "name": "f", "parameters": {"type": "object", "properties": {"a": {}, "b": {}}}}
    scripted.script.say(call("f", b=1, a=2))
    assert json.loads(create(scripted, tools=[tool])["output"][0]["arguments"]) == {"a": 2, "b": 1}
    assert "forbids" in refusal(scripted, tools=[tool | {"strict": True}])["message"]


def test_a_custom_tool_takes_free_text(scripted):
    patch = '*** Begin Patch\n+say("é\\n😀\x01")\t: {}\n'
    written = call("apply_patch", input=patch)
    scripted.script.say(written)
    response = respond(scripted, tools=[PATCH])
    [item] = response["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "apply_patch", patch)
    create(scripted, tools=[PATCH], input=[output_for(item, "Applied")], previous_response_id=response["id"])
    assert "start: PATCH_RULE" in scripted.script.prompts[0]
    assert f"{written}</s><s>tool: Applied" in scripted.script.prompts[-1]


def test_a_custom_tools_regex_is_enforced(scripted):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": r"\d+|none"}}
    scripted.script.say(call("apply_patch", input="12"), call("apply_patch", input="12none"))
    assert create(scripted, tools=[tool])["output"][0]["input"] == "12"
    assert "forbids" in refusal(scripted, tools=[tool])["message"]


def test_a_namespace_keeps_tools_of_one_name_apart(scripted):
    written = "\n".join([call("files.get_weather", city="Oslo"), OSLO, call("files.apply_patch", input="x")])
    scripted.script.say(written)
    response = respond(scripted, tools=[WEATHER, FILES])
    assert [(item["type"], item.get("namespace"), item["name"]) for item in response["output"]] == [
        ("function_call", "files", "get_weather"),
        ("function_call", None, "get_weather"),
        ("custom_tool_call", "files", "apply_patch"),
    ]
    outputs = [output_for(item, "ok") for item in response["output"]]
    create(scripted, tools=[WEATHER, FILES], input=[*user(), *response["output"], *outputs])
    assert written in scripted.script.prompts[-1]
    assert scripted.script.prompts[-1].count(FILES["description"]) == 1


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "get_weather"},
        {"type": "function", "name": "files.get_weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "files"}]},
    ],
)
def test_a_tool_in_a_namespace_can_be_chosen(scripted, choice):
    scripted.script.say(call("files.get_weather", city="Oslo"), TIME)
    assert create(scripted, tools=[CLOCK, FILES], tool_choice=choice)["output"][0]["namespace"] == "files"
    assert "forbids" in refusal(scripted, tools=[CLOCK, FILES], tool_choice=choice)["message"]


def test_tools_that_the_client_finds_can_be_called(scripted):
    scripted.script.say(call("tool_search", query="weather"))
    first = respond(scripted, tools=[SEARCH])
    [search] = first["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "weather"})
    found = {"type": "tool_search_output", "call_id": search["call_id"], "execution": "client", "tools": [FILES]}
    scripted.script.say(call("files.get_weather", city="Oslo"))
    second = create(scripted, tools=[SEARCH], input=[found], previous_response_id=first["id"])
    third = create(scripted, input=[output_for(second["output"][0], "Snow")], previous_response_id=second["id"])
    assert without_ids(third["output"]) == without_ids(second["output"])
    assert "Tools found: files.get_weather, files.apply_patch" in scripted.script.prompts[0]


def test_a_request_shaped_like_codexs_is_served(scripted):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    hosted = [{"type": "web_search", "external_web_access": False}, {"type": "image_generation"}]
    fields = {
        "instructions": "You are Codex.",
        "input": [
            {"type": "additional_tools", "role": "developer", "tools": [FILES]},
            message("developer", "The sandbox is read-only."),
            message("user", "<environment_context/>"),
            message("user", "Fix it."),
        ],
        "tools": [PATCH, *hosted, {"type": "tool_search"}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-session",
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    scripted.script.say("<think>Edit</think>" + call("files.apply_patch", input="x"))
    first = respond(scripted, **fields)
    assert first["tools"] == [PATCH]
    thought, edit = first["output"]
    scripted.script.say("Fixed")
    fields["input"] += [thought | {"content": None}, edit, output_for(edit, "Applied")]
    assert text_of(respond(scripted, **fields)) == "Fixed"
    prompt = scripted.script.prompts[0]
    assert all(text in prompt for text in ("You are Codex.", "read-only", "Fix it.", "<think>Edit", "Applied"))
    assert "web_search" not in prompt


@pytest.mark.parametrize(
    "fields, param, named",
    [
        ({"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}, "tools[0].type", "file_search"),
        ({"tools": [WEATHER, {"type": "mcp", "server_label": "docs"}]}, "tools[1].type", "mcp"),
        ({"tools": [FILES | {"tools": [{"type": "shell"}]}]}, "tools[0].tools[0].type", "shell"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].name", "missing"),
        ({"tools": [WEATHER, PATCH | {"name": "get_weather"}]}, "tools", "same name"),
        ({"tools": [FILES | {"name": f"n{number}"} for number in range(65)]}, "tools", "130 tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice", "cannot run"),
        ({"tool_choice": {"type": "code_interpreter"}}, "tool_choice", "code_interpreter"),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice", "absent"),
        ({"tool_choice": {"type": "function"}}, "tool_choice", "without a name"),
        ({"tool_choice": {"type": "allowed_tools", "mode": "some", "tools": []}}, "tool_choice.mode", "some"),
        ({"input": [{"type": "function_call_output", "call_id": "call_9", "output": "x"}]}, "input", "call_9"),
    ],
)
def test_a_wrong_tool_is_refused_by_name(scripted, fields, param, named):
    scripted.script.say(OSLO)
    error = refusal(scripted, **{"tools": [WEATHER], **fields})
    assert error["param"] == param and named in error["message"]
    assert create(scripted, tools=[WEATHER])["output"][0]["name"] == "get_weather"
