"""gpt-oss as it is published, with its experts in MXFP4, and as llama.cpp converts that."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from gorgon import Engine
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.convert import convert
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import build_model
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.formats.weights.base import interleave
from tests.checkpoints.quantized.writers import save
from tests.support import gguf_converter, tiny
from tests.support.families.cases_experts import GPT_OSS
from tests.support.numerics import row_errors

# As in the real models, an expert's down projection is square, so its shape does not show which way round it lies.
SIZES = {"hidden_size": 96, "intermediate_size": 96, "swiglu_alpha": 1.702, "swiglu_limit": 7.0, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Gives the folder, and the model with the weights that transformers makes of its blocks."""
    model = replace(GPT_OSS, config=GPT_OSS.config | SIZES).make()
    folder = tiny.save(model, tmp_path_factory.mktemp("gpt_oss"))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 124, shape, dtype=torch.uint8, generator=generator)
        scales[:, 1] = torch.tensor([104, 110, 126])  # from the smallest that float16 holds
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save(folder, tensors, {"quant_method": "mxfp4"}, **json.loads((folder / "config.json").read_text()))
    return folder, model


@pytest.fixture(scope="module", params=["safetensors", pytest.param("gguf", marks=pytest.mark.slow)])
def source(request, published, tmp_path_factory):
    folder, _ = published
    if request.param == "safetensors":
        return folder
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    gguf_converter.convert(
        request.getfixturevalue("llama_cpp").source, [[folder, "--outfile", path, "--outtype", "f32"]]
    )
    return path


def test_the_experts_keep_their_exact_weights(published, source, tmp_path):
    checkpoint = Checkpoint.open(source)
    decoder = build_model(checkpoint.config, WeightScope("target", "q8", stored=checkpoint.formats))
    recipes = decoder.layers[1].mlp.weights
    convert(list(recipes.values()), {"target": checkpoint}, tmp_path / "weights")
    converted = load_arrays(tmp_path / "weights")

    for stack in ("gate_up", "down"):
        name = f"model.layers.1.mlp.experts.{stack}_proj"
        expected = published[1].get_parameter(name).detach().numpy()
        np.testing.assert_array_equal(checkpoint.read(name, slice(2, 5)), expected[2:5], strict=True)
        assert recipes[stack].format == "mxfp4"
        for packed, matrix in zip(converted[recipes[stack].name], expected.mT, strict=True):
            rows = interleave(matrix[0::2], matrix[1::2]) if stack == "gate_up" else matrix
            np.testing.assert_array_equal(WEIGHT_FORMATS["mxfp4"].decode(packed), rows)


@pytest.mark.slow
def test_the_engine_gives_transformers_logits(published, source):
    tokens = tiny.prompt(60)
    with Engine(source, speculation="off", threads=1, context_window_size=512) as engine:
        assert {recipe.format for recipe in engine.manifest.recipes if recipe.experts} == {"mxfp4", "vector"}
        errors = row_errors(engine.logits(tokens), tiny.reference_logits(published[1], tokens))
    assert np.median(errors) < 0.1  # rounding the activations and the other matrices to 8 bits gives about 0.05
