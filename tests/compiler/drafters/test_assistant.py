"""Gemma 4's assistant computes what transformers' does, and changes no output."""

import copy
import shutil

import numpy as np
import pytest

from gorgon import Engine, GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.drafters import recognise
from gorgon.compiler.drafters import build_drafter
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import build_model
from tests.support.drafters.assistant import CENTROID_HEAD, PLAIN_HEAD, TARGET, TEXT, reference
from tests.support.drafters.layouts import edit_config
from tests.support.drafters.sampling import GREEDY, HOT, PROMPTS, SEEDED
from tests.support.drafters.watching import watch
from tests.support.gguf_converter import convert

PENALISED = {**HOT, "top_k": 50, "repetition_penalty": 1.3, "logit_bias": {70: 2.0}}


def load(saved, draft, **options):
    return Engine(saved(TARGET)[1], "f32", draft=draft, threads=1, **options)


def check_drafts(engine, expected):
    seen = watch(engine)
    engine.generate_many(PROMPTS, **HOT)
    assert any(1 < gained <= depth for gained, depth in seen.accepted)
    drafts = seen.drafts[::7]
    assert {len(path) for _, path, _ in drafts} >= {0, 1, 2}
    for text, path, logits in drafts:
        wanted = expected(text, path)
        if len(logits) < len(wanted):  # transformers gives the other tokens less than any of these
            np.testing.assert_allclose(np.sort(logits), np.sort(wanted)[-len(logits) :], atol=1e-3)
            wanted = wanted[seen.tokens[text, path][: len(logits)]]
        np.testing.assert_allclose(logits, wanted, atol=1e-3, err_msg=f"{len(text)} + {path}")


@pytest.mark.parametrize(
    "case", [CENTROID_HEAD, pytest.param(PLAIN_HEAD, marks=pytest.mark.slow)], ids=lambda c: c.name
)
def test_draft_logits_match_transformers(saved, case):
    assistant, folder = saved(case)
    with load(saved, folder, speculation="assistant", draft_rows=12) as engine:
        check_drafts(engine, reference(saved(TARGET)[0], assistant))


def test_tokens_equal_plain_decoding(saved):
    """The long answer passes the places where the host frees a window's page."""
    settings = [GREEDY, SEEDED, PENALISED, {**HOT, "max_tokens": 100}]
    with load(saved, None, speculation="off") as plain:
        expected = [[output.token_ids for output in plain.generate_many(PROMPTS, **options)] for options in settings]
    with load(saved, saved(CENTROID_HEAD)[1], draft_rows=7) as engine:
        assert engine.manifest.drafter.kind == "assistant"
        for options, tokens in zip(settings, expected, strict=True):
            outputs = engine.generate_many(PROMPTS, **options)
            assert [output.token_ids for output in outputs] == tokens
    assert all("drafter" in output.sources for output in outputs)


@pytest.mark.slow
def test_llama_cpp_s_file_drafts_with_a_plain_head(saved, llama_cpp, tmp_path):
    """Its converter drops the centroids."""
    assistant, folder = saved(CENTROID_HEAD)
    paths = [tmp_path / "model.gguf", tmp_path / "assistant.gguf"]
    sources = [saved(TARGET)[1], folder]
    convert(
        llama_cpp.source,
        [[source, "--outfile", path, "--outtype", "f32"] for source, path in zip(sources, paths, strict=True)],
    )
    whole = copy.deepcopy(assistant)
    whole.config.use_ordered_embeddings = False
    with Engine(paths[0], "f32", "assistant", draft=paths[1], threads=1, draft_rows=12) as engine:
        check_drafts(engine, reference(saved(TARGET)[0], whole))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"centroid_intermediate_top_k": 11}, "centroid_intermediate_top_k 11 of 10"),
        ({"centroid_intermediate_top_k": 0}, "centroid_intermediate_top_k in"),
        ({"text_config": {**TEXT, "global_head_dim": 24}}, "full_attention heads do not fit"),
        ({"text_config": {**TEXT, "num_attention_heads": 3}}, "sliding_attention heads do not fit"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(saved, tmp_path, change, message):
    edit_config(shutil.copytree(saved(CENTROID_HEAD)[1], tmp_path, dirs_exist_ok=True), **change)
    target = Checkpoint.open(saved(TARGET)[1])
    model = build_model(target.config, WeightScope("target", "f32"))
    with pytest.raises(GorgonError, match=message):
        build_drafter(recognise(Checkpoint.open(tmp_path), target), model, "f32")


def test_other_families_are_refused(saved, tiny_folder):
    with pytest.raises(GorgonError, match=r"cannot draft for .* of a Gemma 4"):
        recognise(Checkpoint.open(saved(PLAIN_HEAD)[1]), Checkpoint.open(tiny_folder))
