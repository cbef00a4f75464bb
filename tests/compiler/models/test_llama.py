"""Logits of tiny Llama checkpoints against transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import tvm  # noqa: F401 - libraries then compile in this process, without a start-up each
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from gorgon import Engine, GorgonError
from gorgon.compiler.layers.rope import Rope
from gorgon.compiler.models import with_defaults
from gorgon.evaluation.agreement import Agreement
from gorgon.packaging.bundle import complete_bundle, write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.support.host import runnable_isas
from tests.support import tiny
from tests.support.families.case import SIZES, Case

TOKENS = tiny.prompt(300)  # several pages, and more than one prefill chunk
SCALINGS = [
    {"rope_type": "linear", "factor": 4.0},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
        "beta_fast": 8,
        "mscale": 0.9,
        "mscale_all_dim": 0.5,
    },
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "attention_factor": 1.3},
]


def error_of(folder, model, quantization="f32"):
    with Engine(folder, quantization, "off") as engine:
        return Agreement.between(engine.logits(TOKENS), tiny.reference_logits(model, TOKENS)).relative_l2


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@pytest.fixture
def copy(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


@pytest.mark.parametrize(("quantization", "bound"), [("f32", 1e-4), ("f16", 1e-2), ("q8", 0.12), ("q4", 0.8)])
def test_each_precision_follows_transformers(tiny_folder, tiny_model, quantization, bound):
    assert error_of(tiny_folder, tiny_model, quantization) < bound


@pytest.mark.parametrize("isa", runnable_isas())
def test_each_instruction_set_follows_transformers(tiny_folder, tiny_model, isa, monkeypatch):
    monkeypatch.setenv("GORGON_ISA", isa)
    assert error_of(tiny_folder, tiny_model, "q8") < 0.12


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
def test_rope_frequencies_match_transformers(scaling, spelling):
    reference = LlamaRotaryEmbedding(LlamaConfig(**tiny.CONFIG, rope_parameters={**scaling, "rope_theta": 5e4}))
    if spelling == "rope_parameters":
        written = {"rope_parameters": {**scaling, "rope_theta": 5e4}}
    else:
        old = {spelling if key == "rope_type" else key: value for key, value in scaling.items()}
        written = {"rope_theta": 5e4, "rope_scaling": old}
    rope = Rope.from_config(with_defaults({**tiny.CONFIG, **written, "model_type": "llama"}), 20)
    np.testing.assert_allclose(rope.frequencies, reference.inv_freq, rtol=1e-6)
    assert rope.magnitude == pytest.approx(reference.attention_scaling)


def test_yarn_with_tied_embeddings_in_any_saved_form(tmp_path):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64, "num_hidden_layers": 2}
    plain = {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": True}
    model = tiny.make_model(**shape, **plain, rope_parameters={**SCALINGS[2], "rope_theta": 1e4})
    folder = tiny.save(model, tmp_path)
    assert error_of(folder, model) < 1e-4
    edit_weights(folder, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    assert error_of(folder, model) < 1e-4
    edit_weights(folder, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    assert error_of(folder, model) < 1e-4


@pytest.mark.parametrize("stated", [True, False])
def test_a_tied_config_with_an_output_layer_of_its_own(tmp_path, stated):
    """Gemma 2 ties by default, so its config need not say so. Only the last token's row differs."""
    model = Case("gemma2", {**SIZES, "num_hidden_layers": 1}).make()
    folder = tiny.save(model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    assert config.pop("tie_word_embeddings")
    (folder / "config.json").write_text(json.dumps(config | ({"tie_word_embeddings": True} if stated else {})))
    head = model.lm_head.weight.detach().clone()
    head[-1] *= -20
    edit_weights(folder, lambda tensors: tensors.update({"lm_head.weight": head}))
    reference = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert error_of(folder, reference) < 1e-4
    assert error_of(folder, model) > 0.1

    write_bundle(ModelBuild.make(folder, "f32", "off", weights=False), tmp_path / "bundle", library_only=True)
    with pytest.raises(GorgonError, match="set tie_word_embeddings to false"):
        complete_bundle(str(folder), tmp_path / "bundle")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_16_bit_checkpoints(tmp_path, dtype):
    model = tiny.make_model()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.to(dtype))
    tiny.save(tiny.make_model().to(dtype), tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert error_of(tmp_path, model) < 1e-4


def test_config_with_a_bom_and_crlf(copy, plain):
    path = copy / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    with Engine(copy, "f32", "off") as engine:
        assert np.array_equal(engine.logits(TOKENS), plain.logits(TOKENS))


@pytest.mark.parametrize("quantization", ["f16", "q8"])
def test_activations_beyond_float16_give_finite_logits(copy, quantization):
    edit_weights(copy, lambda tensors: tensors["model.layers.1.input_layernorm.weight"].mul_(1e6))
    with Engine(copy, quantization, "off") as engine:
        assert np.isfinite(engine.logits(TOKENS)).all()


def test_features_match_hidden_states(plain, tiny_model):
    with torch.no_grad():
        states = tiny_model(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states
    expected = torch.stack([states[-1][0], states[4][0], states[2][0]], dim=1)
    np.testing.assert_allclose(plain.features(TOKENS, [4, 2]), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "rwkv"}, "unknown architecture 'rwkv'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "'dynamic'"),
        ({"hidden_act": "relu"}, "'relu'"),
        ({"num_key_value_heads": 3}, "10 heads over 3"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_unsupported_configs_are_refused_by_name(copy, change, cause):
    path = copy / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(GorgonError, match=cause) as raised:
        Engine(copy)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "no tensor 'lm_head.weight'"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"shape \[3\]"),
        (lambda tensors: tensors["lm_head.weight"][5].fill_(float("nan")), "finite"),
    ],
)
def test_unsound_weights_are_refused(copy, change, cause):
    edit_weights(copy, change)
    with pytest.raises(GorgonError, match=cause):
        Engine(copy, "f32", "off")
