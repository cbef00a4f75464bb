"""gorgon_request, read with the types of OpenAI's client."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.runtime.native.binding import NativeError
from tests.runtime.native.support import text

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'é "\\/\b\f\n\r\t\0 😀'}]
SAMPLING = {"temperature": 1.5, "top_k": 90, "top_p": 0.97, "min_p": 1e-3, "repetition_penalty": 1.1, "max_tokens": 60}
SAMPLING |= {"presence_penalty": 0.25, "frequency_penalty": -0.125, "logit_bias": {"70": 3.5}, "ignore_eos": True}


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_chat_completion_holds_the_engines_answers(session, plain, ensure_ascii):
    body = {"model": "any", "messages": MESSAGES, "n": 3, "seed": -2, **SAMPLING}
    [sent] = session.request(json.dumps(body, ensure_ascii=ensure_ascii, indent="\t"))
    response = ChatCompletion.model_validate_json(sent, strict=True)
    expected = plain.generate_many([MESSAGES] * 3, seed=-2, **SAMPLING)
    choices = [(choice.index, choice.message.content, choice.finish_reason) for choice in response.choices]
    assert choices == [(index, output.text, "length") for index, output in enumerate(expected)]
    usage, prompt_tokens = response.usage, expected[0].prompt_tokens
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (
        prompt_tokens,
        180,
        prompt_tokens + 180,
    )
    assert (response.model, session.statistics.generated_tokens) == ("tiny", 180)


def test_a_streamed_chat_joins_up_and_ends_with_its_usage(session, plain):
    body = {"messages": MESSAGES, "n": 2, "seed": 5, **SAMPLING}
    session.request({**body, "seed": 50})  # the same answers would then be drafted whole
    sent = session.request({**body, "stream": True, "stream_options": {"include_usage": True}})
    *chunks, last = [ChatCompletionChunk.model_validate_json(chunk, strict=True) for chunk in sent]
    assert len({chunk.id for chunk in (*chunks, last)}) == 1
    for index, output in enumerate(plain.generate_many([MESSAGES] * 2, seed=5, **SAMPLING)):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert len(parts) > 10
        assert "".join(part.delta.content or "" for part in parts) == output.text
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 120)
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


@pytest.mark.parametrize("prompt", ["abc", [9, 260, 70], ["abc", [9, 70]]])
def test_completions_take_text_ids_or_a_list_of_either(session, plain, prompt):
    prompts = prompt if prompt == ["abc", [9, 70]] else [prompt]
    expected = [plain.generate(each, seed=1, **SAMPLING).text for each in prompts]
    body = {"prompt": prompt, "seed": 1, **SAMPLING}
    response = Completion.model_validate_json(session.request(body)[0], strict=True)
    assert [choice.text for choice in response.choices] == expected
    chunks = session.request({**body, "stream": True})
    assert Completion.model_validate_json(chunks[-1]).choices[0].finish_reason == "length"
    parts = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert ["".join(p["text"] for p in parts if p["index"] == index) for index in range(len(prompts))] == expected


def test_parts_nulls_aliases_and_neutral_values_change_nothing(session, plain):
    parts = [{"type": "text", "text": piece} for piece in ("", "Name", "", "one bird")]
    messages = [{**MESSAGES[0], "role": "developer"}, {"role": "user", "content": parts, "tool_calls": None}]
    neutral = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "logprobs": False, "user": "x"}
    neutral["reasoning_format"] = "none"
    nulls = dict.fromkeys(("temperature", "stop", "stream", "n", "grammar"))
    [sent] = session.request({"messages": messages, "max_completion_tokens": 20, "seed": 2**70 + 3, **neutral, **nulls})
    joined = [MESSAGES[0], {"role": "user", "content": "Name\none bird"}]
    expected = plain.generate(joined, max_tokens=20, seed=3, temperature=1)
    assert ChatCompletion.model_validate_json(sent).choices[0].message.content == expected.text


def test_a_stop_string_ends_a_completion(session, plain):
    options = {"seed": 1, "max_tokens": 99, "temperature": 3, "stop": "cab"}
    options["logit_bias"] = dict.fromkeys(plain.tokenizer.encode("abc"), 50)
    [choice] = Completion.model_validate_json(session.request({"prompt": "a", **options})[0]).choices
    assert (choice.text, choice.finish_reason) == (plain.generate("a", **options).text, "stop")


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    else:
        assert found == (pytest.approx(expected, abs=1e-8) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("rivals", [0, 3])
@pytest.mark.parametrize("ending", ["length", "end token", "stop string"])
@pytest.mark.parametrize("is_chat", [True, False])
def test_logprobs_are_the_servers(runtime, drafting_bundle, plain, is_chat, ending, rivals):
    biases = {str(token): 40 if ending == "stop string" else 9 for token in plain.tokenizer.encode("abé")}
    body = {"seed": 3, "temperature": 2.5, "max_tokens": 80, "logit_bias": biases, "ignore_eos": ending != "end token"}
    body |= (
        {"stop": ["ab", "ba", "bb"]}
        if ending == "stop string"
        else {"logit_bias": {**biases, "1": 7 * (ending == "end token")}}
    )
    if is_chat:
        body |= {"messages": MESSAGES, "logprobs": True, "top_logprobs": rivals}
    else:
        body |= {"prompt": "abc", "logprobs": rivals}
    [expected] = (plain.chat.completions if is_chat else plain.completions).create(**body).model_dump()["choices"]
    assert expected["finish_reason"] == ("length" if ending == "length" else "stop")
    with runtime.open(drafting_bundle, "drafter") as model, model.session() as session:
        [whole], chunks = session.request(body), session.request({**body, "stream": True})
    (ChatCompletion if is_chat else Completion).model_validate_json(whole, strict=True)
    logprobs = json.loads(whole)["choices"][0]["logprobs"]
    parts = [json.loads(chunk)["choices"][0]["logprobs"] for chunk in chunks]
    assert len(logprobs) == (1 if is_chat else 4)
    for name, values in logprobs.items():
        assert values
        assert_close(values, expected["logprobs"][name])
        assert [value for part in parts if part for value in part[name]] == values


def test_the_callback_cancels_a_stream(session):
    assert len(session.request({"messages": MESSAGES, "stream": True, "n": 2, **SAMPLING}, most=3)) == 3
    assert session.statistics.generated_tokens < 60


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("", "not JSON"),
        ('{"prompt": "a",}', "near byte 15"),
        ('{"prompt": "a", "n": 01}', "not JSON"),
        (b'{"prompt": "\xed\xa0\x80"}', "UTF-8"),
        ("[" * 10000, "not JSON"),
        ([], "JSON object"),
        ({}, "either messages or prompt"),
        ({"prompt": "a", "messages": MESSAGES}, "either messages or prompt"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, r"messages\[0\] has no role"),
        ({"messages": [MESSAGES[0], {"role": "user", "content": [{"type": "image_url"}]}]}, r"messages\[1\]"),
        ({"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools is not supported"),
        ({"messages": MESSAGES, "response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"messages": MESSAGES, "top_logprobs": 2}, "logprobs set to true"),
        ({"prompt": "a", "logprobs": 21}, "logprobs is 21"),
        ({"prompt": "a", "seed\0": 1}, "not supported"),
        ({"prompt": "a", "temprature": 1}, "temprature"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature"),
        ({"prompt": "a", "temperature": "1"}, "temperature"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "max_tokens": 1.5}, "max_tokens"),
        ({"prompt": "a", "stream": 1}, "stream"),
        ({"prompt": "a", "stop": [1]}, "stop"),
        ({"prompt": "a", "logit_bias": {"x": 1}}, "logit_bias"),
        ({"prompt": ["a", "b"], "n": 33}, "n, times the prompts"),
        ({"prompt": [5, 267]}, "token id"),
        ({"prompt": [5, "a"]}, "prompt"),
        ({"prompt": []}, "empty"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests_are_named(session, body, error):
    with pytest.raises(NativeError, match=f"ARGUMENT: .*{error}"):
        session.request(body)


def test_every_prompt_is_checked_before_the_first_is_answered(session):
    with pytest.raises(NativeError, match="CONTEXT: the prompt has 600 tokens"):
        session.request({"prompt": ["a", text(600)], "stream": True}, most=1)
