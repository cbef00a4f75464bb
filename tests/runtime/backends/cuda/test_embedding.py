"""Embedders and rerankers on a GPU, against the CPU in float32."""

from functools import partial

import numpy as np
import pytest

from gorgon import Engine
from tests.support.embedders import ENCODER_CASES, QUERY, QWEN3, TEXTS, XLMR_RERANKER, load, pooling, with_modules


def assert_agrees(folder, quantization, tolerance):
    def results(engine, texts):
        return (engine.embed if "embed" in engine.tasks else partial(engine.rerank, QUERY))(texts, truncate=True)

    with Engine(folder, quantization, device="cuda") as gpu, load(folder, device="cpu") as cpu:
        ours = results(gpu, TEXTS)
        expected = results(cpu, TEXTS)
        assert np.linalg.norm(ours - expected) < tolerance * np.linalg.norm(expected)
        assert np.array_equal(ours, np.concatenate([results(gpu, [text]) for text in TEXTS]))


def test_an_encoder_on_the_emulator(emulator, saved, monkeypatch):
    emulator.plug_in(monkeypatch)
    assert_agrees(saved(XLMR_RERANKER)[1], "f16", 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("quantization", "tolerance"), [("f16", 1e-2), ("q8", 1e-1)])
@pytest.mark.parametrize("case", ENCODER_CASES, ids=lambda case: case.name)
def test_an_encoder_on_a_card(case, quantization, tolerance, saved):
    assert_agrees(saved(case)[1], quantization, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["lasttoken", "mean_tokens"])
def test_a_decoder_on_a_card(mode, saved, tmp_path):
    assert_agrees(with_modules(saved(QWEN3)[1], tmp_path / "model", pooling(mode)), "f16", 1e-2)
