"""`kv_cache="q8"` in a whole model, on the CPU and on a GPU."""

import random

import numpy as np
import pytest

from gorgon import Engine, GorgonError
from gorgon.formats.kv import KV_FORMATS
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.runtime.scheduling.memory import Footprint
from tests.support import tiny
from tests.support.numerics import normal, row_errors
from tests.support.programs import device  # noqa: F401
from tests.support.trees import PROMPT, drafted, random_tree

HEAD_SIZE = 64
MACHINES = ["cpu", pytest.param("emulated", marks=pytest.mark.slow), pytest.param("real", marks=pytest.mark.gpu)]
GREEDY = {"ignore_eos": True, "logprobs": 2}

on_each_device = pytest.mark.parametrize("device", MACHINES, indirect=True)


@pytest.fixture(scope="module")
def model():
    """One channel of each key is an outlier, as in real models. RoPE hardly turns it, so the softmax ignores it."""
    model = tiny.make_model(
        num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1, head_dim=HEAD_SIZE, rope_theta=1e8
    )
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data[HEAD_SIZE - 1 :: HEAD_SIZE] = 30
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("outliers"))


@pytest.fixture(scope="module")
def engine(folder, device):  # noqa: F811
    with Engine(folder, "f16", "off", device=device.backend, kv_cache="q8", max_memory=2 * 10**9) as engine:
        yield engine


@pytest.mark.parametrize("size", [7, 20, 64, 96, 256])
def test_spreading_keeps_scores_and_rounding_is_within_half_a_step(size):
    q8 = KV_FORMATS["q8"]
    queries, keys = normal(np.random.default_rng(size), 2, 50, size)
    np.testing.assert_allclose(q8.spread(queries) @ q8.spread(keys).T, queries @ keys.T, atol=1e-4)
    steps = np.abs(keys).max(axis=1, keepdims=True) / 127
    assert (np.abs(q8.decode(q8.encode(keys)) - keys) <= 0.501 * steps).all()


@on_each_device
def test_logits_are_close_to_those_of_transformers(engine, model):
    tokens = tiny.prompt(150)
    errors = row_errors(engine.logits(tokens), tiny.reference_logits(model, tokens))
    assert errors.mean() < 0.03  # it is 0.08 if the keys are not spread


@on_each_device
def test_drafts_change_no_bit(engine):
    plain = engine.generate(PROMPT, max_tokens=30, **GREEDY)
    generator = random.Random(0)
    answer = drafted(engine, lambda done: random_tree(plain.token_ids[done:], generator), max_tokens=30, **GREEDY)
    assert answer.logprobs == plain.logprobs
    assert answer.steps < plain.steps


@on_each_device
def test_a_batch_and_a_reused_prefix_change_no_bit(engine):
    prompts = [tiny.prompt(length, seed=length) for length in (3, 70, 140)]
    alone = [engine.generate(prompt, max_tokens=4, **GREEDY) for prompt in prompts]
    together = engine.generate_many(prompts, max_tokens=4, **GREEDY)
    assert [answer.logprobs for answer in together] == [answer.logprobs for answer in alone]
    assert (alone[-1].cached_tokens, together[-1].cached_tokens) == (0, 128)


@on_each_device
def test_a_page_is_nearly_halved(engine, model):
    config = model.config
    elements = config.num_hidden_layers * config.num_key_value_heads * 2 * engine.manifest.limits.page * HEAD_SIZE
    assert Footprint.of(engine.manifest).block_bytes["pages"] < 0.54 * elements * np.dtype(np.float16).itemsize


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_bundle_keeps_its_format_and_refuses_another(engine, folder, tmp_path):
    write_bundle(ModelBuild.make(folder, "f16", "off", kv_cache="q8"), tmp_path)
    with Engine(tmp_path, speculation="off") as bundled:
        assert (bundled.logits(PROMPT) == engine.logits(PROMPT)).all()
    with pytest.raises(GorgonError, match="keeps K/V as q8; leave out kv_cache"):
        Engine(tmp_path, kv_cache="f16")
