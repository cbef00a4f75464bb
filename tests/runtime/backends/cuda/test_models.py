"""Whole models on a GPU: against transformers, and under speculation against plain decoding."""

import random

import numpy as np
import pytest

from gorgon import Engine
from tests.support import tiny
from tests.support.cuda import models, reference
from tests.support.trees import dictating

SAMPLED = {"temperature": 1.0, "seed": 3}
LENGTHS = (1, 7, 13, 25, 40, 150)  # one for each tiling of the matmul, and more than a page
NAMES = [*models.SMALL, *models.EVERY_FAMILY, *models.WIDE]


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def made(gpu, name):
    return gpu(name)


def load(made, speculation="off", **options):
    return Engine(
        made.bundle, speculation=speculation, context_window_size=_context(made), max_memory=2 * 10**9, **options
    )


def _context(made):
    return min(getattr(made.reference.config.get_text_config(), "max_position_embeddings", 512), 4096)


def test_logits_match_transformers(made, name):
    tokens = tiny.prompt(600 if name in models.WIDE else 300)
    expected = reference.logits(made.reference, tokens)
    with load(made) as engine:
        assert engine.device == "cuda"
        # A near-tie in a small model's router changes a row's experts, and that row entirely.
        routed = name not in models.WIDE and any(recipe.experts for recipe in engine.manifest.recipes)
        for length in (*LENGTHS, len(tokens)):
            errors, sizes = (
                np.linalg.norm(x, axis=1)
                for x in (engine.logits(tokens[:length]) - expected[:length], expected[:length])
            )
            error = np.median(errors / sizes) if routed else np.linalg.norm(errors) / np.linalg.norm(sizes)
            assert error < 1e-2, length
    print(f"{name}: relative L2 {error:.1e}")


@pytest.mark.parametrize("name", ["dense", *models.WIDE])
def test_a_long_prompt_in_whole_chunks(made):
    """Only without logits do a step's rows reach the tallest tiles."""
    tokens = tiny.prompt(min(2300, _context(made) - 12))
    with load(made) as engine:
        answer = engine.generate(tokens, max_tokens=3, ignore_eos=True, logprobs=0)
    expected = reference.logits(made.reference, tokens + answer.token_ids)[len(tokens) - 1 : -1, : tiny.TOKENS]
    expected = expected - np.log(np.exp(expected).sum(1, keepdims=True))
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], expected.max(1), atol=0.02)


def random_tree(generator, following):
    """The true tokens for a while, among wrong branches. Parents come before their children."""
    hints, depths, true = [], [0], 0
    for token in following[: generator.randint(0, 6)]:
        for _ in range(generator.randint(0, 3)):
            parent = generator.randrange(len(depths))
            if (wrong := generator.randrange(2, tiny.TOKENS)) not in following and depths[parent] < 8:
                hints.append((wrong, parent))
                depths.append(depths[parent] + 1)
        hints.append((token, true))
        depths.append(depths[true] + 1)
        true = len(hints)
    return hints


def test_trees_give_the_tokens_of_plain_decoding(made):
    prompt, generator, options = tiny.prompt(55, 1), random.Random(0), {"max_tokens": 24, "ignore_eos": True, **SAMPLED}
    with load(made) as engine:
        plain = engine.generate(prompt, **options)
        with dictating(engine, lambda job: random_tree(generator, plain.token_ids[len(job.tokens) - len(prompt) :])):
            drafted = engine.generate(prompt, **options)
        assert 0 < engine.statistics().accepted_tokens < engine.statistics().drafted_tokens
    reference.assert_equal_but_for_near_ties(made.reference, prompt, plain.token_ids, drafted.token_ids, **SAMPLED)


@pytest.mark.parametrize("name", ["dense", "moe", "hybrid", "wide-dense", "wide-moe", "wide-hybrid"])
def test_a_batch_that_shares_prefixes(made):
    opening = tiny.prompt(70, 2)
    prompts = [opening + tiny.prompt(length, length) * 2 for length in range(1, 11)] + [[5]]
    with load(made, "lookup", draft_rows=4) as engine:
        answers = engine.generate_many(prompts, max_tokens=5, ignore_eos=True, **SAMPLED)
    assert any(answer.cached_tokens for answer in answers)
    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        gaps = reference.shortfalls(made.reference, prompt, answer.token_ids, 1.0, SAMPLED["seed"] + index)
        assert gaps.max() < reference.NEAR_TIE


@pytest.mark.parametrize(("name", "speculation", "heat"), [("dense", "eagle3", 2.5), ("q4", "model", 0.0)])
def test_drafters_gain_tokens_and_change_none(made, speculation, heat):
    """A drafter shares the target's noise, so in great heat even a random one is often right."""
    prompt, options = tiny.prompt(60, 4), {"max_tokens": 14, "ignore_eos": True, "temperature": heat, "seed": 7}
    with load(made) as engine:
        plain = engine.generate(prompt, **options)
    with load(made, speculation, draft_rows=6) as engine:
        drafted = engine.generate(prompt, **options)
    assert drafted.steps < plain.steps - 2
    reference.assert_equal_but_for_near_ties(made.reference, prompt, plain.token_ids, drafted.token_ids, heat, 7)


@pytest.mark.parametrize("name", ["bf16"])
def test_the_overflowing_model_does_overflow_float16(made):
    seen = []
    hook = made.reference.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    reference.logits(made.reference, tiny.prompt(30))
    hook.remove()
    assert seen[0].abs().max() > 10 * 65504
