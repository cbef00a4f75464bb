"""4-bit weights: which matrices get more bits, and what a calibration adds."""

import numpy as np
import pytest
import torch

from gorgon import Engine, GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.evaluation.agreement import Agreement
from gorgon.formats.tensor_file import TensorFile
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.packaging.jit.calibrations import save_calibration
from gorgon.training.calibration import calibrate
from tests.support import tiny

TOKENS = tiny.prompt(200)
LOUD = slice(0, None, 16)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """A model some of whose inputs are far larger than the rest, as in trained ones."""
    model = tiny.make_model(seed=5)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight *= 0.2
                weight[LOUD] *= 15
    return tiny.save(model, tmp_path_factory.mktemp("uneven")), tiny.reference_logits(model, TOKENS)


def logits(model):
    with Engine(model, "q4", "off") as engine:
        return engine.logits(TOKENS)


def test_sensitive_matrices_get_more_bits(tiny_folder):
    with Engine(tiny_folder, "q4", "off") as engine:
        recipes = engine.manifest.recipes

    def formats(part):
        return [recipe.format for recipe in recipes if f"{part}.weight" in recipe.name]

    assert formats("v_proj") == ["q5"] * 7
    assert formats("o_proj") == ["q4"] * 7
    assert formats("up_proj") == ["q4"] * 5 + ["q6"] * 2
    assert formats("down_proj") == ["q6"] * 4 + ["q4"] * 2 + ["q6"]
    assert formats("embed_tokens") == formats("lm_head") == ["q6"]


def test_a_calibration_is_found_and_brings_q4_closer(uneven, tmp_path):
    folder, reference = uneven
    before = logits(folder)
    path = calibrate(str(folder), 1500)
    squares = TensorFile(path).read_raw("target.model.layers.3.mlp.gate_proj.weight+up_proj.weight")
    assert squares[LOUD].min() > 20 * np.median(squares)
    after = logits(folder)
    assert Agreement.between(after, reference).mean_kl < 0.8 * Agreement.between(before, reference).mean_kl
    write_bundle(ModelBuild.make(folder, "q4", "off"), tmp_path / "bundle")
    assert np.array_equal(logits(tmp_path / "bundle"), after)
    with pytest.raises(GorgonError, match="is a bundle"):
        calibrate(str(tmp_path / "bundle"), 100)
    path.unlink()
    assert np.array_equal(logits(folder), before)


@pytest.mark.parametrize("values", [np.ones(3), np.full(70, np.nan)])
def test_a_damaged_calibration_is_named(uneven, values):
    path = save_calibration(Checkpoint.open(uneven[0]), {"target.lm_head.weight": values})
    try:
        with pytest.raises(GorgonError, match=f"{path.name} is damaged"):
            logits(uneven[0])
    finally:
        path.unlink()
