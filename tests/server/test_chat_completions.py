"""The official client's Chat Completions against a scripted model."""

import json

import openai
import pytest

from tests.protocol.scripted import tool
from tests.support.scripted_server import call
from tests.support.server import TINY_FLAGS, serving, user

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


@pytest.mark.parametrize(
    "fields",
    [
        {"verbosity": "low", "prompt_cache_options": {"mode": "implicit"}, "keep_alive": "5m", "n_keep": 4},
        {"dry_multiplier": 0, "dry_base": 1.75, "xtc_probability": 0.0, "xtc_threshold": 0.1, "top_n_sigma": -1},
        {"n_probs": 0, "logit_bias": [], "reasoning": {}, "suffix": "", "add_generation_prompt": True},
        {"n_predict": 9},
        {"n_predict": -1},
        {"n_predict": 9, "max_tokens": 20},
        {"repeat_penalty": 1, "repetition_penalty": 1},
    ],
    ids=str,
)
def test_neutral_and_cosmetic_fields_leave_the_answer_alone(server, fields):
    usual = {"max_tokens": 9, "seed": 1}
    assert create(server, extra_body=usual | fields) == create(server, **usual)


def test_logit_bias_as_pairs(server, plain):
    a, b = plain.tokenizer.encode("ab")
    assert create(server, max_tokens=3, extra_body={"logit_bias": [[a, 100]]}).message.content == "aaa"
    greedy = {"max_tokens": 1, "temperature": 0}
    [best] = plain.generate(user(), **greedy).token_ids
    banned = create(server, **greedy, logprobs=True, extra_body={"logit_bias": [[best, False], [b, 0]]})
    assert banned == create(server, **greedy, logprobs=True, logit_bias={best: -100})
    assert banned != create(server, **greedy, logprobs=True)


def test_n_probs_asks_for_logprobs(server):
    usual = {"max_tokens": 3, "seed": 1}
    assert create(server, **usual, extra_body={"n_probs": 2}) == create(server, **usual, logprobs=True, top_logprobs=2)
    given, expected = (
        server.http.post("/v1/completions", json={"prompt": "Hi", **usual, name: 2}).json()["choices"]
        for name in ("n_probs", "logprobs")
    )
    assert given == expected and given[0]["logprobs"]["tokens"]


@pytest.mark.parametrize(
    ("off", "on"),
    [
        ({"enable_thinking": False}, {"enable_thinking": True}),
        ({"reasoning": {"enabled": False}}, {"reasoning": {"enabled": True, "max_tokens": 100}}),
        ({"reasoning": {"effort": "none"}}, {"reasoning": {"effort": "high"}}),
        ({"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}}),
        ({"think": False}, {"think": "low"}),
    ],
    ids=str,
)
def test_each_servers_switch_for_thinking_reaches_the_template(scripted, off, on):
    scripted.script.say("Yes")
    create(scripted, extra_body=off)
    create(scripted, extra_body=on)
    assert [prompt.endswith("<think></think>") for prompt in scripted.script.prompts] == [True, False]


def test_an_excluded_thought_is_not_sent(scripted):
    scripted.script.say("<think>Hm</think>Yes")
    message = create(scripted, extra_body={"reasoning": {"exclude": True}}).message
    assert message.to_dict() == {"role": "assistant", "content": "Yes"}


def test_functions_are_called_and_answered_in_their_own_shape(scripted):
    scripted.script.say(call("get_weather", city="Oslo"), call("get_weather", city="Oslo"), "Cold")
    fields = {"model": "any", "functions": [WEATHER["function"]]}
    completions = scripted.client.chat.completions
    [choice] = completions.create(**fields, messages=user(), function_call={"name": "get_weather"}).choices
    made = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    assert (choice.finish_reason, choice.message.function_call.to_dict()) == ("function_call", made)
    assert choice.message.tool_calls is None
    with completions.stream(**fields, messages=user()) as stream:
        assert stream.get_final_completion().choices[0].message.function_call.to_dict() == made
    result = {"role": "function", "name": "get_weather", "content": "-3"}
    [answer] = completions.create(**fields, messages=[*user(), choice.message, result]).choices
    assert answer.message.content == "Cold"
    assert f"{call('get_weather', city='Oslo')}</s><s>tool: -3</s>" in scripted.script.prompts[-1]


def test_allowed_tools_narrow_the_calls_and_not_the_prompt(scripted):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "get_time"}}]}
    fields = {"tools": [WEATHER, tool("get_time")], "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    scripted.script.say(call("get_time"), "Words", call("get_weather", city="Oslo"), "Words")
    assert create(scripted, **fields).message.tool_calls[0].function.name == "get_time"
    assert create(scripted, **fields).message.content == "Words"
    assert "get_weather" in scripted.script.prompts[0]
    with pytest.raises(openai.BadRequestError, match="forbids"):
        create(scripted, **fields)
    allowed["mode"] = "required"
    with pytest.raises(openai.BadRequestError, match="forbids"):
        create(scripted, **fields)


def test_a_partial_answer_is_continued(scripted):
    scripted.script.say(" Paris.")
    messages = [*user(), {"role": "assistant", "content": "It is"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    answer = scripted.client.chat.completions.create(model="any", messages=messages, extra_body=fields)
    assert answer.choices[0].message.content == " Paris."
    assert scripted.script.prompts[0].endswith("<s>assistant: It is")


def test_only_a_server_that_limits_formats_refuses_one_for_its_size(server, plain, tiny_folder):
    rules = range(1200)
    grammar = "root ::= " + " | ".join(f"r{number}" for number in rules)
    grammar += "".join(f'\nr{number} ::= "word {number}"' for number in rules)
    with pytest.raises(openai.BadRequestError, match=r"more than 1,000 rules.*--no-format-limits"):
        create(server, extra_body={"grammar": grammar})
    assert plain.chat.completions.create(messages=user(), grammar=grammar).choices[0].message.content[:5] == "word "
    with serving(tiny_folder, *TINY_FLAGS, "--no-format-limits") as unlimited:
        assert create(unlimited, extra_body={"grammar": grammar}).message.content.startswith("word ")
