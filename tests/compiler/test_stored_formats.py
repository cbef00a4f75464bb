"""A checkpoint whose matrices have formats of their own keeps them, from the recipes to the logits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from gorgon import Engine, GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.convert import convert
from gorgon.compiler.backends import find_target
from gorgon.compiler.importer import import_model
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.weights import INTEGER_FORMATS, Codes
from gorgon.formats.weights.base import interleave
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from tests.support import tiny
from tests.support.packed_weights import decode_weights

FORMATS = {
    "embed_tokens": "q6_halves",
    "lm_head": "mxfp4",
    "q_proj": "q4_offset",
    "k_proj": "q4_offset",
    "v_proj": "q6_halves",
    "o_proj": "q5_offset",
    "gate_proj": "iq4",
    "up_proj": "iq4",
    "down_proj": "q4",
}


class Quantized(Checkpoint):
    """Puts random codes in the place of each matrix."""

    stored_as = "mixed"

    def __init__(self, folder, formats):
        super().__init__("tiny", folder)
        rng = np.random.default_rng(0)
        self.codes = {}
        for name, shape in self.shapes.items():
            if len(shape) == 2:
                format = INTEGER_FORMATS[formats[name.split(".")[-2]]]
                codes = rng.integers(0, 2**format.bits, shape, np.uint8)
                step = 1.5 / shape[1] ** 0.5 / format.levels(codes).std()
                groups = (shape[0], -(-shape[1] // format.scale_group))
                scales, offsets = np.float32(np.float16(rng.uniform(-1, 1, (2, *groups)) * step))
                self.codes[name] = Codes(format.name, codes, scales, offsets if format.has_offsets else None)
        self.formats = {name: codes.format for name, codes in self.codes.items()}

    def read_codes(self, name, rows):
        return self.codes[name][rows]

    def read(self, name, rows=None):
        if name not in self.codes:
            return super().read(name, rows)
        return INTEGER_FORMATS[self.formats[name]].dequantize(self.codes[name][rows or slice(None)])


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("stored"))


def request_for(checkpoint):
    stored = {"stored_formats": checkpoint.formats, "stored_as": checkpoint.stored_as}
    return LibraryRequest(checkpoint.config, "q8", find_target("host"), **stored)


def test_every_format_runs_as_it_is_stored(model, folder, tmp_path, caplog):
    checkpoint = Quantized(folder, FORMATS)
    write_bundle(ModelBuild({"target": checkpoint}, request_for(checkpoint)), tmp_path / "bundle")
    assert "rounded again" not in caplog.text

    weights = load_file(tmp_path / "bundle" / "weights.safetensors")
    tokens = tiny.prompt(40)
    with Engine(tmp_path / "bundle") as engine:
        assert engine.manifest.quantization == "mixed"
        matrices = [recipe for recipe in engine.manifest.recipes if recipe.format != "vector"]
        assert len(matrices) == len(FORMATS) - 2  # Q with K, and the gate with the up projection
        for recipe in matrices:
            parts = [checkpoint.read(source.names[0]) for source in recipe.sources]
            expected = interleave(*parts) if recipe.gated else np.concatenate(parts)
            decoded = decode_weights(weights[recipe.name], recipe.format)
            np.testing.assert_array_equal(np.float32(decoded[: len(expected), : expected.shape[1]]), expected)
        logits = engine.logits(tokens)
    model.load_state_dict({name: torch.tensor(checkpoint.read(name)) for name in checkpoint.shapes})
    reference = tiny.reference_logits(model, tokens)
    assert np.linalg.norm(logits - reference[:, : logits.shape[1]]) < 0.03 * np.linalg.norm(reference)  # int8 inputs


def test_a_gate_and_an_up_projection_of_two_formats_are_widened_with_a_note(folder, tmp_path, caplog):
    checkpoint = Quantized(folder, {**FORMATS, "up_proj": "q5"})
    recipes = list(import_model(request_for(checkpoint)).program.recipes.values())
    assert [recipe.format for recipe in recipes if recipe.gated and len(recipe.shape) == 2] == ["q8"]
    convert(recipes, {"target": checkpoint}, tmp_path / "weights")
    assert "1 of the matrices of tiny" in caplog.text
    assert "rounded again to q8" in caplog.text


@pytest.mark.parametrize("scale", [np.nan, np.inf, 1e6])
def test_a_scale_that_float16_cannot_hold_is_refused_by_name(folder, tmp_path, scale):
    checkpoint = Quantized(folder, FORMATS)
    checkpoint.codes["lm_head.weight"].scales[100, 1] = scale
    store = WeightScope("target", "q8", stored=checkpoint.formats)
    recipe = store.matrix({"lm_head.weight": tiny.CONFIG["vocab_size"]}, tiny.CONFIG["hidden_size"])
    with pytest.raises(GorgonError, match=r"'lm_head\.weight' in tiny does not hold scales"):
        convert([recipe], {"target": checkpoint}, tmp_path / "weights")
    assert not list(tmp_path.iterdir())


def test_a_multiplier_goes_into_the_scales(folder, tmp_path):
    checkpoint = Quantized(folder, FORMATS)
    name = "model.layers.0.self_attn.q_proj.weight"
    outputs, inputs = checkpoint.shapes[name]
    store = replace(WeightScope("target", "q8", stored=checkpoint.formats), scale=4.0)
    recipe = store.matrix({name: outputs}, inputs)
    convert([recipe], {"target": checkpoint}, tmp_path / "weights")
    decoded = decode_weights(load_file(tmp_path / "weights")[recipe.name], "q4_offset")
    np.testing.assert_array_equal(np.float32(decoded[:outputs, :inputs]), 4 * checkpoint.read(name))
