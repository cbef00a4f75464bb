"""A model on a GPU needs none of the optional passes."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from gorgon import Engine
from gorgon.compiler import passes
from gorgon.compiler.backends import find_backend
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from tests.support import tiny
from tests.support.families.case import SIZES, Case
from tests.support.programs import device  # noqa: F401

BIASED = Case("llama", {**SIZES, "num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True})


@pytest.mark.parametrize("device", ["emulated", pytest.param("real", marks=pytest.mark.gpu)], indirect=True)
def test_a_model_matches_transformers_without_the_optional_passes(device, tmp_path):  # noqa: F811
    model = BIASED.make()
    BIASED.save(model, tmp_path / "model")
    target = device.target(find_backend(device.backend).variants)
    build = ModelBuild.make(tmp_path / "model", "f16", speculation="off", target=target)
    *optional, _ = [str(each.info.name) for each in passes.graph_passes()]
    write_bundle(replace(build, request=replace(build.request, skipped_passes=tuple(optional))), tmp_path / "bundle")

    tokens = tiny.prompt(70)
    expected = tiny.reference_logits(model, tokens)
    with Engine(tmp_path / "bundle", device="cuda", speculation="off", max_memory=10**9) as engine:
        errors = np.linalg.norm(engine.logits(tokens) - expected, axis=1)
    assert (errors / np.linalg.norm(expected, axis=1)).max() < 5e-3  # the weights and attention are float16

    with zipfile.ZipFile(tmp_path / "bundle" / "model.cuda") as archive:
        launches = json.loads(archive.read(f"{target.variants[0]}/plan.json"))["launches"]
    kinds = {name.partition("_")[0] for name in launches}
    assert {"dequantize", "fallback"} <= kinds
    assert not kinds & {"matmul", "pack"}
