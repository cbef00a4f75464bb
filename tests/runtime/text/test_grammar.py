"""Structured output is valid, and the same with drafts as without."""

import json
import random
import re
import shutil

import jsonschema
import pytest

from gorgon import Engine, GorgonError
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.trees import PROMPT, drafted, random_tree

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "colour": {"enum": ["red", "green", "blue"]},
        "sizes": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 4},
    },
    "required": ["name", "colour", "sizes"],
    "additionalProperties": False,
}
BY_SCHEMA = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
PATTERN = r"[a-f]{20}-é?[0-9]{5,9}"
FORMATS = {
    "schema": (BY_SCHEMA, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "schema as text": (
        {"type": "json_object", "schema": json.dumps(SCHEMA)},
        lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None,
    ),
    "regex": ({"type": "regex", "regex": PATTERN}, lambda text: re.fullmatch(PATTERN, text)),
    "gbnf": (
        {"type": "grammar", "grammar": 'root ::= item item item item\nitem ::= "(" [x-z]{4} ")"'},
        lambda text: re.fullmatch(r"(\([x-z]{4}\)){4}", text),
    ),
    "lark": (
        {"type": "grammar", "grammar": 'start: "<" WORD (";" WORD)~3 ">"\nWORD: /[a-c]{5}/'},
        lambda text: re.fullmatch(r"<[a-c]{5}(;[a-c]{5}){3}>", text),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_answers_follow_the_format_with_any_drafts(plain, name, seed):
    response_format, valid = FORMATS[name]
    options = {"response_format": response_format, "temperature": seed * 0.6, "seed": seed, "logprobs": 1}
    expected, generator = plain.generate(PROMPT, **options), random.Random(seed)
    assert expected.finish_reason == "stop"
    assert valid(expected.text)
    output = drafted(plain, lambda done: random_tree(expected.token_ids[done:], generator), **options)
    assert (output.token_ids, output.logprobs) == (expected.token_ids, expected.logprobs)
    assert output.steps < expected.steps


@pytest.mark.parametrize(
    ("opening", "bound"),
    [("{{ 'off' if enable_thinking is false else '<think>\n' }}", "off"), ("<think>\n\n", "<think>\n\n</think>\n\n")],
)
def test_a_format_does_not_start_inside_a_thought(plain, tiny_folder, tmp_path, monkeypatch, opening, bound):
    shutil.copy(tiny_folder / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(opening)
    monkeypatch.setattr(plain, "tokenizer", Tokenizer(tmp_path))
    for response_format, prompt in ((BY_SCHEMA, bound), ({"type": "text"}, "<think>\n"), (None, "<think>\n")):
        job = plain.prepare([{"role": "user", "content": "Hi"}], print, {"response_format": response_format})
        assert plain.tokenizer.decode(job.tokens) == prompt


def test_forced_tokens_are_drafted(tiny_folder, plain):
    with Engine(tiny_folder, "f32", "lookup", draft_rows=16) as engine:
        output = engine.generate(PROMPT, response_format=BY_SCHEMA)
    assert output.token_ids == plain.generate(PROMPT, response_format=BY_SCHEMA).token_ids
    assert output.sources.count("hint") > 25


def test_a_grammar_that_cannot_step_back_runs_without_drafts(plain):
    grammar = {"type": "grammar", "grammar": 'start: word "!"\nword[max_tokens=9]: /[a-z]+/'}
    expected = plain.generate(PROMPT, response_format=grammar, max_tokens=30)
    hints = lambda done: [(expected.token_ids[done], 0)]  # noqa: E731
    assert drafted(plain, hints, response_format=grammar, max_tokens=30).token_ids == expected.token_ids


def test_free_and_constrained_requests_share_a_batch(plain):
    settings = [{"response_format": BY_SCHEMA}, {"max_tokens": 40}, {"response_format": FORMATS["regex"][0]}]
    prompts = [tiny.prompt(length) for length in (5, 70, 300)]
    alone = [plain.generate(prompt, **options).token_ids for prompt, options in zip(prompts, settings, strict=True)]
    streams = [plain.stream(prompt, **options) for prompt, options in zip(prompts, settings, strict=True)]
    firsts = [next(stream) for stream in streams]
    together = [
        [t for delta in (first, *rest) for t in delta.token_ids] for first, rest in zip(firsts, streams, strict=True)
    ]
    assert together == alone


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ("json", "whose type is one of"),
        ({"type": ["regex"]}, "whose type is one of"),
        ({"type": "json_schema"}, "needs"),
        ({"type": "json_schema", "json_schema": SCHEMA}, "needs"),
        ({"type": "json_object", "json_schema": json.dumps(SCHEMA)}, "needs"),
        ({"type": "json_schema", "json_schema": {"schema": [1]}}, "not a JSON object"),
        ({"type": "json_object", "schema": "{"}, "not valid"),
        ({"type": "json_schema", "json_schema": {"schema": {"type": "tree"}}}, "tree"),
        (
            {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "minimum": 3, "maximum": 2}}},
            "nsatisf",
        ),
        ({"type": "regex", "regex": "(a"}, "cannot be enforced"),
        ({"type": "regex"}, "needs a string"),
        ({"type": "grammar", "grammar": "start: missing"}, "missing"),
    ],
)
def test_bad_formats_are_refused_in_one_line(plain, response_format, cause):
    with pytest.raises(GorgonError, match=cause) as error:
        plain.generate(PROMPT, response_format=response_format)
    assert "\n" not in str(error.value)
    assert plain.generate(PROMPT, max_tokens=1).token_ids


def test_a_real_model_writes_json_while_it_speculates(real_model):
    chat = [{"role": "user", "content": "Describe a cat as JSON with its name, colour and age."}]
    with Engine(real_model) as engine, Engine(real_model, speculation="off") as plain:
        for response_format in ({"type": "json_object", "schema": {"type": "object", "maxProperties": 3}}, BY_SCHEMA):
            output, expected = (
                e.generate(chat, response_format=response_format, max_tokens=90) for e in (engine, plain)
            )
            assert isinstance(json.loads(output.text), dict)
            assert output.token_ids == expected.token_ids
            assert output.steps < expected.steps
