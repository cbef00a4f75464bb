"""The tests of `tests.runtime.images.test_invariance` on a GPU."""

import pytest

from gorgon import Engine
from tests.runtime.images.test_invariance import (  # noqa: F401
    test_a_batch_equals_its_members_alone,
    test_a_preempted_sequence_gets_its_images_again,
    test_a_prompt_resumes_inside_its_image,
    test_any_chunks_give_the_same_logits,
    test_the_prefix_cache_tells_two_images_behind_the_same_tokens_apart,
    test_trees_after_an_image_give_the_tokens_of_plain_decoding,
)

EXACT_RECURRENT_ROWS = 128  # a longer chunk takes the chunked scan, whose last bits differ


@pytest.fixture(params=["images", "family-idefics3", "family-gemma4", "family-qwen3_5"])
def name(request):
    return request.param


@pytest.fixture
def load(gpu, name):
    def loaded(**options):
        engine = Engine(gpu(name).bundle, speculation="off", context_window_size=512, max_memory=2 * 10**9, **options)
        if engine.internals.scheduler.allocator.states:
            engine.internals.scheduler._rows = EXACT_RECURRENT_ROWS
        return engine

    return loaded
