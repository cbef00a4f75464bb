"""Whatever is drafted, the tokens are those of plain decoding."""

import random
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from gorgon import Engine
from tests.support import tiny
from tests.support.trees import PROMPT, chain, dictating, drafted, random_tree, wrong

LENGTH = 110
SETTINGS = {
    "greedy": {},
    "seeded": {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01, "seed": 7},
    "penalised": {
        "temperature": 0.7,
        "seed": 3,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.3,
    },
}


@pytest.fixture(scope="module", params=["f32", "q8", "q4"])
def engine(request, tiny_folder):
    with Engine(tiny_folder, request.param, "off") as engine:
        yield engine


@pytest.mark.parametrize("setting", SETTINGS)
def test_perfect_wrong_and_partly_right_drafts(engine, setting):
    options = {**SETTINGS[setting], "max_tokens": LENGTH, "ignore_eos": True, "logprobs": 2}
    plain, generator = engine.generate(PROMPT, **options), random.Random(0)
    truth = plain.token_ids
    perfect = drafted(engine, lambda done: chain(truth[done : done + 7]), **options)
    useless = drafted(
        engine, lambda done: chain([wrong(truth[done], generator), *truth[done + 1 : done + 4]]), **options
    )
    partly = drafted(engine, lambda done: random_tree(truth[done:], generator), **options)
    for output in (perfect, useless, partly):
        assert (output.token_ids, output.text, output.logprobs) == (truth, plain.text, plain.logprobs)
    assert perfect.steps == 14 < partly.steps < 0.7 * LENGTH
    assert useless.steps == plain.steps == LENGTH - 1


def test_plain_decoding_runs_none_of_the_planner(plain):
    library = plain.internals.library
    with mock.patch.object(library, "call", wraps=library.call) as call:
        plain.generate(PROMPT, max_tokens=3, ignore_eos=True)
    assert [each.args[0] for each in call.call_args_list] == ["plant", "choose", "verify", "accept", "commit"] * 3


def test_nothing_follows_an_eos_inside_an_accepted_run(plain):
    for seed in range(100):
        options = {"temperature": 1.0, "seed": seed, "logit_bias": {tiny.EOS: 4.0}, "max_tokens": 12}
        truth = plain.generate(PROMPT, ignore_eos=True, **options).token_ids
        if tiny.EOS in truth and truth.index(tiny.EOS) == 2:
            break
    output = drafted(plain, lambda done: chain(truth[done : done + 4]), **options)
    assert (output.token_ids, output.finish_reason, output.steps) == (truth[:3], "stop", 1)
    assert output.token_ids[-1] == tiny.EOS


@pytest.mark.parametrize(("max_tokens", "reason", "count"), [(3, "length", 3), (9, "stop", 5)])
def test_the_earlier_of_a_stop_string_and_the_length_limit_wins(plain, max_tokens, reason, count):
    letters = {plain.tokenizer.encode(letter)[0]: 50 for letter in "abcdefghijklmnop"}
    options = {"logit_bias": letters, "presence_penalty": 20}
    truth = plain.generate(PROMPT, max_tokens=12, **options)
    hints = lambda done: chain(truth.token_ids[done:])  # noqa: E731
    output = drafted(plain, hints, max_tokens=max_tokens, stop=truth.text[3:5], **options)
    assert (output.text, output.finish_reason, output.steps) == (truth.text[:3], reason, 1)
    assert output.token_ids == truth.token_ids[:count]


def test_a_draft_shrinks_at_the_end_of_the_context(tiny_folder, plain):
    truth = plain.generate(PROMPT, max_tokens=9, ignore_eos=True).token_ids
    with Engine(tiny_folder, "f32", "off", context_window_size=len(PROMPT) + 3) as engine:
        output = drafted(engine, lambda done: chain(truth[done : done + 5]), ignore_eos=True)
    assert (output.token_ids, output.finish_reason, output.steps) == (truth[:3], "length", 1)


@pytest.mark.parametrize("draft_rows", [None, 6])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "seed": 1}])
def test_lookup(tiny_folder, plain, draft_rows, sampling):
    options = {"logit_bias": dict.fromkeys((5, 6, 7), 30), "max_tokens": LENGTH, **sampling}
    prompts = [PROMPT, tiny.prompt(9, 1), tiny.prompt(290, 2)]
    with Engine(tiny_folder, "f32", "lookup", draft_rows=draft_rows) as engine:
        outputs = engine.generate_many(prompts, **options)
    assert [out.token_ids for out in outputs] == [out.token_ids for out in plain.generate_many(prompts, **options)]
    assert all(out.steps < LENGTH - 1 and "lookup" in out.sources for out in outputs)


def test_sampled_drafts_follow_the_target_distribution(plain, tiny_model):
    """The second and third tokens come through a tree. Their joint law is compared with that of transformers."""
    allowed, prompt, draws = [5, 6, 7], tiny.prompt(4), 1500
    tree = [(5, 0), (6, 0), (7, 1), (5, 2)]

    def chances(tokens):
        weights = np.exp(tiny.reference_logits(tiny_model, prompt + tokens)[-1, allowed] / 2.0)
        return dict(zip(allowed, weights / weights.sum(), strict=True))

    expected = {
        (a, b, c): draws * p * q * r
        for a, p in chances([]).items()
        for b, q in chances([a]).items()
        for c, r in chances([a, b]).items()
    }
    with dictating(plain, lambda job: tree):
        options = {"max_tokens": 4, "temperature": 2.0, "seed": 0, "logit_bias": dict.fromkeys(allowed, 100)}
        outputs = plain.generate_many([prompt] * draws, **options)
    seen = Counter(tuple(output.token_ids[:3]) for output in outputs)
    assert sum(output.steps < 3 for output in outputs) > draws / 3
    assert sum((seen[path] - count) ** 2 / count for path, count in expected.items()) < 54  # p = 0.001 at 26 degrees


def test_typical_acceptance_takes_more_drafts(plain):
    options = {"temperature": 3.0, "seed": 0, "max_tokens": 60, "logit_bias": dict.fromkeys((5, 6, 7), 100)}
    exact, typical = (
        drafted(plain, lambda _: chain([5] * 4), acceptance=rule, **options) for rule in ("exact", "typical")
    )
    assert typical.steps < exact.steps / 1.5
