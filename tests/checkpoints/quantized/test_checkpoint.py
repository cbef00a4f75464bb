"""What is refused, widened and noted, and whole models through the engine."""

import json
import logging
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import CompressedTensorsConfig

from gorgon import Engine
from gorgon.checkpoints import convert
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.errors import GorgonError
from gorgon.formats.weights import INTEGER_FORMATS
from tests.checkpoints.quantized.test_layouts import MXFP4, NVFP4, PACKED
from tests.checkpoints.quantized.writers import (
    MODULE,
    SIZES,
    WEIGHT,
    Awq,
    Compressed,
    Fp8,
    Gptq,
    StaticFp8,
    matrix,
    quantize_model,
    save,
    save_matrix,
)
from tests.support import tiny
from tests.support.families.case import all_cases
from tests.support.families.cases_dense import GPT2, ROPE
from tests.support.families.cases_experts import QWEN3_NEXT, QWEN35_MOE_ALONE
from tests.support.families.cases_moe import QWEN3_MOE
from tests.support.numerics import row_errors

INT4 = Compressed(PACKED, num_bits=4, group_size=32)
INT8 = Compressed("int-quantized", num_bits=8, strategy="channel")


def refusal(action):
    with pytest.raises(GorgonError) as caught:
        action()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def named(module, parts):
    return {f"{module}.{part}": tensor for part, tensor in parts.items()}


@pytest.mark.parametrize(
    ("settings", "word"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "exl2"}, "exl2"),
        ({"quant_method": "awq", "version": "gemv_fast"}, "gemv_fast"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "marlin"),
        ({"quant_method": "gptq", "bits": 5}, "5 bits"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "hadamard"),
        ({"quant_method": "gptq", "group_size": "128"}, "malformed"),
        (INT4.settings | {"format": "marlin-24"}, "marlin-24"),
        (INT4.settings | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (INT4.settings | {"transform_config": {"config_groups": {"R3": {"type": "hadamard"}}}}, "transform"),
        (INT4.settings | {"config_groups": [1]}, "malformed"),
        ("awq", "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_need_only_the_config(tmp_path, settings, word):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    assert word in refusal(lambda: Checkpoint.open(tmp_path, weights=False))


def test_mlx_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization": {"bits": 4, "group_size": 64}}))
    assert "MLX" in refusal(lambda: Checkpoint.open(tmp_path, weights=False))


@pytest.mark.parametrize("writer", [Awq(), Awq("gemv"), Gptq(desc_act=True), INT4, INT8, NVFP4, Fp8()], ids=repr)
def test_any_missing_or_misshapen_part_is_named(tmp_path, writer):
    parts, _ = writer(matrix(64, 128))
    for index, (part, tensor) in enumerate(parts.items()):
        damaged = [parts | {part: torch.cat([tensor] * 3)[1:]}, parts | {part: tensor.to(torch.bool)}]
        if part != "g_idx":  # which the first GPTQ checkpoints lack
            damaged.append({name: each for name, each in parts.items() if name != part})
        for kind, stored in enumerate(damaged):
            folder = save(tmp_path / f"{index}-{kind}", named(MODULE, stored), writer.settings)
            assert MODULE in refusal(lambda folder=folder: Checkpoint.open(folder).shapes)


@pytest.mark.parametrize(
    ("change", "word"),
    [({"g_idx": torch.full((128,), 4)}, "g_idx"), ({"scales": torch.full((4, 64), torch.nan)}, "not finite")],
)
def test_impossible_values_are_named(tmp_path, change, word):
    parts, _ = Gptq()(matrix(64, 128))
    checkpoint = Checkpoint.open(save(tmp_path, named(MODULE, parts | change), Gptq().settings))
    assert word in refusal(lambda: checkpoint.read(WEIGHT))


@pytest.mark.parametrize("factor", [1e-5, 1e8])
def test_scales_beyond_float16_keep_their_weights(tmp_path, factor):
    expected = save_matrix(tmp_path, INT4, matrix(64, 128) * factor)
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.formats == {WEIGHT: "f32"}
    assert "float16" in checkpoint.conversion_note
    np.testing.assert_array_equal(checkpoint.read(WEIGHT), expected)


def test_a_few_vanishing_scales_are_counted(tmp_path):
    weights = matrix(64, 128)
    weights[3] *= 1e-7
    save_matrix(tmp_path, INT4, weights)
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.formats == {WEIGHT: "q4"}
    assert "4 scales" in checkpoint.conversion_note


def test_matrices_that_are_joined_share_a_format_that_holds_them_all(tmp_path):
    writers = {
        "a.q_proj": Gptq(sym=False),
        "a.v_proj": Gptq(bits=8, group_size=64),
        "a.o_proj": Gptq(),
        "a.experts.0.w2": Gptq(),
        "a.experts.1.w2": Gptq(sym=False),
    }
    written = {module: writer(matrix(64, 128)) for module, writer in writers.items()}
    stored = {name: each for module, (parts, _) in written.items() for name, each in named(module, parts).items()}
    settings = Gptq().settings | {"dynamic": {r"+:.*\.v_proj": {"bits": 8, "group_size": 64}, "-:lm_head": {}}}
    checkpoint = Checkpoint.open(save(tmp_path, stored, settings))
    formats = [checkpoint.formats[f"{module}.weight"] for module in writers]
    assert formats == ["q8", "q8", "q4", "q4_offset", "q4_offset"]
    for module, (_, expected) in written.items():
        codes = checkpoint.read_codes(f"{module}.weight", slice(0, 64))
        np.testing.assert_allclose(INTEGER_FORMATS[codes.format].dequantize(codes), expected, atol=1e-7)


def test_schemes_for_activations_and_kv_are_noted(tmp_path):
    parts, _ = INT8(matrix(64, 128))
    settings = INT8.settings | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    settings["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}
    extras = {f"{MODULE}.input_scale": torch.ones(1), "model.layers.0.self_attn.k_scale": torch.ones(1)}
    checkpoint = Checkpoint.open(save(tmp_path, named(MODULE, parts) | extras, settings))
    assert list(checkpoint.shapes) == [WEIGHT]
    assert "activations and the K/V cache" in checkpoint.conversion_note


def test_compressed_tensors_that_were_saved_as_floats(tmp_path):
    stored = {WEIGHT: matrix(64, 128), f"{WEIGHT}_scale": torch.ones(64, 4)}
    checkpoint = Checkpoint.open(save(tmp_path, stored, INT4.settings | {"quantization_status": "frozen"}))
    assert (checkpoint.shapes, checkpoint.formats) == ({WEIGHT: (64, 128)}, {})


def test_identity_follows_the_scheme_and_the_weights(tmp_path):
    for name, seed in (("first", 0), ("copy", 0), ("other", 1)):
        save_matrix(tmp_path / name, Gptq(), matrix(64, 128, seed=seed))
    first, copy, other = (Checkpoint.open(tmp_path / name) for name in ("first", "copy", "other"))
    assert first.fingerprint() == copy.fingerprint() != other.fingerprint()
    config = {"quantization_config": Gptq(checkpoint_format="gptq_v2").settings}
    (tmp_path / "first" / "config.json").write_text(json.dumps(config))
    assert Checkpoint.open(tmp_path / "first").stamp() != first.stamp()


@pytest.mark.parametrize(("preset", "label"), [("W4A16_ASYM", "int4"), ("W8A8", "int8"), ("FP8_DYNAMIC", "fp8")])
def test_a_model_as_compressed_tensors_saves_it_and_transformers_loads_it(tmp_path, preset, label):
    model = tiny.make_model(**SIZES | {"hidden_size": 128, "head_dim": 32})
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", "re:.*o_proj"])
    apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.unflatten(1, (module.weight_scale.shape[1], -1))
            scales, zeros = calculate_qparams(groups.amin(2), groups.amax(2), module.quantization_scheme.weights)
            module.weight_scale.data = scales
            module.weight_zero_point.data = zeros
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save(model, tmp_path)
    compressor.update_config(tmp_path)

    loaded = type(model).from_pretrained(tmp_path, quantization_config=CompressedTensorsConfig(run_compressed=False))
    expected = {name: each for name, each in loaded.state_dict().items() if name.endswith(("weight", "bias"))}
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.stored_as == label
    assert len(checkpoint.formats) == 12
    torch.testing.assert_close({name: torch.from_numpy(checkpoint.read(name)) for name in checkpoint.shapes}, expected)


def assert_logits(folder, reference, quantization="auto", rounding=0.04):
    tokens = tiny.prompt(24)
    with Engine(folder, quantization, "off", threads=1) as engine:
        errors = row_errors(engine.logits(tokens), tiny.reference_logits(reference, tokens))
    # Activations are rounded to 8 bits. Rounding the weights to 4 bits a second time would add about 0.1.
    assert errors.max() < 1e-4 if quantization == "f32" else np.median(errors) < rounding


@pytest.mark.parametrize(
    "writer",
    [
        Awq(),
        *(pytest.param(each, marks=pytest.mark.slow) for each in (Gptq(), Gptq(bits=8), Gptq(desc_act=True))),
        *(pytest.param(each, marks=pytest.mark.slow) for each in (Gptq(bits=8, sym=False), INT4, MXFP4, NVFP4, Fp8())),
    ],
    ids=repr,
)
def test_the_engine_gives_transformers_logits(tmp_path, caplog, writer):
    reference = quantize_model(tiny.make_model(**SIZES), tmp_path, writer)
    with caplog.at_level(logging.WARNING):
        assert_logits(tmp_path, reference)
    note = Checkpoint.open(tmp_path).conversion_note
    notes = [record.getMessage() for record in caplog.records if record.name == convert.__name__]
    assert notes == ([note] if note else [])


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["auto", "f32"])
def test_experts_in_the_engine(tmp_path, quantization):
    sizes = {**SIZES, "moe_intermediate_size": 32, "num_experts": 4, "decoder_sparse_step": 1}
    model = replace(QWEN3_MOE, config=QWEN3_MOE.config | sizes).make()
    assert_logits(tmp_path, quantize_model(model, tmp_path, Gptq(sym=False)), quantization)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "writer", "quantization"),
    [(QWEN3_NEXT, Awq(), "auto"), (QWEN35_MOE_ALONE, Fp8(), "f32")],
    ids=["qwen3_next-awq", "qwen3_5_moe-fp8"],
)
def test_a_delta_net_with_experts(tmp_path, case, writer, quantization):
    widths = [
        "linear_key_head_dim",
        "linear_value_head_dim",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
    ]
    sizes = {**SIZES, **dict.fromkeys(widths, 32), "num_hidden_layers": 3, "rope_parameters": ROPE}
    model = replace(case, config=case.config | sizes | {"num_experts": 3}).make()  # all are chosen, so none ties
    reference = quantize_model(model, tmp_path, writer, re.compile(r"_proj(_qkv|_z|_qkvz)?\.weight$").search)
    assert_logits(tmp_path, reference, quantization, rounding=0.1)  # 8 bits move this model's logits by 0.05


@pytest.mark.slow
def test_ministral_3_with_its_static_scales(tmp_path):
    [case] = (case for case in all_cases() if case.name == "mistral3")
    wanted = re.compile(r"language_model\..*_proj\.weight$").search
    assert_logits(tmp_path, quantize_model(case.make(), tmp_path, StaticFp8(), wanted), "f32")
    assert Checkpoint.open(tmp_path).formats


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["auto", "f32"])
def test_gpt2_whose_matrices_have_their_inputs_first(tmp_path, quantization):
    model = replace(GPT2, config=GPT2.config | {"n_embd": 64, "n_head": 4, "n_inner": 96}).make()
    reference = quantize_model(model, tmp_path, Gptq(), lambda name: ".c_" in name and name.endswith("weight"))
    assert_logits(tmp_path, reference, quantization)
