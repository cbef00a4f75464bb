"""Text, thoughts, formats and failures, as responses and as streams."""

import json
from bisect import bisect_left

import pytest

from tests.support.responses import WEATHER, create, refusal, replay, respond, stream, text_of
from tests.support.scripted_server import call
from tests.support.server import user

LOGPROBS = ["message.output_text.logprobs"]
ENCRYPTED = ["reasoning.encrypted_content"]


def test_a_stream_has_openais_events_in_order(scripted):
    scripted.script.say("<think>a</think>b")
    assert [event["type"].removeprefix("response.") for event in stream(scripted)] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        "completed",
    ]


@pytest.mark.parametrize("text", ["Grüße,\n\u2028世界 😀", ""])
def test_text_arrives_whole(scripted, text):
    scripted.script.say(text)
    response = respond(scripted)
    [message] = response["output"]
    assert (response["status"], message["status"], text_of(response)) == ("completed", "completed", text)


def test_the_prompt_and_the_usage_are_those_of_chat_completions(scripted):
    scripted.script.say("Hello")
    chat = [*user("One"), {"role": "assistant", "content": "Two"}, *user("Three")]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "One"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Two"}]},
        *user("Three"),
    ]
    fields = {"model": "any", "instructions": "Be brief. " * 20, "input": items}
    system = {"role": "system", "content": fields["instructions"]}
    expected = scripted.client.chat.completions.create(model="any", messages=[system, *chat]).usage
    usage = respond(scripted, **fields)["usage"]
    assert len(set(scripted.script.prompts)) == 1
    assert (usage["input_tokens"], usage["output_tokens"]) == (expected.prompt_tokens, expected.completion_tokens)
    assert usage["total_tokens"] == expected.total_tokens
    assert 0 < usage["input_tokens_details"]["cached_tokens"] < usage["input_tokens"]


def test_input_tokens_counts_what_a_response_is_charged(scripted):
    scripted.script.say("Hello")
    fields = {"input": "More", "instructions": "Be brief", "tools": [WEATHER]}
    fields["previous_response_id"] = create(scripted)["id"]
    counted = scripted.client.responses.input_tokens.count(**fields)
    assert counted.input_tokens == create(scripted, **fields)["usage"]["input_tokens"]


def test_sampling_and_logprobs_equal_those_of_chat_completions(server, letters):
    """This model drafts, so a step may hold several tokens."""
    fields = {"temperature": 0.01, "top_p": 0.9, "seed": 3, "logit_bias": letters, "top_logprobs": 2}
    [choice] = server.client.chat.completions.create(
        model="any", messages=user(), max_tokens=60, logprobs=True, **fields
    ).choices
    response = respond(server, max_output_tokens=60, include=LOGPROBS, **fields)
    [part] = response["output"][0]["content"]
    assert part["text"] == choice.message.content
    assert part["logprobs"] == choice.logprobs.model_dump()["content"]
    assert (response["temperature"], response["top_p"]) == (0.01, 0.9)


@pytest.mark.parametrize("text", ["Fine, 世界 <b>", "世界"])
def test_logprobs_spell_the_message_alone(scripted, text):
    scripted.script.say(f"<think>Hm, é\n</think>\n\n{text}\n" + call("get_weather", city="Oslo"))
    [part] = respond(scripted, include=LOGPROBS, tools=[WEATHER])["output"][1]["content"]
    assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode() == text


@pytest.mark.parametrize(
    "script, kind", [("a b c " * 9, "message"), ("<think>" + "a b c " * 9, "reasoning"), (None, "function_call")]
)
def test_an_answer_that_is_cut_short_is_incomplete(scripted, script, kind):
    scripted.script.say(script or call("get_weather", city="a b c " * 40))
    limit = 8 if script else 60
    response = respond(scripted, max_output_tokens=limit, tools=[WEATHER])
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert [(item["type"], item["status"]) for item in response["output"]] == [(kind, "incomplete")]
    assert response["usage"]["output_tokens"] == limit
    create(scripted, previous_response_id=response["id"], max_output_tokens=1)


def test_a_stop_string_ends_the_text(scripted):
    scripted.script.say("one, three, two")
    assert text_of(respond(scripted, stop=", two")) == "one, three"


def test_a_failure_ends_the_stream_and_is_stored(scripted):
    scripted.script.say("Let me see. " + call("get_weather", town="Oslo"))
    events = stream(scripted, tools=[WEATHER])
    response = replay(events)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert "forbids" in response["error"]["message"] and text_of(response) == "Let me see."
    assert scripted.client.responses.retrieve(response["id"]).status == "failed"
    assert "forbids" in refusal(scripted, tools=[WEATHER])["message"]


def test_a_thought_is_an_item_and_is_counted(scripted):
    scripted.script.say("<think>Let me see</think>")
    thought_only = respond(scripted)
    assert [item["type"] for item in thought_only["output"]] == ["reasoning", "message"]
    scripted.script.say("<think>Let me see</think>Yes, it is")
    response = respond(scripted)
    assert response["output"][0]["content"] == [{"type": "reasoning_text", "text": "Let me see"}]
    assert text_of(response) == "Yes, it is"
    closing = len(["</think>", "</s>"])
    expected = thought_only["usage"]["output_tokens"] - closing
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": expected}


def test_a_thought_is_the_summary_if_one_is_asked_for(scripted):
    scripted.script.say("<think>Let me see</think>Yes")
    thought = respond(scripted, reasoning={"summary": "auto"})["output"][0]
    assert (thought["summary"], thought["content"]) == ([{"type": "summary_text", "text": "Let me see"}], [])


@pytest.mark.parametrize(
    "fields, kept",
    [
        ({"store": False}, "content"),
        ({"store": False, "reasoning": {"summary": "auto"}}, "summary"),
        ({"store": False, "include": ENCRYPTED}, "encrypted_content"),
        ({}, "id"),
    ],
)
def test_a_thought_that_is_sent_back_reaches_the_template(scripted, fields, kept):
    scripted.script.say("<think>Größe?</think>Yes")
    thought, message = create(scripted, **fields)["output"]
    sent = {"type": "reasoning", "summary": [], kept: thought[kept]}
    response = create(scripted, input=[*user(), sent, message, *user("More")])
    assert "<s>assistant: <think>Größe?</think>Yes</s>" in scripted.script.prompts[1]
    assert response["input_transformations"] == []


def test_another_servers_encrypted_thought_is_reported_as_removed(scripted):
    scripted.script.say("Hello")
    foreign = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAAB"}
    [removal] = respond(scripted, input=[*user(), foreign])["input_transformations"]
    assert (removal["id"], removal["action"]) == ("rs_1", "removed")
    assert scripted.script.prompts[0] == "<s>user: Hi</s><s>assistant: "


def test_no_effort_turns_thinking_off(scripted):
    scripted.script.say("Hello")
    create(scripted, reasoning={"effort": "none"})
    assert scripted.script.prompts[0].endswith("<think></think>")


@pytest.mark.parametrize(
    "answer_format, wrong",
    [
        ({"type": "json_object"}, "Oslo"),
        ({"type": "json_schema", "name": "place", "strict": True, "schema": WEATHER["parameters"]}, '{"city": 1}'),
    ],
)
def test_a_format_binds_the_answer(scripted, answer_format, wrong):
    scripted.script.say(wrong)
    assert "forbids" in refusal(scripted, text={"format": answer_format})["message"]
    scripted.script.say('{"city": "Oslo"}')
    response = respond(scripted, text={"format": answer_format, "verbosity": "low"})
    assert (json.loads(text_of(response)), response["text"]["format"]) == ({"city": "Oslo"}, answer_format)


def test_truncation_drops_the_fewest_old_turns(server, plain):
    def chat(first):
        turns = [[*user(f"Q{number}"), {"role": "assistant", "content": "A" * 9}] for number in range(first, 100)]
        return [{"role": "system", "content": "Rules"}, *(message for turn in turns for message in turn), *user()]

    def count(items, **fields):
        return server.client.responses.input_tokens.count(input=items, **fields).input_tokens

    assert refusal(server, input=chat(0))["code"] == "context_length_exceeded"
    first = bisect_left(range(100), True, key=lambda first: count(chat(first)) <= plain.context_window_size - 5)
    longest = count(chat(first))
    assert create(server, input=chat(0), truncation="auto", max_output_tokens=5)["usage"]["input_tokens"] == longest
    assert count(chat(99), truncation="auto") == count(chat(99))
    assert refusal(server, input="A" * 99_999, truncation="auto")["code"] == "context_length_exceeded"


def test_what_cannot_change_the_answer_is_ignored(scripted):
    scripted.script.say("Hello")
    fields = {
        **{"user": "u", "safety_identifier": "s", "service_tier": "flex", "max_tool_calls": 3, "background": False},
        **{"prompt_cache_key": "k", "prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}},
        **{"stream_options": {"include_obfuscation": False}, "context_management": [], "conversation": None},
        **{"include": ["web_search_call.action.sources"], "metadata": {"topic": "greeting"}},
    }
    response = respond(scripted, **fields)
    assert (text_of(response), response["metadata"]) == ("Hello", {"topic": "greeting"})


def part(kind):
    return [{"type": "input_text", "text": "See"}, {"type": kind, "file_id": "file_1"}]


@pytest.mark.parametrize(
    "fields, param, named",
    [
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "instructions"),
        ({"context_management": [{"type": "compaction"}]}, "context_management", "truncation"),
        ({"moderation": {"model": "m"}}, "moderation", "not supported"),
        ({"messages": user()}, "messages", "not supported"),
        ({"input": user(part("input_image"))}, "input[0].content[1].image_url", "missing"),
        ({"input": user(part("input_file"))}, "input[0].content[1].type", "input_file"),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": part("input_image")}]},
            "input[0].output[1].image_url",
            "missing",
        ),
        ({"input": [*user(), {"type": "compaction", "encrypted_content": "x"}]}, "input[1].type", "compaction"),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "gorgon.1.?"}]},
            "input[0].encrypted_content",
            "damaged",
        ),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0].role", "tool"),
        ({"input": [{"role": "user"}]}, "input[0].content", "missing"),
        ({"input": [{"type": ["message"]}]}, "input[0].type", "string"),
        ({"input": ["Hi"]}, "input[0]", "object"),
        ({"input": user([{"type": "input_text", "text": ""}] * 128) * 128}, "input", "16384"),
        ({"input": []}, "input", "no message"),
        ({"input": None}, "input", "no message"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "text.format.schema", "missing"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(scripted, fields, param, named):
    scripted.script.say("Hello")
    error = refusal(scripted, **fields)
    assert error["param"] == param and named in error["message"]
    assert text_of(create(scripted)) == "Hello"
