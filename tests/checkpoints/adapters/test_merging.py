"""A merged checkpoint is the model that peft runs, and the one that peft merges."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM

from gorgon import Engine
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.packaging.jit.ties import breaks_its_tie
from tests.checkpoints.adapters.training import SMALL, TOKENS, as_transformers, set_options, train
from tests.checkpoints.quantized.writers import SIZES, Gptq, quantize_model
from tests.support import gguf_models, tiny
from tests.support.families.case import all_cases
from tests.support.families.cases_dense import GPT2
from tests.support.families.cases_experts import GPT_OSS
from tests.support.families.cases_moe import GRANITE_MOE, MIXTRAL, QWEN3_MOE
from tests.support.numerics import assert_close, row_errors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, about the very options under test

EVERY = {"target_modules": "all-linear"}
EMBEDDING = {"target_modules": ["embed_tokens", "v_proj"]}
BOTH_ENDS = {"target_modules": ["embed_tokens", "lm_head"]}
OPTIONS = {
    "plain": EVERY,
    "rslora": EVERY | {"use_rslora": True},
    "patterns": EVERY
    | {
        "use_rslora": True,
        "rank_pattern": {"layers.1.mlp.up_proj": 2, "up_proj": 3, "proj": 9, "^model.layers.0.self_attn.[qk]_proj": 5},
        "alpha_pattern": {"v_proj": 20, r"1\.mlp\..*": 1},
    },
    "dora": EVERY | {"use_dora": True},
    "lora_bias": EVERY | {"lora_bias": True, "exclude_modules": ["lm_head"]},
    "all biases": {"bias": "all"},
    "its own biases": {"bias": "lora_only"},
    "modules_to_save": {"modules_to_save": ["input_layernorm", "down_proj", "lm_head"]},
    "both ends": BOTH_ENDS,
    "dora at both ends": BOTH_ENDS | {"use_dora": True},
    "tokens": {"trainable_token_indices": [200, 3]},
    "tokens by module": {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9, 4]}},
    "more tokens": {"resize": 280},
    "fewer tokens": {"resize": 260, **BOTH_ENDS},
}
# Options for a tied base, and whether they leave it tied.
TIED = {
    "untouched": ({}, True),
    "embedding": (EMBEDDING, False),
    "output": ({"target_modules": ["lm_head"]}, False),
    "saved embedding": ({"modules_to_save": ["embed_tokens"]}, False),
    "saved output": ({"modules_to_save": ["lm_head"]}, False),
    "saved and kept tied": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "embedding kept tied": (EMBEDDING | {"ensure_weight_tying": True}, None),  # as far as rounding allows
    "tokens": ({"trainable_token_indices": [200, 3]}, True),
    "different tokens": ({"trainable_token_indices": {"embed_tokens": [7], "lm_head": [9]}}, False),
    "resized": ({"resize": 280}, True),
    "resized with tokens": ({"resize": 280, "trainable_token_indices": [270, 3]}, True),
    "resized and saved": ({"resize": 280, "modules_to_save": ["embed_tokens"]}, False),
    "resized with a LoRA": ({"resize": 280, **EMBEDDING}, False),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    models = {tied: tiny.make_model(**SMALL, tie_word_embeddings=tied) for tied in (False, True)}
    return {tied: (model, tiny.save(model, tmp_path_factory.mktemp("base"))) for tied, model in models.items()}


def assert_merges(base, adapted, tmp_path, weights_too=True):
    checkpoint = Checkpoint.open(base, adapter=tmp_path / "adapter")
    ours = as_transformers(checkpoint, type(adapted.get_base_model()), tmp_path / "merged")
    expected = tiny.reference_logits(adapted, TOKENS)
    assert row_errors(tiny.reference_logits(ours, TOKENS), expected).max() < 1e-4
    if weights_too:
        torch.testing.assert_close(ours.state_dict(), adapted.merge_and_unload().state_dict())
    return checkpoint


@pytest.mark.parametrize("name", OPTIONS)
def test_options(bases, tmp_path, name):
    model, base = bases[False]
    assert_merges(base, train(model, tmp_path / "adapter", **OPTIONS[name]), tmp_path)


@pytest.mark.parametrize("name", TIED)
def test_a_tied_base(bases, tmp_path, name):
    model, base = bases[True]
    options, stays_tied = TIED[name]
    # peft's own merge writes a change of either matrix into both, so only its logits count here.
    checkpoint = assert_merges(base, train(model, tmp_path / "adapter", **options), tmp_path, weights_too=False)
    if stays_tied is not None:
        assert (checkpoint.config["tie_word_embeddings"] and not breaks_its_tie(checkpoint)) == stays_tied


@pytest.mark.parametrize("case", [case for case in all_cases() if case.auto_class], ids=lambda case: case.name)
def test_every_family(saved, tmp_path, case):
    model, base = saved(case)
    # peft refuses the matrices that Mamba's fused kernels read directly.
    targets = ["in_proj", "q_proj"] if case.model_type.startswith(("mamba", "nemotron_h")) else "all-linear"
    if "moe_latent_size" in case.config:
        targets += ["fc1_latent_proj", "fc2_latent_proj"]
    adapted = train(model, tmp_path / "adapter", target_modules=targets)
    assert_merges(base, adapted, tmp_path, weights_too=case.name != "phi3-vision")  # transformers lacks its tower


def test_dora_on_gpt2s_transposed_matrices(saved, tmp_path):
    model, base = saved(GPT2)
    options = {"target_modules": ["c_attn", "c_proj", "wpe"], "fan_in_fan_out": True, "use_dora": True}
    assert_merges(base, train(model, tmp_path / "adapter", **options), tmp_path)


@pytest.mark.parametrize("case", [MIXTRAL, GRANITE_MOE], ids=["apart", "stacked"])
@pytest.mark.parametrize("stacks", [["gate_up_proj", "down_proj"], ["gate_up_proj"], ["down_proj"]], ids="+".join)
def test_target_parameters(saved, tmp_path, case, stacks):
    model, base = saved(case)
    parameters = [*(f"experts.{stack}" for stack in stacks), "gate.weight" if case is MIXTRAL else "router.weight"]
    patterns = {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"weight": 1, "gate_up_proj": 9}}
    assert_merges(base, train(model, tmp_path / "adapter", target_parameters=parameters, **patterns), tmp_path)


def test_experts_whose_inputs_come_first_and_are_as_many_as_their_outputs(tmp_path):
    model = replace(GPT_OSS, config=GPT_OSS.config | {"intermediate_size": GPT_OSS.config["hidden_size"]}).make()
    base = tiny.save(model, tmp_path / "base")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    assert_merges(base, train(model, tmp_path / "adapter", target_parameters=stacks), tmp_path)


@pytest.mark.parametrize("width", [21, 37], ids=["square", "oblong"])
def test_experts_as_peft_saved_them_before_0_19(tmp_path, width):
    model = replace(QWEN3_MOE, config=QWEN3_MOE.config | {"moe_intermediate_size": width}).make()
    base = tiny.save(model, tmp_path / "base")
    adapted = train(model, tmp_path / "adapter", target_parameters=["experts.gate_up_proj"])
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = load_file(path)
    count = model.config.num_experts
    for name in [name for name in tensors if "experts.lora_A" in name]:
        partner = name.replace("lora_A", "lora_B")
        a = tensors[name].unflatten(0, (count, -1))
        b = tensors[partner].unflatten(1, (-1, count))
        tensors[name] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[partner] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, path)
    set_options(tmp_path / "adapter", peft_version="0.18.1")
    assert_merges(base, adapted, tmp_path)


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_that_were_modules_of_their_own(tmp_path, stacked):
    """transformers 4 had a linear layer for each."""
    model = MIXTRAL.make()
    base = tiny.save(model, tmp_path / "base", save_original_format=not stacked)
    width = model.config.intermediate_size
    a = torch.randn(2, model.config.hidden_size)
    b = torch.randn(width, 2)
    module = "base_model.model.model.layers.1.block_sparse_moe.experts.3.w3"
    save_file({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 1}))
    ours = as_transformers(Checkpoint.open(base, adapter=tmp_path), type(model), tmp_path / "merged")
    model.model.layers[1].mlp.experts.gate_up_proj.data[3, width:] += b @ a / 2
    torch.testing.assert_close(ours.state_dict(), model.state_dict())


def test_a_pickled_state_dict_of_a_compiled_model(bases, tmp_path):
    model, base = bases[False]
    adapted = train(model, tmp_path / "adapter", use_dora=True, modules_to_save=["lm_head"])
    (tmp_path / "adapter" / "adapter_model.safetensors").unlink()
    state = {f"_orig_mod.{name}": each for name, each in adapted.state_dict().items() if ".default" in name}
    torch.save(state, tmp_path / "adapter" / "adapter_model.bin")
    assert_merges(base, adapted, tmp_path)


def test_a_quantised_base_keeps_the_codes_that_the_adapter_leaves(tmp_path):
    model = quantize_model(tiny.make_model(**SIZES), tmp_path / "base", Gptq())
    adapted = train(model, tmp_path / "adapter", target_modules=["o_proj"])
    checkpoint = assert_merges(tmp_path / "base", adapted, tmp_path)
    rows = slice(0, 32)
    assert checkpoint.stored_as == "gptq"
    assert checkpoint.formats.keys() == checkpoint.base.formats.keys()
    for name, format in checkpoint.formats.items():
        codes = checkpoint.read_codes(name, rows)
        if "o_proj" in name:
            assert (format, codes) == ("q8", None)
        else:
            assert format == "q4"
            np.testing.assert_array_equal(codes.codes, checkpoint.base.read_codes(name, rows).codes)
    assert "2 quantised matrices" in checkpoint.conversion_note


def test_a_gguf_base(tmp_path):
    """Its queries and keys are stored in another order, and its one table is also its output layer."""
    metadata, tensors = gguf_models.llama(GGMLQuantizationType.Q4_0, hidden=64)
    base = gguf_models.write(tmp_path / "base.gguf", metadata, tensors)
    model = as_transformers(Checkpoint.open(base), LlamaForCausalLM, tmp_path / "floats")
    adapted = train(model, tmp_path / "adapter", target_modules=["q_proj", "k_proj"], modules_to_save=["lm_head"])
    checkpoint = assert_merges(base, adapted, tmp_path)
    widened = {name.split(".")[-2] for name, format in checkpoint.formats.items() if format != "q4"}
    assert widened == {"q_proj", "k_proj"}
    assert checkpoint.read_codes("model.embed_tokens.weight", slice(0, 1)).format == "q4"
    assert checkpoint.read_codes("lm_head.weight", slice(0, 1)) is None
    assert checkpoint.text_folder == checkpoint.base.text_folder


def test_the_engine_gives_pefts_logits(tiny_model, tiny_folder, plain, tmp_path):
    adapted = train(tiny_model, tmp_path, **EVERY, use_dora=True, modules_to_save=["lm_head"])
    set_options(tmp_path, base_model_name_or_path=str(tiny_folder))
    expected = tiny.reference_logits(adapted, TOKENS)
    assert row_errors(plain.logits(TOKENS), expected).min() > 0.1
    for model, adapter in ((tiny_folder, tmp_path), (tmp_path, None)):
        with Engine(model, "f32", "off", adapter=adapter) as engine:
            assert_close(engine.logits(TOKENS), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["embedding", "different tokens", "resized with tokens"])
def test_the_engine_on_a_tied_base(bases, tmp_path, name):
    model, base = bases[True]
    adapted = train(model, tmp_path, **TIED[name][0])
    with Engine(base, "f32", "off", adapter=tmp_path) as engine:
        assert row_errors(engine.logits(TOKENS), tiny.reference_logits(adapted, TOKENS)).max() < 1e-4


@pytest.mark.slow
def test_the_engine_on_a_quantised_base(tmp_path):
    model = quantize_model(tiny.make_model(**SIZES), tmp_path / "base", Gptq())
    adapted = train(model, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    with Engine(tmp_path / "base", speculation="off", adapter=tmp_path / "adapter") as engine:
        assert np.median(row_errors(engine.logits(TOKENS), tiny.reference_logits(adapted, TOKENS))) < 0.04
