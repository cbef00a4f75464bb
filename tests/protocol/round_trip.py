"""Plays the text that a template itself renders for a turn through the grammar and the reader."""

import json
import os

from tests.protocol.scripted import tool
from tests.support.server import user

TEXT = 'say "hi",\n\t<b>é 🐍</b> & {more}'
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "zips": {"type": "array"}},
    "additionalProperties": {"type": "string"},
}
TOOLS = [
    tool(
        "search",
        count={"type": "integer"},
        exact={"type": "boolean"},
        place=PLACE,
        ratio={"type": "number"},
        tags={"type": "array", "items": {"type": "string"}},
        text={"type": "string"},
        unit={"enum": ["km", "mi"]},
    ),
    tool("search_more"),
    tool("set.mode", code={"type": "string"}, on={"type": "boolean"}),
]
for each in TOOLS:  # as some templates require
    each["function"]["description"] = "Does it."
    for schema in each["function"]["parameters"]["properties"].values():
        schema |= {"description": "A value.", "type": schema.get("type", "string")}

# Not in the declared order.
SEARCH = {
    "text": TEXT,
    "count": -3,
    "ratio": 0.25,
    "exact": True,
    "unit": "mi",
    "tags": ['a "b"\nc', "é"],
    "place": {"zips": [1, False, None, {"x": []}], "city": "São Paulo"},
}
CALLS = [("search", SEARCH), ("search_more", {}), ("set.mode", {"on": False, "code": "12"})]
THOUGHT = "First, a look."
THINKING = {"enable_thinking": True, "reasoning_effort": "high"}


def assistant(calls=(), content="", thought=None):
    listed = [
        {"id": f"callid00{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": thought, "tool_calls": listed or None}


def written(model, message):
    """Returns what the template adds to its generation prompt for the message, up to a token that ends the answer."""
    tokenizer = model.tokenizer
    variables = {"tools": TOOLS, **THINKING}
    prompt = tokenizer.encode_chat(user(), **variables)
    turn = tokenizer.encode_chat([*user(), message], add_generation_prompt=False, **variables)
    tokens = turn[len(os.path.commonprefix([prompt, turn])) :]  # noqa: RUF071 (not paths)
    end = next((index for index, token in enumerate(tokens) if token in tokenizer.stop_ids), None)
    return model.spelled(tokens[:end])


def read(model, text, **fields):
    """Returns the thought, the content and the calls, whole and streamed, of an answer that passes the grammar."""
    content, calls, reason = model.answer(text + "</s>", **{"tools": TOOLS, "chat_template_kwargs": THINKING, **fields})
    assert reason == ("tool_calls" if calls else "stop")
    return model.reasoning, (content or "").strip(), [(name, json.loads(arguments)) for name, arguments in calls]


def check_round_trip(model, cut=str):
    """Checks every kind of turn that the template can render, and returns the names of those kinds.

    `cut` takes out of the template's text what no model would write.
    """
    kinds = {"call"}
    in_one_turn = model.tokenizer.probe({"tools": TOOLS}).accepts("user calls result result")
    for call in CALLS:
        assert read(model, cut(written(model, assistant([call]))))[1:] == ("", [call])
    assert read(model, cut(written(model, assistant(CALLS[:1]))), tool_choice="required")[2] == CALLS[:1]

    if "set.mode" in (text := cut(written(model, assistant(CALLS)))) and in_one_turn:
        kinds.add("parallel")
        assert read(model, text)[2] == CALLS
    if THOUGHT in (text := cut(written(model, assistant(CALLS[:1], thought=THOUGHT)))) and "search" in text:
        kinds.add("thought")
        assert read(model, text) == (THOUGHT, "", CALLS[:1])
    if THOUGHT in (text := cut(written(model, assistant(content="Yes.", thought=THOUGHT)))) and "Yes." in text:
        assert read(model, text) == read(model, text, tools=None) == (THOUGHT, "Yes.", [])
    if "search" in (text := cut(written(model, assistant(CALLS[:1], "Wait.")))).partition("Wait.")[2]:
        kinds.add("content")
        thought, content, calls = read(model, text)
        assert (content or thought, calls) == ("Wait.", CALLS[:1])  # to some templates, such words are a thought

    message = assistant(CALLS[:1])
    message["tool_calls"][0]["function"]["arguments"] = json.dumps(SEARCH)
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Found two."}
    assert read(model, cut(written(model, assistant([CALLS[1]]))), messages=[*user(), message, result])[2] == [CALLS[1]]
    assert "Found two." in model.spelled(model.prompt_ids).partition("Paulo")[2]
    return kinds
