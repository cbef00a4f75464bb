"""An image whose rows see each other, and are as many as a whole usual step: Gemma 3's real number."""

from dataclasses import replace
from unittest import mock

import pytest

from gorgon import Engine
from tests.runtime.images.support import FIRST, OPENING, SAMPLED, answer, chat
from tests.support import vision
from tests.support.families.cases_dense import GEMMA3_WITH_IMAGES
from tests.support.numerics import row_errors

ROWS = 256
FAMILY = replace(
    vision.GEMMA3,
    config={**vision.GEMMA3.config, "vision_config": {**vision.SIGLIP, "image_size": 48}, "mm_tokens_per_image": ROWS},
    settings={"size": {"height": 48, "width": 48}},
    options={"image_seq_length": ROWS},
)
CASE = replace(GEMMA3_WITH_IMAGES, config={**GEMMA3_WITH_IMAGES.config, **FAMILY.config}, rewrite=FAMILY.save)


@pytest.fixture(scope="module")
def engine(saved):
    with Engine(saved(CASE)[1], "f32", "lookup", threads=1, context_window_size=512, sharing="none") as engine:
        yield engine


def test_its_logits_match_transformers(engine, saved):
    with mock.patch.dict(vision.FAMILIES, gemma3=FAMILY):
        _, expected = vision.reference_logits(*saved(CASE), [OPENING, FIRST, "Well?"])
    assert row_errors(engine.logits(chat(OPENING, FIRST, "Well?")), expected).max() < 1e-3


def test_it_runs_beside_other_answers_and_text_keeps_its_usual_chunks(engine):
    prompts = [chat("Hi"), chat(OPENING * 7), chat(OPENING, FIRST)]
    stepper = engine.internals.stepper
    with mock.patch.object(stepper, "start", wraps=stepper.start) as start:
        outputs = engine.generate_many(prompts, **SAMPLED | {"max_tokens": 100})
    chunks = [(job, rows) for call in start.call_args_list for job, rows in call.args[0]]
    assert max(rows for job, rows in chunks if job.images) >= ROWS
    assert max(rows for job, rows in chunks if not job.images) < ROWS
    assert outputs[2].logprobs == answer(engine, prompts[2], seed=SAMPLED["seed"] + 2, max_tokens=100)[1]
