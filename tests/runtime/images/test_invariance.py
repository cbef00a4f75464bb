"""A prompt with images has the same bits under chunking, batching, prefix reuse, preemption and speculation."""

import functools
import random
from unittest import mock

import numpy as np
import pytest

from gorgon import Engine
from gorgon.formats.state import PAGE
from tests.runtime.images.support import FIRST, OPENING, SAMPLED, SECOND, TALL, answer, chat, counting_passes
from tests.support.families.cases_dense import GEMMA3_WITH_IMAGES, QWEN35
from tests.support.families.cases_gemma4 import GEMMA4
from tests.support.families.cases_siglip import IDEFICS3
from tests.support.trees import dictating, random_tree

TWO_IMAGES = chat(OPENING, FIRST, "And this:", TALL, "Compare.")


@pytest.fixture(params=[IDEFICS3, GEMMA3_WITH_IMAGES, GEMMA4, QWEN35], ids=lambda case: case.name)
def load(request, saved):
    """The cases have tiles, whole images in all layers and in some, and M-RoPE with recurrent states."""
    return functools.partial(Engine, saved(request.param)[1], "f32", "off", threads=1, context_window_size=512)


def test_any_chunks_give_the_same_logits(load):
    with load(sharing="none") as engine:
        whole = engine.logits(TWO_IMAGES)
        expected = answer(engine, TWO_IMAGES)
        for rows in (5, 37):
            engine.internals.scheduler._rows = rows
            assert np.array_equal(engine.logits(TWO_IMAGES), whole)
            assert answer(engine, TWO_IMAGES) == expected


def test_a_batch_equals_its_members_alone(load):
    """Text then takes over the slots in which the images were."""
    prompts = [chat(OPENING), TWO_IMAGES, chat(TALL, "Hm?"), chat(OPENING, SECOND), chat("Hi")]
    with load(sharing="none") as engine:
        alone = [answer(engine, prompt, seed=SAMPLED["seed"] + index) for index, prompt in enumerate(prompts)]
        assert [(each.token_ids, each.logprobs) for each in engine.generate_many(prompts, **SAMPLED)] == alone
        assert answer(engine, prompts[0]) == alone[0]


def test_the_prefix_cache_tells_two_images_behind_the_same_tokens_apart(load):
    first, second = (chat(OPENING, image, OPENING * 2) for image in (FIRST, SECOND))
    with load(sharing="none") as engine:
        cold = [answer(engine, prompt) for prompt in (first, second)]
    assert cold[0] != cold[1]
    with load() as engine:
        assert [answer(engine, prompt) for prompt in (first, second)] == cold
        with counting_passes(engine) as encode:
            assert [answer(engine, prompt) for prompt in (first, second)] == cold
        assert not encode.called


def test_a_prompt_resumes_inside_its_image(load):
    with load() as engine:
        engine._loop.images._recent_bytes = 0  # so that only the last tiles are encoded again
        [image] = engine.prepare(chat(TALL), None, {}).images
        # The last page's end lies just before the last rows of the image.
        prompt = chat("x" * (-(image.positions[-1] - 2) % PAGE), TALL)
        cold = answer(engine, prompt)
        again = engine.generate(prompt, **SAMPLED)
        [image] = engine.prepare(prompt, None, {}).images
    assert again.cached_tokens == image.positions[-3]
    assert (again.token_ids, again.logprobs) == cold


def test_a_preempted_sequence_gets_its_images_again(load):
    prompts = [chat(OPENING, image) for image in (FIRST, SECOND)]
    options = {**SAMPLED, "max_tokens": PAGE + 4}
    with load(sharing="none") as engine:
        expected = engine.generate_many(prompts, **options)
    with load(sharing="none") as engine:
        scheduler = engine.internals.scheduler
        scheduler.allocator.pages.size = 2 * scheduler.allocator.pages_for(expected[0].prompt_tokens)
        with mock.patch.object(scheduler, "_preempt", wraps=scheduler._preempt) as preempt:
            outputs = engine.generate_many(prompts, **options)
    assert preempt.called
    assert [each.logprobs for each in outputs] == [each.logprobs for each in expected]


def test_trees_after_an_image_give_the_tokens_of_plain_decoding(load):
    generator = random.Random(0)
    with load() as engine:
        tokens, logprobs = answer(engine, TWO_IMAGES, max_tokens=30)
        with dictating(engine, lambda job: random_tree(tokens[len(job.tokens) - job.prompt_length :], generator)):
            assert answer(engine, TWO_IMAGES, max_tokens=30) == (tokens, logprobs)
        assert 0 < engine.statistics().accepted_tokens < engine.statistics().drafted_tokens
