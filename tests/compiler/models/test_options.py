"""Options and saved forms of the dense families that one case per family does not reach."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from gorgon import Engine, GorgonError
from gorgon.compiler.layers.weights import Store
from gorgon.compiler.models import build_model
from gorgon.evaluation.agreement import Agreement, check_model
from tests.support import tiny
from tests.support.families.cases_dense import (
    GEMMA2,
    GEMMA3,
    GPT2,
    LONGROPE,
    MIMO,
    PHI3,
    QWEN35,
    rename_tensors,
    without,
)
from tests.support.families.running import TOKENS, load


def built(model_type, config, origin="target"):
    return build_model({**config, "model_type": model_type}, Store(origin, "f32"))


def test_longrope_follows_the_context_size_and_not_the_text(saved):
    model, folder = saved(PHI3)
    short = model.config.original_max_position_embeddings
    # transformers chooses by the length of the text.
    for context, length in ((short, short), (short + 1, len(TOKENS))):
        with Engine(folder, "f32", "off", threads=1, context_window_size=context) as engine:
            reference = tiny.reference_logits(model, TOKENS[:length])[:40]
            assert Agreement.between(engine.logits(TOKENS[:40]), reference).relative_l2 < 1e-3


def test_older_spellings_of_rope_mean_the_same():
    old = {"rope_theta": 5000.0, "rope_local_base_freq": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    assert built("gemma3_text", without(GEMMA3, "rope_parameters") | old) == built("gemma3_text", GEMMA3)
    factors = {name: LONGROPE[name] for name in ("short_factor", "long_factor")}
    for kind in ("longrope", "su"):
        old = {"rope_theta": 500.0, "partial_rotary_factor": 0.75, "rope_scaling": {"type": kind, **factors}}
        assert built("phi3", without(PHI3.config, "rope_parameters") | old) == built("phi3", PHI3.config)


@pytest.mark.parametrize(
    ("origin", "window", "expected"),
    [("target", 511, (511, "window_table")), ("target", 512, (0, "page_table")), ("draft", 9, (9, "page_table"))],
)
def test_only_a_targets_binding_window_gives_pages_back(origin, window, expected):
    [cache] = built("mistral", {**tiny.CONFIG, "sliding_window": window}, origin).caches
    assert (cache.shape.window, cache.shape.table) == expected


def test_attention_to_later_tokens_is_refused():
    off = {"is_causal": False}
    for model_type, config in (("llama", tiny.CONFIG | off), ("gemma3", {"text_config": GEMMA3 | off})):
        with pytest.raises(GorgonError, match="is_causal"):
            built(model_type, config)


def test_layer_types_must_cover_the_layers():
    with pytest.raises(GorgonError, match="layer_types"):
        built("mistral", {**tiny.CONFIG, "layer_types": ["full_attention"]})


@pytest.mark.parametrize(
    ("case", "rename"),
    [
        (GPT2, lambda name: f"transformer.{name}"),
        (MIMO, lambda name: name.removeprefix("model.")),
        (QWEN35, lambda name: name.replace("model.language_model.", "language_model.model.")),
    ],
    ids=["gpt2", "mimo", "qwen3_5"],
)
def test_other_prefixes_of_the_tensors(saved, tmp_path, case, rename):
    folder = saved(case)[1]
    renamed = shutil.copytree(folder, tmp_path / "renamed")
    rename_tensors(renamed, rename)
    assert load_file(renamed / "model.safetensors").keys() != load_file(folder / "model.safetensors").keys()
    with load(folder) as first, load(renamed) as second:
        assert np.array_equal(first.logits(TOKENS[:20]), second.logits(TOKENS[:20]))


def test_a_pickled_checkpoint(saved, tmp_path):
    model, folder = saved(GPT2)
    pickled = shutil.copytree(folder, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(model.state_dict(), pickled / "pytorch_model.bin")
    with load(folder) as first, load(pickled) as second:
        assert np.array_equal(first.logits(TOKENS[:20]), second.logits(TOKENS[:20]))


def test_a_shard_that_is_an_lfs_pointer_is_named(saved, tmp_path):
    tiny.save(saved(GEMMA2)[0], tmp_path, max_shard_size="100KB")
    shard = max(json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].values())
    (tmp_path / shard).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")
    with pytest.raises(GorgonError, match=f"{shard}.*LFS"):
        load(tmp_path)


@pytest.mark.parametrize("case", [GEMMA2, GPT2, MIMO, PHI3, QWEN35], ids=lambda case: case.name)
def test_check_finds_the_reference(saved, case):
    assert check_model(str(saved(case)[1]), "f32", None, 90, None, 1).relative_l2 < 1e-3


@pytest.mark.parametrize("case", [GEMMA2, GPT2], ids=lambda case: case.name)
def test_quantised_weights_follow_transformers(saved, case):
    model, folder = saved(case)
    with Engine(folder, "q8", "off", threads=1) as engine:
        assert Agreement.between(engine.logits(TOKENS), tiny.reference_logits(model, TOKENS)).relative_l2 < 0.06
