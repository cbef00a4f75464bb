"""What only mixtures of experts need shown."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from gorgon import Engine
from gorgon.checkpoints.hub import locate
from gorgon.evaluation.agreement import Agreement
from tests.support import tiny
from tests.support.families.cases_moe import CASES, QWEN2_MOE
from tests.support.families.running import load
from tests.support.numerics import row_errors
from tests.support.routing import clearly_routed_prompt, routing_margins

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = tiny.prompt(150)
ROUTING_MARGIN = 0.08  # of a router's spread; q8 moves a row by about 0.03


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_both_ways_of_saving_experts_give_the_same_logits(case, saved, tmp_path):
    model, original = saved(case)
    packed = tiny.save(model, tmp_path, save_original_format=False)
    has_packed = [
        any(name.endswith("experts.gate_up_proj") for name in load_file(folder / "model.safetensors"))
        for folder in (original, packed)
    ]
    assert has_packed == [False, True]
    with load(original) as first, load(packed) as second:
        assert np.array_equal(first.logits(TOKENS), second.logits(TOKENS))


def soften_attention(model):
    """Sharp attention would magnify int8's rounding until no routing was safe from it."""
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.mul_(0.2)


def test_quantised_experts_stay_close_in_every_row_and_batch_invariant(saved):
    model, folder = saved(replace(QWEN2_MOE, adjust=soften_attention))
    tokens = clearly_routed_prompt(model, len(TOKENS), ROUTING_MARGIN)
    margins = routing_margins(model, tokens)
    assert len(margins) == 2
    assert margins.min() >= ROUTING_MARGIN
    with Engine(folder, "q8", "off", threads=2) as engine:
        logits = engine.logits(tokens)
        assert np.array_equal(engine.logits(tokens[:3]), logits[:3])
        assert {recipe.format for recipe in engine.manifest.recipes if recipe.name.endswith("router")} == {"f16"}
    assert row_errors(logits, tiny.reference_logits(model, tokens)).max() < 0.1


@pytest.mark.slow
def test_granite_matches_transformers_and_makes_sense():
    text = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())
    question = [{"role": "user", "content": "What is the capital of France?"}]
    logits = {}
    for quantization in ("f32", "q8", "q4"):
        with Engine(GRANITE, quantization, "off") as engine:
            tokens = engine.tokenizer.encode(text)[:400]
            logits[quantization] = engine.logits(tokens)
            assert "Paris" in engine.generate(question, max_tokens=24, temperature=0).text
    model = AutoModelForCausalLM.from_pretrained(locate(GRANITE), dtype=torch.float32)
    reference = tiny.reference_logits(model, tokens)
    agreement = {name: Agreement.between(ours, reference) for name, ours in logits.items()}
    assert agreement["f32"].relative_l2 < 1e-3
    # The model knows this text by heart, which rounding disturbs more than it does fresh prose.
    assert agreement["q8"].mean_kl < 0.04
    assert agreement["q4"].mean_kl < 1
