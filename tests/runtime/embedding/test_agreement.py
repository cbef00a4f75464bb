"""Embeddings and scores against those of the sentence-transformers package."""

import numpy as np
import pytest
import torch

from gorgon import Engine
from gorgon.errors import GorgonError
from tests.support.embedders import (
    BERT,
    BERT_RERANKER,
    NORMALIZE,
    QUERY,
    QWEN3,
    QWEN3_CLASSIFIER,
    QWEN3_JUDGE,
    ROBERTA,
    TEXTS,
    XLMR_RERANKER,
    dense,
    load,
    pooling,
    with_modules,
)

ALL_MODES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
PROMPTS = {"prompts": {"query": "Find this: ", "other": "x "}, "default_prompt_name": "query"}
LONG_TEXTS = ["abc " * 9, "too long " * 30, "de"]
REAL_TEXTS = [
    *TEXTS,
    "?",
    "ok",
    "How many people live in Berlin?",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Der Nachtzug nach Wien fährt um 19 Uhr ab. Поезд отправляется вечером.",
    "The committee met again on Tuesday, and after a long debate it put off the vote on the harbour's budget. " * 40,
]


def reference(model, kind="SentenceTransformer"):
    import sentence_transformers  # takes seconds, which every collection of tests would pay

    return getattr(sentence_transformers, kind)(str(model), device="cpu")


def embeddings(folder, texts):
    return reference(folder).encode(texts)


def scores(folder, query, documents, **options):
    pairs = [(query, document) for document in documents]
    return reference(folder, "CrossEncoder").predict(pairs, activation_fn=torch.nn.Identity(), **options)


def assert_close(ours, expected, tolerance=1e-4):
    assert ours.dtype == np.float32
    assert ours.shape == expected.shape
    assert np.abs(ours - expected).max() < tolerance


def cosines(first, second):
    return (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


@pytest.mark.parametrize("case", [BERT, ROBERTA], ids=lambda case: case.name)
def test_an_encoder_without_modules_gives_the_mean(case, saved):
    folder = saved(case)[1]
    with load(folder) as engine:
        assert_close(engine.embed(TEXTS), embeddings(folder, TEXTS))


@pytest.mark.parametrize(
    ("modules", "settings"),
    [
        ([pooling(*ALL_MODES)], PROMPTS),
        ([pooling(*ALL_MODES, include_prompt=False)], PROMPTS),
        ([pooling(pooling_mode=["lasttoken", "cls"]), NORMALIZE], {}),
        ([pooling(), dense(42, 19), dense(19, 23, "linear.Identity", bias=False), NORMALIZE], {}),
        ([pooling("cls_token"), dense(42, 19, "activation.ReLU")], {"truncate_dim": 7}),
        ([pooling()], {"transformer": {"max_seq_length": 20, "do_lower_case": True}}),
    ],
)
def test_modules_are_followed(modules, settings, saved, tmp_path):
    folder = with_modules(saved(BERT)[1], tmp_path / "model", *modules, **settings)
    with load(folder) as engine:
        assert_close(engine.embed(TEXTS, truncate=True), embeddings(folder, TEXTS))


def test_todays_files_and_the_choice_of_a_prompt(saved, tmp_path):
    older = with_modules(saved(BERT)[1], tmp_path / "older", pooling("max_tokens"), dense(42, 9), NORMALIZE, **PROMPTS)
    model = reference(older)
    model.max_seq_length = 30
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with load(tmp_path / "saved") as engine:
        assert engine.context_window_size == 30
        for options in ({}, {"prompt_name": "other"}, {"prompt_name": "document"}, {"prompt": ""}, {"prompt": "Own "}):
            assert_close(engine.embed(TEXTS, truncate=True, **options), model.encode(TEXTS, **options))


@pytest.mark.parametrize("case", [BERT_RERANKER, XLMR_RERANKER], ids=lambda case: case.name)
def test_an_encoder_reranks_and_cuts_the_longer_text_of_a_pair(case, saved):
    folder = saved(case)[1]
    with load(folder) as engine:
        assert_close(engine.rerank(QUERY, TEXTS[:5]), scores(folder, QUERY, TEXTS[:5]))
        length = {"processing_kwargs": {"text": {"max_length": engine.context_window_size}}}
        for query in (QUERY, "why " * 20, "why not " * 40):
            ours = engine.rerank(query, LONG_TEXTS, prompt="Q ", truncate=True)
            assert_close(ours, scores(folder, query, LONG_TEXTS, prompt="Q ", **length))


@pytest.mark.parametrize("modes", [["lasttoken"], ["mean_tokens", "weightedmean_tokens"]])
def test_a_decoder_embeds_without_an_output_layer(modes, saved, tmp_path):
    folder = with_modules(saved(QWEN3)[1], tmp_path / "model", pooling(*modes), NORMALIZE, **PROMPTS)
    texts = [*TEXTS, "several steps " * 30, "several steps " * 31]
    with load(folder) as engine:
        ours = engine.embed(texts)
        assert_close(ours, embeddings(folder, texts))
        assert np.array_equal(ours, np.concatenate([engine.embed([text]) for text in texts]))
        assert engine.drafter_note == ""
        with pytest.raises(GorgonError, match="is an embedding model, which writes no text"):
            engine.generate("Hi")


@pytest.mark.extended
def test_a_decoder_reranks_by_two_logits_after_its_template(saved, tmp_path):
    output = {"method": "forward", "method_output_name": "logits"}
    transformer = {
        "transformer_task": "text-generation",
        "max_seq_length": 70,
        "modality_config": {"text": output, "message": {**output, "format": "flat"}},
        "module_output_name": "causal_logits",
        "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
    }
    logits = "LogitScore", {"true_token_id": 90, "false_token_id": 79}
    source = saved(QWEN3_JUDGE)[1]
    folder = with_modules(source, tmp_path / "model", logits, transformer=transformer, model_type="CrossEncoder")
    with load(folder) as engine:
        for options in ({}, {"prompt": "Judge"}):
            ours = engine.rerank(QUERY, LONG_TEXTS, truncate=True, **options)
            assert_close(ours, scores(folder, QUERY, LONG_TEXTS, **options))


@pytest.mark.extended
def test_a_decoder_reranks_by_its_score_head(saved):
    model, folder = saved(QWEN3_CLASSIFIER)
    with load(folder) as engine, torch.no_grad():
        pairs = [engine.tokenizer.encode(QUERY) + engine.tokenizer.encode(text) for text in TEXTS]
        expected = np.array([model(torch.tensor([pair])).logits[0, 0] for pair in pairs])
        assert_close(engine.rerank(QUERY, TEXTS), expected)


@pytest.mark.parametrize(
    "model",
    [
        pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.extended),
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.slow),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
    ],
)
def test_real_embeddings(model):
    with Engine(model, "f32") as engine:
        theirs = reference(model)
        theirs.max_seq_length = min(theirs.max_seq_length, 512)  # it counts RoBERTa's two unused positions
        assert engine.context_window_size == theirs.max_seq_length
        expected = theirs.encode(REAL_TEXTS)
        assert_close(engine.embed(REAL_TEXTS, truncate=True), expected, 1e-3)
    with Engine(model, "q8") as engine:
        assert cosines(engine.embed(REAL_TEXTS, truncate=True), expected).min() >= 0.999


@pytest.mark.extended
def test_real_scores():
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "How many people live in Berlin?"
    expected = scores(model, query, REAL_TEXTS)
    with Engine(model, "f32") as engine:
        assert_close(engine.rerank(query, REAL_TEXTS, truncate=True), expected, 1e-3)
    with Engine(model, "q8") as engine:
        ours = engine.rerank(query, REAL_TEXTS, truncate=True)
    assert cosines(ours[None], expected[None]) >= 0.999
    assert_close(ours, expected, 0.2)
