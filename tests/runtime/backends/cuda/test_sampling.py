"""The GPU's sampler on given logits, against transformers' processors and the noise computed with numpy."""

import numpy as np
import pytest
import torch
import transformers

from gorgon import Engine
from tests.support.cuda import models, reference

BATCH, HISTORY, PROMPT = 6, 40, 25
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@pytest.fixture(params=models.VOCABULARIES)
def name(request):
    return request.param


@pytest.fixture
def library(gpu, name):
    with Engine(gpu(name).bundle, speculation="off") as engine:
        library = engine.internals.library
        library.state.token_limit[0] = engine.manifest.vocabulary - 3
        yield library


def draw(library, logits, history, **settings):
    fields = {"slot": np.arange(BATCH), "start": HISTORY - 1, "chain": 1, "outputs": 1, "samples": 1, "draft_start": -1}
    for name, value in {**{f"batch_{name}": value for name, value in fields.items()}, **NEUTRAL, **settings}.items():
        library[name][:BATCH] = value
    library.state.prompt_length[:BATCH], library.state.seed[:BATCH, 0] = PROMPT, np.arange(BATCH)
    for slot, tokens in enumerate(history):
        library.state.tokens[slot, :HISTORY] = tokens
    library["logits"][:BATCH] = logits
    for entry in ("plant", "choose", "accept"):
        library.call(entry, BATCH)
    assert (library.state.accepted_count[:BATCH] == 1).all()
    return library.state.accepted_tokens[:BATCH, 0].tolist()


def inputs(library, seed=0):
    """The history holds the best tokens, some of them often, so that penalties matter."""
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal((BATCH, library.manifest.vocabulary), np.float32) * 2
    return logits, np.argsort(-logits[:, :-3])[:, rng.integers(30, size=HISTORY)]


def with_noise(scores):
    return [int(np.argmax(row + reference.noise(slot, HISTORY, len(row)))) for slot, row in enumerate(scores)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 50.0, "top_k": 7},
        {"temperature": 50.0, "top_k": 1500},
        {"temperature": 3.0, "top_p": 0.3},
        {"temperature": 3.0, "min_p": 0.4},
        {"temperature": 0.3, "top_k": 100, "top_p": 0.9, "repetition_penalty": 1.3},
        {"temperature": 9.0, "top_k": 40, "top_p": 0.5, "min_p": 0.7},
        {"top_p": 1e-9},
    ],
    ids=str,
)
def test_draws_follow_transformers_processors(library, settings):
    given = {**NEUTRAL, **settings}
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(given["repetition_penalty"]),
            transformers.TemperatureLogitsWarper(given["temperature"]),
            transformers.TopKLogitsWarper(given["top_k"] or 10**9),
            transformers.TopPLogitsWarper(given["top_p"]),
            transformers.MinPLogitsWarper(given["min_p"]),
        ]
    )
    for seed in range(4):
        logits, history = inputs(library, seed)
        scores = processors(torch.tensor(history), torch.tensor(logits[:, :-3]).double()).numpy()
        assert draw(library, logits, history, **settings) == with_noise(scores)


def test_greedy_with_masks_biases_and_penalties(library):
    logits, history = inputs(library)
    size, rng = logits.shape[1], np.random.default_rng(1)
    allowed = rng.random((BATCH, -(-size // 32) * 32)) < 0.5
    library.state.token_mask[:BATCH] = np.packbits(allowed, 1, bitorder="little").view(np.int32)
    scores = np.where(allowed[:, :size], logits, -np.inf)
    for slot, (row, tokens) in enumerate(zip(scores, history, strict=True)):
        ids = [*rng.choice(size - 3, 50, replace=False), size - 1]
        library.state.bias_ids[slot, :51], library.state.bias_values[slot, :51] = ids, [*[slot * 0.7] * 50, 100]
        row[ids] += slot * 0.7
        counts = np.bincount(tokens[PROMPT:], minlength=size)
        row -= 0.4 * (counts > 0) + 0.3 * counts
    settings = {"masked": 1, "bias_count": 51, "presence_penalty": 0.4, "frequency_penalty": 0.3}
    assert draw(library, logits, history, temperature=0.0, **settings) == scores[:, :-3].argmax(1).tolist()


@pytest.mark.parametrize("temperature", [0, 1e-30, 1])
def test_ties_and_logits_that_are_no_numbers(library, temperature):
    logits, history = inputs(library)
    logits[0], logits[1], logits[3] = np.nan, -np.inf, np.nan
    logits[0, 40], logits[1, 17], logits[2, 2000], logits[4, [2100, 9, 700]] = -5, -1e9, np.inf, 99
    tokens = draw(library, logits, history, temperature=temperature, top_p=0.9, top_k=2)
    assert tokens[:3] == [40, 17, 2000]
    assert 0 <= tokens[3] < logits.shape[1] - 3
    assert tokens[4] in ((9, 700, 2100) if temperature else (9,))


def test_logprobs(library):
    logits, history = inputs(library)
    tokens = draw(library, logits, history, logprob_count=21)
    expected = torch.tensor(logits[:, :-3]).double().log_softmax(1)
    for slot, (row, token) in enumerate(zip(expected, tokens, strict=True)):
        assert library.state.top_tokens[slot, 0, :20].tolist() == row.topk(20).indices.tolist()
        np.testing.assert_allclose(library.state.top_logprobs[slot, 0, :20], row.topk(20).values, atol=1e-4)
        assert library.state.accepted_logprobs[slot, 0] == pytest.approx(row[token].item(), abs=1e-4)
