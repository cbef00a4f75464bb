"""Today's Python engine runs the bundles of each release, and `gorgon convert` completes its libraries."""

import numpy as np
import pytest

from gorgon import Engine
from gorgon.tir_kernels.ops.maths import log_softmax
from tests.release.answers import GREEDY, TEXT, answers, assert_speculated, recorded_answers, speculated_answer, spell
from tests.release.logits import PROMPT, assert_recorded_logits
from tests.release.support import runnable_variants, x86_64_linux

pytestmark = x86_64_linux

DRAFTERS = ["eagle3", "model"]  # each bundle is named after its kind of speculation


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_bundle_speculates_by_default(release, name):
    with Engine(release / "bundles" / name) as engine:
        answer = speculated_answer(engine)
    assert answer["tokens"] == recorded_answers(release, name)["greedy"]
    assert_speculated(answer)


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_bundle_gives_the_recorded_tokens_under_every_setting(release, name):
    settings = [{"speculation": speculation} for speculation in ("auto", "off", "lookup", name)]
    for options in [*settings, {"draft_rows": 7}, {"prefill_mode": "chunked", "threads": 1}]:
        with Engine(release / "bundles" / name, **options) as engine:
            assert answers(engine) == recorded_answers(release, name), options


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_bundle_answers_a_batch(release, name):
    with Engine(release / "bundles" / name) as engine:
        outputs = engine.generate_many([TEXT, "Another text", TEXT], **GREEDY)
    expected = recorded_answers(release, name)["greedy"]
    assert spell(outputs[0].token_ids) == spell(outputs[2].token_ids) == expected


@pytest.mark.parametrize("name", DRAFTERS)
def test_every_variant_of_a_bundle_gives_the_recorded_logits(release, name, monkeypatch):
    for variant in runnable_variants():
        monkeypatch.setenv("GORGON_ISA", variant)
        with Engine(release / "bundles" / name, speculation="off") as engine:
            assert_recorded_logits(release, f"{name} bundle {variant}", engine.logits(PROMPT))


def test_a_bundle_scores_a_prompt_by_its_logits(release):
    with Engine(release / "bundles" / "eagle3") as engine:
        scores = engine.completions.create(prompt=PROMPT, echo=True, logprobs=2, max_tokens=0).choices[0].logprobs
        rows = np.array([log_softmax(row) for row in engine.logits(PROMPT)[:-1, : engine.tokenizer.size].astype(float)])
    np.testing.assert_allclose(scores.token_logprobs[1:], rows[range(len(rows)), PROMPT[1:]], atol=1e-5)
    np.testing.assert_allclose([max(top.values()) for top in scores.top_logprobs[1:]], rows.max(1), atol=1e-5)


@pytest.mark.parametrize("model", ["qwen2_moe", "qwen3_5_text"])
def test_convert_completes_a_library(release, model, converted):
    """Between them, the two models have experts, a sliding window and recurrent state."""
    assert (converted(model) / "text.bin").is_file()
    for options in ({}, {"draft_rows": 7}):
        with Engine(converted(model), **options) as engine:
            assert_recorded_logits(release, f"{model} q4 {runnable_variants()[0]}", engine.logits(PROMPT))
            assert answers(engine) == recorded_answers(release, model)
