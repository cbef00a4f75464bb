"""Whole models on a GPU: against transformers, and under speculation against plain decoding."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from gorgon import Engine
from gorgon.formats.manifest import Manifest
from gorgon.formats.weights import WEIGHT_FORMATS
from tests.support import tiny, vision
from tests.support.cuda import models, reference
from tests.support.drafters.reference import Weights
from tests.support.drafters.watching import blocks_of, watch
from tests.support.families.case import seeing_cases
from tests.support.numerics import row_errors
from tests.support.packed_weights import decode_weights
from tests.support.routing import clearly_routed_prompt, routing_margins
from tests.support.threads import one_thread  # noqa: F401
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


def test_logits_match_transformers_in_every_row(made, name):
    model = made.reference.to(reference.DEVICE)
    tokens = clearly_routed_prompt(model, 600 if name in models.WIDE else 300, reference.ROUTING_MARGIN)
    margins = routing_margins(model, tokens)
    assert (margins >= reference.ROUTING_MARGIN).all()
    expected = reference.logits(model, tokens)
    with load(made) as engine:
        assert engine.device == "cuda"
        assert len(margins) == sum(recipe.name.endswith("router") for recipe in engine.manifest.recipes)
        for length in (*LENGTHS, len(tokens)):
            logits = engine.logits(tokens[:length])
            reference.assert_logits_close(logits, expected[:length])
    print(f"{name}: the worst row's relative L2 is {row_errors(logits, expected).max():.1e}")


@pytest.mark.parametrize("name", [f"family-{case.name}" for case in seeing_cases()])
def test_logits_with_images_match_transformers(made):
    with load(made) as engine:
        assert engine.device == "cuda"
        for content in (vision.ONE_IMAGE, vision.TWO_IMAGES):
            _, expected = vision.reference_logits(made.reference.cpu(), made.checkpoint, content)
            errors = row_errors(engine.logits(vision.chat(content)), expected)
            # With experts only the median counts, since rounding sends a few of an image's rows to other ones.
            assert np.quantile(errors, 0.5 if "moe" in made.reference.config.model_type else 1) < reference.ROW_ERROR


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
    hints = []
    depths = [0]
    true = 0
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
    prompt = tiny.prompt(55, 1)
    generator = random.Random(0)
    options = {"max_tokens": 24, "ignore_eos": True, "logprobs": 2, **SAMPLED}
    with load(made) as engine:
        plain = engine.generate(prompt, **options)
        with dictating(engine, lambda job: random_tree(generator, plain.token_ids[len(job.tokens) - len(prompt) :])):
            drafted = engine.generate(prompt, **options)
        assert 0 < engine.statistics().accepted_tokens < engine.statistics().drafted_tokens
    assert drafted.logprobs == plain.logprobs
    vocabulary = min(engine.tokenizer.size, engine.manifest.vocabulary)
    gaps = reference.shortfalls(made.reference, prompt, plain.token_ids, vocabulary=vocabulary, **SAMPLED)
    # Where a router nearly ties, rounding may give a row other experts.
    margins = routing_margins(made.reference, prompt + plain.token_ids)[:, len(prompt) - 1 : -1]
    assert gaps[(margins >= reference.ROUTING_MARGIN).all(axis=0)].max() < reference.NEAR_TIE


@pytest.mark.parametrize("name", ["dense", "moe", "hybrid", "wide-dense", "wide-moe", "wide-hybrid"])
def test_a_batch_that_shares_prefixes(made):
    opening = tiny.prompt(70, 2)
    prompts = [opening + tiny.prompt(length, length) * 2 for length in range(1, 11)] + [[5]]
    options = {"max_tokens": 5, "ignore_eos": True, "logprobs": 2}
    with load(made, "lookup", draft_rows=4) as engine:
        answers = engine.generate_many(prompts, **options, **SAMPLED)
    assert any(answer.cached_tokens for answer in answers)
    with load(made) as engine:
        alone = engine.generate(prompts[9], **options, temperature=1.0, seed=SAMPLED["seed"] + 9)
    assert answers[9].cached_tokens > alone.cached_tokens
    assert answers[9].logprobs == alone.logprobs
    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        gaps = reference.shortfalls(made.reference, prompt, answer.token_ids, 1.0, SAMPLED["seed"] + index)
        assert gaps.max() < reference.NEAR_TIE


@pytest.mark.parametrize("name", ["hybrid", "window"])
def test_steps_that_are_queued_ahead_give_the_bits_of_steps_that_wait(made):
    """The answer crosses a page's end, where a recurrent state is cached, and a second prompt resumes from there."""
    prompt = tiny.prompt(60, 5)
    options = {"max_tokens": 8, "ignore_eos": True, "logprobs": 1, **SAMPLED}
    seen = []
    for runs_ahead in (False, True):
        with load(made) as engine:
            engine.internals.library.asynchronous = runs_ahead
            first = engine.generate(prompt, **options)
            second = engine.generate(prompt + first.token_ids, **{**options, "max_tokens": 3})
        assert second.cached_tokens == 64
        seen.append((first.logprobs, second.logprobs))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("name", "speculation", "heat"),
    [("dense", "eagle3", 2.5), ("q4", "model", 0.0), ("block", "block", 2.5), ("assistant", "assistant", 4.0)],
)
def test_drafters_gain_tokens_and_change_none(made, speculation, heat):
    """A drafter shares the target's noise, so in great heat even a random one is often right."""
    prompt = tiny.prompt(60, 4)
    options = {"max_tokens": 14, "ignore_eos": True, "temperature": heat, "seed": 7}
    with load(made) as engine:
        plain = engine.generate(prompt, **options)
    with load(made, speculation, draft_rows=6) as engine:
        drafted = engine.generate(prompt, **options)
    assert drafted.steps < plain.steps - 2
    assert drafted.token_ids == plain.token_ids
    assert reference.shortfalls(made.reference, prompt, plain.token_ids, heat, 7).max() < reference.NEAR_TIE


@pytest.mark.parametrize("name", ["block"])
@torch.no_grad()
def test_a_block_drafter_s_logits_match_torch_in_a_batch(made):
    """The first text outgrows the drafter's window, and its blocks cross a page."""
    prompts = [tiny.prompt(60, 4), tiny.prompt(5, 5)]
    with load(made, "block", draft_rows=6) as engine:
        seen = watch(engine)
        engine.internals.library.queue = engine.internals.library.call  # so that each call is watched
        engine.generate_many(prompts, max_tokens=6, ignore_eos=True, temperature=2.5, seed=7)
        recipes = engine.manifest.recipes

    weights = Weights({**made.drafter.weights, "lm_head.weight": made.reference.lm_head.weight.cpu()})
    for recipe in (each for each in recipes if each.file == "draft" and each.format[0] == "q"):
        for name in (source.names[0] for source in recipe.sources):
            rows, columns = weights[name].shape
            packed = WEIGHT_FORMATS[recipe.format].encode(weights[name].detach().numpy())
            weights[name] = torch.tensor(decode_weights(packed, recipe.format)[:rows, :columns], dtype=torch.float32)
    rounded = replace(made.drafter, target=copy.deepcopy(made.reference).cpu(), weights=weights)
    found = blocks_of(seen)
    assert len(found) > 3
    for text, logits in found.items():
        assert row_errors(np.array(logits), rounded.logits(text).numpy()).max() < reference.ROW_ERROR


@pytest.mark.parametrize("name", ["block"])
def test_a_block_drafter_runs_on_the_graphs_of_the_load(made, monkeypatch):
    with load(made, "block") as engine:
        monkeypatch.setattr("gorgon.runtime.backends.cuda.graphs.NodeChain", None)  # so that none can be built
        engine.generate(tiny.prompt(20, 4), max_tokens=6, ignore_eos=True)
        assert engine.statistics().drafted_tokens > 0


@pytest.mark.parametrize("name", ["dense"])
def test_auto_goes_from_plain_steps_to_a_drafter_s_on_the_graphs_of_the_load(made, monkeypatch):
    """Its first steps are plain, to be timed, and the drafter has to have followed them."""
    prompt = tiny.prompt(20, 4)
    options = {"max_tokens": 14, "ignore_eos": True, "temperature": 2.5, "seed": 7}
    with load(made) as engine:
        plain = engine.generate(prompt, **options)
    with load(made, "auto") as engine:
        monkeypatch.setattr("gorgon.runtime.backends.cuda.graphs.NodeChain", None)  # so that none can be built
        drafted = engine.generate(prompt, **options)
        assert engine.statistics().drafted_tokens > 0
    assert drafted.token_ids == plain.token_ids


@pytest.mark.parametrize("name", ["mixed"])
def test_the_mixed_model_does_have_its_formats(made, name):
    formats = {recipe.format for recipe in Manifest.read(made.bundle).recipes}
    assert formats >= set(models.MODELS[name].formats.values())


@pytest.mark.parametrize("name", ["bf16"])
def test_the_overflowing_model_does_overflow_float16(made):
    seen = []
    hook = made.reference.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    reference.logits(made.reference, tiny.prompt(30))
    hook.remove()
    assert seen[0].abs().max() > 10 * 65504
