"""GPT-2 with its real weights, which are downloaded on the first run."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from gorgon import Engine
from gorgon.checkpoints.hub import locate
from gorgon.evaluation.agreement import Agreement
from tests.support import tiny

MODEL = "openai-community/gpt2"
OPENING = "Alan Turing theorized that computers would one day become"


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(locate(MODEL), dtype=torch.float32)


def agreement(engine, reference, length):
    text = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())
    tokens = engine.tokenizer.encode(text)[:length]
    assert len(tokens) == length
    return Agreement.between(engine.logits(tokens), tiny.reference_logits(reference, tokens))


def test_f32_matches_transformers(reference):
    with Engine(MODEL, "f32", "lookup", draft_rows=4) as engine:
        result = agreement(engine, reference, 200)
        prompt, output = engine.tokenizer.encode(OPENING), engine.generate(OPENING, max_tokens=24)
    assert result.relative_l2 < 1e-3 and result.max_kl < 1e-4
    expected = tiny.reference_logits(reference, prompt + output.token_ids).argmax(1)[len(prompt) - 1 : -1]
    assert output.token_ids == expected.tolist()
    assert output.text.startswith(" the most powerful machines on the planet.")


@pytest.mark.slow
@pytest.mark.parametrize(("quantization", "bound"), [("f16", 1e-3), ("q8", 0.02), ("q4", 0.3)])
def test_smaller_precisions_stay_close_over_the_whole_context(reference, quantization, bound):
    with Engine(MODEL, quantization, "off") as engine:
        assert agreement(engine, reference, 1024).mean_kl < bound
