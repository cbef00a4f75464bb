"""End to end on SmolLM2-135M-Instruct, which is downloaded on the first run."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from gorgon import Engine
from gorgon.checkpoints.hub import locate
from gorgon.evaluation.agreement import Agreement
from tests.support import tiny

QUESTION = [{"role": "user", "content": "What is the capital of France? Describe it in a paragraph."}]


@pytest.fixture(scope="module")
def q8(real_model):
    with Engine(real_model, speculation="off") as engine:
        yield engine


def test_logits_match_transformers(real_model, q8):
    text = " ".join((Path(__file__).parent.parent / "LICENSE").read_text().split())
    tokens = q8.tokenizer.encode(text)[:600]
    model = AutoModelForCausalLM.from_pretrained(locate(real_model), dtype=torch.float32)
    reference = tiny.reference_logits(model, tokens)
    with Engine(real_model, "f32", "off") as f32:
        assert Agreement.between(f32.logits(tokens), reference).relative_l2 < 1e-3
    assert Agreement.between(q8.logits(tokens), reference).mean_kl < 0.005


@pytest.mark.parametrize(
    ("speculation", "kind"), [("auto", "eagle3"), pytest.param("medusa", "chained", marks=pytest.mark.slow)]
)
def test_shipped_heads_are_accepted_and_change_nothing(real_model, q8, speculation, kind):
    with Engine(real_model, speculation=speculation, draft_rows=8) as engine:
        assert engine.manifest.drafter.kind == kind
        for options in ({"temperature": 0.7, "seed": 1}, {}):
            output = engine.generate(QUESTION, max_tokens=80, **options)
            assert output.token_ids == q8.generate(QUESTION, max_tokens=80, **options).token_ids
            assert output.tokens_per_step > 1.4
    assert "Paris" in output.text
