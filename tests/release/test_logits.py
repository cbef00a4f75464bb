"""The JIT gives the logits that each release gave, bit for bit."""

import pytest

from gorgon import Engine
from tests.release.logits import ALL, PROMPT, assert_recorded_logits
from tests.release.support import LATER_VARIANTS, read_json, runnable_variants, sha256, x86_64_linux

pytestmark = x86_64_linux

# Each library takes seconds to compile, so the default run has every model and precision, but not every pair.
QUICK = [
    ("llama", "f32"),
    ("llama", "q4"),
    ("qwen2_moe", "q4"),
    ("qwen3_5_text", "q4"),
    ("granitemoehybrid", "f16"),
    ("granitemoehybrid", "q8"),
]


def check(release, model, precision, variant):
    with Engine(release / "checkpoints" / model, precision, speculation="off") as engine:
        assert_recorded_logits(release, f"{model} {precision} {variant}", engine.logits(PROMPT))


@pytest.mark.parametrize(("model", "precision"), QUICK)
def test_the_best_variant_gives_the_recorded_logits(release, model, precision):
    check(release, model, precision, runnable_variants()[0])


@pytest.mark.slow
@pytest.mark.parametrize(("model", "precision"), ALL)
def test_every_variant_gives_the_recorded_logits(release, model, precision, monkeypatch):
    for variant in [*runnable_variants(), *runnable_variants(LATER_VARIANTS)]:
        monkeypatch.setenv("GORGON_ISA", variant)
        check(release, model, precision, "avx2" if variant in LATER_VARIANTS else variant)


@pytest.mark.parametrize("model", ["llama", "qwen2_moe", "qwen3_5_text"])
def test_a_stored_calibration_changes_q4_as_it_did(release, model, install):
    install(release / "home" / "calibrations")
    with Engine(release / "checkpoints" / model, "q4", speculation="off") as engine:
        logits = engine.logits(PROMPT)
    variant = runnable_variants()[0]
    assert_recorded_logits(release, f"{model} calibrated {variant}", logits)
    assert sha256(logits) != read_json(release / "logits.json")[f"{model} q4 {variant}"]
