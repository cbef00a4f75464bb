"""A format that is accepted never fails mid-answer, whichever allowed tokens the model picks."""

import json
import random
import re
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import regex
from huggingface_hub import snapshot_download

from gorgon import GorgonError
from gorgon.runtime.text import grammar, matcher
from gorgon.runtime.text.grammar import Grammars
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support.trees import PROMPT, drafted, random_tree

WORDS = r"(\w+\s*){1,200}"
AMBIGUOUS = "([a-z]+ ?){1,60}"


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder)


def walk(tokenizer, constraint, seed, steps):
    """Yields a random answer's tokens. It ends only where nothing else is allowed, or after `steps`."""
    generator = random.Random(seed)
    masks = np.zeros((1, -(-tokenizer.size // 32)), np.int32)
    for _ in range(steps):
        constraint.forced_tokens()
        constraint.fill_masks([0], [-1], masks)
        allowed = np.unpackbits(masks.view(np.uint8), bitorder="little")
        allowed[list(tokenizer.stop_ids)] = 0
        if not allowed.any():
            constraint.advance([min(tokenizer.stop_ids)])
            return
        token = int(generator.choice(np.flatnonzero(allowed)))
        constraint.advance([token])
        yield token


def answer(tokenizer, response_format, seed, steps):
    constraint = Grammars(tokenizer, tokenizer.size).compile(response_format)
    return b"".join(map(tokenizer.token_bytes, walk(tokenizer, constraint, seed, steps))).decode(errors="ignore")


def test_600_optional_properties_work(tokenizer):
    schema = {"properties": {f"p{n}": {"type": "boolean"} for n in range(600)}, "additionalProperties": False}
    schema["type"] = "object"
    answers = [
        json.loads(answer(tokenizer, {"type": "json_object", "schema": schema}, seed, 9999)) for seed in range(3)
    ]
    for each in answers:
        jsonschema.validate(each, schema)
    assert max(map(len, answers)) > 1


def test_ambiguous_words_work_or_are_refused_at_the_call(real_model, monkeypatch):
    tokenizer = Tokenizer(Path(snapshot_download(real_model, allow_patterns="*.json")))
    words = {"type": "regex", "regex": WORDS}
    assert regex.fullmatch(r"\w[\w\s]{200,}", answer(tokenizer, words, 0, 100))
    monkeypatch.setattr(matcher, "_STEP_FUEL", 50_000)  # as short as it is for a vocabulary of Qwen's size
    grammars = Grammars(tokenizer, tokenizer.size)
    with pytest.raises(GorgonError, match="cannot be enforced: it is too ambiguous"):
        grammars.compile(words)
    assert grammars.compile({"type": "regex", "regex": "[a-z]+( [a-z]+){0,199}"})


def random_pattern(generator, depth=0):
    if depth == 3:
        return generator.choice(["a", "[a-z]", r"\w", r"\s", ".", "[^e]", r"\d"])
    parts = [random_pattern(generator, depth + 1) for _ in range(generator.randint(1, 2))]
    repeat = generator.choice(["", "+", "*", "?", "{1,200}", "{2,30}"])
    return f"({generator.choice(['', '|']).join(parts)}){repeat}"


@pytest.mark.parametrize("seed", range(2))
def test_random_walks_through_random_patterns_never_fail(tokenizer, monkeypatch, caplog, seed):
    monkeypatch.setattr(matcher, "_STEP_FUEL", 2000)  # the tiny vocabulary needs far less than a real one
    generator = random.Random(seed)
    grammars = Grammars(tokenizer, tokenizer.size)
    for _ in range(15):
        pattern = random_pattern(generator)
        constraint = grammars.compile({"type": "regex", "regex": pattern, "strict": False})
        assert list(walk(tokenizer, constraint, seed, 40)), pattern
    assert "byte by byte" in caplog.text


@pytest.mark.parametrize(("limit", "value"), [("_STEP_FUEL", 300), ("_LEXER_STATES", 60)])
def test_an_answer_that_passes_a_limit_stays_valid_with_any_drafts(plain, monkeypatch, caplog, limit, value):
    monkeypatch.setattr(matcher, limit, value)
    pattern = f"{limit}{AMBIGUOUS}[0-9]"
    options = {"response_format": {"type": "regex", "regex": pattern, "strict": False}, "max_tokens": 60}
    options["logit_bias"] = dict.fromkeys([plain.tokenizer.encode_rendered(digit)[0] for digit in "0123456789"], -20)
    expected = plain.generate(PROMPT, **options)
    generator = random.Random(0)
    output = drafted(plain, lambda done: random_tree(expected.token_ids[done:], generator), **options)
    for each in (expected, output):
        assert len(each.token_ids) == 60
        assert re.fullmatch(f"{limit}[a-z ]+", each.text)
    assert "byte by byte" in caplog.text


def test_a_lexer_that_other_answers_have_filled_changes_no_answer(tokenizer, monkeypatch, caplog):
    response_format = {"type": "regex", "regex": "[ab]*a[ab]{12}", "strict": False}
    alone = [answer(tokenizer, response_format, seed, 40) for seed in range(12)]
    monkeypatch.setattr(matcher, "_LEXER_STATES", 400)
    grammars = Grammars(tokenizer, tokenizer.size)
    constraints = [grammars.compile(response_format) for _ in alone]
    first = constraints[0]._grammar.start
    together = [tokenizer.decode(walk(tokenizer, each, seed, 40)) for seed, each in enumerate(constraints)]
    assert together == alone
    assert constraints[0]._grammar.start is not first
    assert not caplog.text


def test_the_cache_keeps_the_latest_grammars_within_its_bounds(tokenizer, monkeypatch):
    compiled = []

    def compile_grammar(trie, text, probed):
        compiled.append(text)
        return matcher.CompiledGrammar(trie, text, probed)

    def is_cached(pattern):
        count = len(compiled)
        grammars.compile({"type": "regex", "regex": pattern})
        return len(compiled) == count

    monkeypatch.setattr(grammar, "CompiledGrammar", compile_grammar)
    monkeypatch.setattr(grammar, "_CACHED_CHARACTERS", 5000)
    grammars = Grammars(tokenizer, tokenizer.size)
    assert not is_cached("kept")
    for number in range(20):
        assert not is_cached(str(number))
        assert is_cached("kept")
    assert [is_cached(pattern) for pattern in ("19", "0")] == [True, False]
    assert [is_cached(pattern) for pattern in ("a" * 5000, "a" * 5000, "kept")] == [False, True, False]


def test_the_engine_is_strict_unless_told_otherwise(plain):
    schema = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 1, "maxItems": 1}
    with pytest.raises(GorgonError, match="uniqueItems"):
        plain.generate(PROMPT, response_format={"type": "json_object", "schema": schema})
    for lenient in ({"schema": schema, "strict": False}, {"json_schema": {"schema": schema, "strict": False}}):
        output = plain.generate(PROMPT, response_format={"type": "json_schema", **lenient})
        jsonschema.validate(json.loads(output.text), schema)
