"""Which matrices get more bits at q4, as docs/compiling.md states it, whatever a family calls them."""

import re

import pytest

from gorgon.compiler.backends import find_target
from gorgon.compiler.importer import import_model
from gorgon.compiler.request import LibraryRequest
from tests.support.families.case import all_cases

LAYERS = 8
CASES = {case.name: case for case in all_cases()}
# A word from the names of each family's attention input, MLP input and MLP output.
NAMES = {
    "llama": ("q_proj", "gate_proj", "down_proj"),
    "gpt2": ("c_attn", "c_fc", "mlp.c_proj"),
    "starcoder2": ("q_proj", "c_fc", "mlp.c_proj"),
    "phi3": ("qkv_proj", "gate_up_proj", "down_proj"),
}


def formats(name, quantization, **changes):
    case = CASES[name]
    config = {**case.config, "model_type": case.model_type, **changes}
    program = import_model(LibraryRequest(config, quantization, find_target("portable"))).program
    return {name: recipe.format for name, recipe in program.recipes.items() if recipe.format != "vector"}


def by_layer(formats, word):
    return [format for name, format in formats.items() if word in name]


@pytest.mark.parametrize("family", NAMES)
def test_q4_spends_more_bits_by_role_and_depth(family):
    found = formats(family, "q4", **{"n_layer" if family == "gpt2" else "num_hidden_layers": LAYERS})
    attention_input, mlp_input, mlp_output = NAMES[family]
    assert by_layer(found, attention_input) == ["q5"] * LAYERS
    assert by_layer(found, mlp_input) == ["q4"] * 6 + ["q6"] * 2
    assert by_layer(found, mlp_output) == ["q6"] * 4 + ["q4"] * 3 + ["q6"]
    assert {format for name, format in found.items() if re.search("embed_tokens|wte|lm_head", name)} == {"q6"}


@pytest.mark.parametrize("quantization", ["q8", "q4"])
def test_routers_and_recurrent_gates_stay_floats(quantization):
    assert set(by_layer(formats("mixtral", quantization), "router")) == {"f16"}
    assert set(by_layer(formats("mamba", quantization), "dt_proj")) == {"f16"}


@pytest.mark.parametrize("family", ["rwkv6", "rwkv7"])
def test_only_rwkvs_low_rank_matrices_stay_floats(family):
    kinds = {(".lora." in name, format == "f16") for name, format in formats(family, "q4").items()}
    assert kinds == {(True, True), (False, False)}
