"""Every layout of RWKV's weights is the same model. The families' cases compare one of each with the `rwkv` package."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from gorgon import Engine, GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.layers.weights import Store
from gorgon.compiler.models import build_model
from gorgon.compiler.torch_model import load_in_transformers
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.checkpoints.quantized.writers import Compressed, matrix, save_matrix
from tests.support import tiny
from tests.support.drafters.layouts import edit_config
from tests.support.families.cases_rwkv import FLA6, RWKV6, RWKV7, as_in_llama_cpp
from tests.support.families.running import TOKENS, load
from tests.support.families.rwkv_reference import vocabulary_file
from tests.support.gguf_models import decoded
from tests.support.numerics import row_errors

CHAT = [{"role": "user", "content": "Grüße, 世界!"}]


def each(*cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def built(config):
    return build_model(config, Store("target", "f32"))


def assert_holds_the_tensors_of(checkpoint, other):
    for name in other.shapes:
        np.testing.assert_array_equal(checkpoint.read(name), other.read(name), err_msg=name)


def as_pth(weights, folder):
    torch.save(weights, folder / "model.pth")
    return folder / "model.pth"


@each(RWKV6, RWKV7)
def test_a_pth_file_is_the_same_model_as_its_conversion(saved, case, tmp_path):
    model, folder = saved(case)
    bare = Checkpoint.open(as_pth(model.weights, tmp_path))
    converted = Checkpoint.open(folder)
    assert_holds_the_tensors_of(bare, converted)
    epsilons = {"norm_eps": case.epsilons[0], "head_norm_eps": case.epsilons[1]}
    assert built(bare.config | epsilons) == built(converted.config)
    assert (built(bare.config).norm.epsilon, bare.config["head_norm_eps"]) == (1e-5, 64e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {"encoder.weight": torch.ones(2)}, "no whole RWKV-6 or RWKV-7 model"),
        (lambda weights: {name: each for name, each in weights.items() if "r_k" not in name}, "no whole RWKV-6"),
        (lambda weights: weights | {"blocks.0.ffn.s_emb.weight": torch.ones(2, 2)}, "tensor 'blocks.0.ffn.s_emb"),
        (lambda weights: weights | {"blocks.1.att.time_state": torch.ones(2, 21, 21)}, "tensor 'blocks.1.att.time_st"),
        (lambda weights: weights, "neither rwkv_vocab_v20230424.txt nor tokenizer.json"),
    ],
)
def test_other_pth_files_are_refused_by_name(saved, tmp_path, change, message):
    with pytest.raises(GorgonError, match=message):
        Engine(as_pth(change(saved(RWKV7)[0].weights), tmp_path))


def test_the_first_conversions_of_rwkv7_stack_their_mixes(saved, tmp_path):
    folder = saved(RWKV7)[1]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    for prefix in (f"model.layers.{layer}.attn.x_" for layer in range(3)):
        tensors[f"{prefix}x"] = torch.stack([tensors.pop(prefix + mix).flatten() for mix in "rwkvag"])
    save_file(tensors, tmp_path / "model.safetensors")
    assert_holds_the_tensors_of(Checkpoint.open(tmp_path), Checkpoint.open(folder))

    save_file(tensors | {f"{prefix}x": torch.ones(5, 42)}, tmp_path / "model.safetensors")
    with pytest.raises(GorgonError, match=r"attn.x_x' .* has the shape \[5, 42\]"):
        Checkpoint.open(tmp_path).shapes  # noqa: B018


@pytest.mark.parametrize(
    ("config", "width", "ranks"),
    [
        ({"model_type": "rwkv6", "hidden_size": 2048, "head_size": 64}, 7168, (32, 64)),
        ({"model_type": "rwkv6", "hidden_size": 4096, "head_size": 64}, 14336, (64, 128)),
        ({"model_type": "rwkv6", "hidden_size": 2560, "num_heads": 40, "hidden_ratio": None}, 8960, (32, 64)),
    ],
)
def test_rwkv6_derives_the_sizes_that_published_configs_leave_out(config, width, ranks):
    [layer] = built(config | {"intermediate_size": None, "num_hidden_layers": 1}).layers
    low_ranks = (layer.time_mix.shares[0], layer.time_mix.decay)
    assert layer.channel_mix.mlp.up.weight.shape[0] == width
    assert tuple(each.down.weight.shape[0] for each in low_ranks) == ranks


def test_rwkv7_reads_the_keys_of_rwkvs_own_configs():
    common = {"model_type": "rwkv7", "hidden_size": 96, "num_hidden_layers": 2}
    own = built(common | {"head_size": 32, "layer_norm_epsilon": 0.1})
    assert own == built(common | {"head_dim": None, "num_heads": 3, "norm_eps": 0.1})


def test_a_quantised_matrix_keeps_its_codes_under_its_new_name(tmp_path):
    writer = Compressed("int-quantized", num_bits=8, strategy="channel")
    expected = save_matrix(tmp_path, writer, matrix(64, 64), "rwkv.blocks.0.attention.key", model_type="rwkv6")
    checkpoint = Checkpoint.open(tmp_path)
    name = "model.layers.0.attn.k_proj.weight"
    assert checkpoint.formats == {name: "q8"}
    np.testing.assert_allclose(decoded(checkpoint.read_codes(name, slice(0, 64))), expected, rtol=1e-3)


def test_an_adapter_of_rwkv7_is_merged(saved, tmp_path):
    folder = saved(RWKV7)[1]
    module = "model.layers.1.attn.k_proj"
    down, up = torch.randn(2, 42), torch.randn(42, 2)
    halves = {
        f"base_model.model.{module}.lora_{half}.weight": each for half, each in zip("AB", (down, up), strict=True)
    }
    save_file(halves, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": ["k_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    expected = Checkpoint.open(folder).read(f"{module}.weight") + 3 * (up @ down).numpy()
    np.testing.assert_allclose(Checkpoint.open(folder, adapter=tmp_path).read(f"{module}.weight"), expected, atol=1e-5)


def test_a_comparison_with_transformers_is_refused(saved):
    with pytest.raises(GorgonError, match="transformers has no model of the type 'rwkv7'"):
        load_in_transformers(Checkpoint.open(saved(RWKV7)[1]), torch.float32)


@pytest.mark.slow
def test_rwkv6_of_flash_linear_attention_has_narrower_keys(saved):
    model, folder = saved(FLA6)
    with load(folder) as engine:
        assert row_errors(engine.logits(TOKENS), tiny.reference_logits(model, TOKENS)).max() < 1e-3


@pytest.mark.slow
@each(RWKV6, RWKV7)
def test_a_quantised_gguf_reads_a_chat(llama_cpp, case, tmp_path):
    sizes = {"vocab_size": 65536, "hidden_size": 64, "attention_hidden_size": 64, "intermediate_size": 96}
    sizes |= {"head_size": 32} if case is RWKV6 else {"head_dim": 32, "value_dim": None}
    wide = as_in_llama_cpp(replace(case, config=case.config | sizes))
    model = wide.make()
    folder = wide.save(model, tmp_path / "checkpoint")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    edit_config(folder, eos_token_id=0)
    shutil.copy(vocabulary_file(), folder)
    path = tmp_path / "model.gguf"
    converter = llama_cpp.source / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, folder, "--outfile", path, "--outtype", "q8_0"], check=True)

    own = Tokenizer(Checkpoint.open(folder).text_folder)
    with Engine(path, speculation="off", threads=1, context_window_size=512) as engine:
        prompt = engine.tokenizer.encode_chat(CHAT)
        assert (prompt, engine.tokenizer.stop_ids) == (own.encode_chat(CHAT), own.stop_ids)
        assert np.median(row_errors(engine.logits(prompt), tiny.reference_logits(model, prompt))) < 0.1
