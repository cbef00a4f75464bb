"""Every family, through llama.cpp's own converter, against transformers."""

import numpy as np
import pytest
import torch
from gguf import GGUFReader
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from gorgon import Engine
from gorgon.checkpoints.adapters.names import Places
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.embedder_files import ENCODER_HEADS
from gorgon.checkpoints.gguf.families import ARCHITECTURES
from gorgon.checkpoints.gguf.header import read_header
from gorgon.compiler.models import FAMILIES, with_defaults
from tests.checkpoints.gguf.cases import CASES, FUSED, QWEN3_NEXT, QWEN35, QWEN35_MOE, WIDE_CASES
from tests.support import tiny
from tests.support.families.running import TOKENS, load
from tests.support.gguf_converter import convert
from tests.support.gguf_models import decoded, write
from tests.support.gguf_mutations import ODD_VALUES, check_config, is_refused

pytestmark = pytest.mark.slow


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def contents(path):
    """Returns a file's metadata and tensors, as `write` takes them."""
    reader = GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (tensor.tensor_type, np.array(tensor.data)) for tensor in reader.tensors}


def assert_same_model(checkpoint, plain):
    assert checkpoint.config == plain.config and checkpoint.shapes == plain.shapes
    for name in plain.shapes:
        np.testing.assert_array_equal(checkpoint.read(name), plain.read(name), err_msg=name)


@pytest.fixture(scope="module")
def files(llama_cpp, saved, tmp_path_factory):
    """The GGUFs, by their case and their kind."""
    folder = tmp_path_factory.mktemp("gguf")
    options = {(case, "f32"): ["--outtype", "f32"] for case in [*CASES, *WIDE_CASES]}
    options |= {(case, "q8_0"): ["--outtype", "q8_0"] for case in WIDE_CASES}
    options |= {(case, "fused"): ["--outtype", "f32", "--fuse-qkv", "--fuse-gate-up-exps"] for case in FUSED}
    paths = {(case, kind): folder / f"{case.name}-{kind}.gguf" for case, kind in options}
    convert(llama_cpp.source, [[saved(key[0])[1], "--outfile", paths[key], *options[key]] for key in options])
    return paths


def test_the_cases_cover_every_family_and_architecture(files):
    # llama.cpp does not convert MiMo-7B, whose published GGUFs are of the architecture qwen2. Nor has it LFM3,
    # Phi-3 vision or the class of gemma4_unified_text. Gemma 4's assistant is tested with the drafters.
    elsewhere = {"mimo", "lfm3", "phi3_v", "gemma4_unified_text", *ENCODER_HEADS}  # see test_embedders.py
    assert {case.model_type for case in CASES} == set(FAMILIES) - elsewhere
    converted = {read_header(path).metadata["general.architecture"] for path in files.values()}
    assert converted == set(ARCHITECTURES) - {"gemma4-assistant", "bert"}


@each([case for case in CASES if case.auto_class])
def test_transformers_makes_the_same_model_of_the_config_and_the_tensors(case, saved, files):
    checkpoint = Checkpoint.open(files[case, "f32"])
    config = with_defaults(checkpoint.config)
    tensors = {name: torch.tensor(checkpoint.read(name)) for name in checkpoint.shapes if not name.startswith("mtp.")}
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values())
    expected = tiny.reference_logits(saved(case)[0], TOKENS)
    np.testing.assert_allclose(tiny.reference_logits(model, TOKENS), expected, atol=1e-3)


@each(CASES)
def test_the_compiled_model_gives_transformers_logits(case, saved, files):
    with load(files[case, "f32"]) as engine:
        np.testing.assert_allclose(engine.logits(TOKENS), tiny.reference_logits(saved(case)[0], TOKENS), atol=2e-3)


@each(FUSED)
def test_fused_tensors_are_taken_apart(case, files):
    fused, plain = (Checkpoint.open(files[case, kind]) for kind in ("fused", "f32"))
    assert len(read_header(files[case, "fused"]).tensors) < len(read_header(files[case, "f32"]).tensors)
    assert_same_model(fused, plain)


def test_qwen3_next_from_before_its_projections_were_cut(saved, files, tmp_path):
    metadata, tensors = contents(files[QWEN3_NEXT, "f32"])
    original = Checkpoint.open(saved(QWEN3_NEXT)[1])
    for layer in (0, 2):
        kind, _ = tensors.pop(f"blk.{layer}.attn_qkv.weight")
        del tensors[f"blk.{layer}.attn_gate.weight"]
        packed = original.read(f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight")
        tensors[f"blk.{layer}.ssm_in.weight"] = (kind, packed)
    older = Checkpoint.open(write(tmp_path / "older.gguf", metadata, tensors))
    assert_same_model(older, Checkpoint.open(files[QWEN3_NEXT, "f32"]))


@each(CASES)
def test_odd_values_of_any_key_are_refused_or_make_a_valid_config(case, files, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_JIT_POLICY", "OFF")
    metadata, tensors = contents(files[case, "f32"])
    path = tmp_path / "model.gguf"
    assert not is_refused(write(path, metadata, tensors))
    rng = np.random.default_rng(0)
    for key in [key for key in metadata if key.startswith(metadata["general.architecture"])]:
        for index in rng.choice(len(ODD_VALUES), 6, replace=False):
            if not is_refused(write(path, metadata | {key: ODD_VALUES[index]}, tensors)):
                check_config(path)


@each(WIDE_CASES)
def test_codes_are_rearranged_as_the_floats_are(case, files):
    quantized, exact = (Checkpoint.open(files[case, kind]) for kind in ("q8_0", "f32"))
    matrices = [name for name, format in quantized.formats.items() if format == "q8"]
    split_groups = [name for name in matrices if "out_proj" in name and case.variant == "narrow_heads"]
    assert len(matrices) > len(quantized.formats) / 2
    assert bool(quantized.conversion_note) == bool(split_groups)
    for name in matrices:
        values = quantized.read(name)
        np.testing.assert_allclose(values, exact.read(name), atol=abs(values).max() / 200, err_msg=name)
        np.testing.assert_array_equal(quantized.read(name, slice(1, 35)), values[1:35], err_msg=name)
        codes = quantized.read_codes(name, slice(1, 35))
        assert (codes is None) == (name in split_groups)
        if codes is not None:
            outputs_first = values.T if case.model_type == "gpt2" and ".h." in name else values
            np.testing.assert_array_equal(decoded(codes), outputs_first[1:35], err_msg=name)


@each(WIDE_CASES)
def test_a_quantised_file_runs_close_to_transformers(case, saved, files):
    with Engine(files[case, "q8_0"], speculation="off", threads=1, context_window_size=512) as engine:
        logits = engine.logits(TOKENS[:40])
    expected = tiny.reference_logits(saved(case)[0], TOKENS[:40])
    # The median, because rounding sends a few tokens to other experts. The same rounding in torch gives up to 0.1.
    assert np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.15


@each([QWEN35, QWEN35_MOE])
def test_the_mtp_layer_is_the_checkpoints_and_drafts(case, saved, files):
    original = Checkpoint.open(saved(case)[1])
    checkpoint = Checkpoint.open(files[case, "f32"])
    names = {name for name in original.shapes if name.startswith("mtp.")}
    places = dict(zip(names, map(Places(checkpoint.shapes).find, names), strict=True))  # a GGUF stacks the experts
    assert "mtp.fc.weight" in names
    assert {place.name for place in places.values()} == {name for name in checkpoint.shapes if name.startswith("mtp.")}
    for name, place in places.items():
        values = checkpoint.read(place.name)
        if place.expert is not None:
            values = values[place.expert, place.first_row :][: place.shape[0]]
        np.testing.assert_allclose(values, original.read(name), atol=1e-6, err_msg=name)
    options = {"max_tokens": 20, "ignore_eos": True, "temperature": 0}
    with load(files[case, "f32"]) as plain:
        expected = plain.generate(TOKENS[:30], **options).token_ids
    with Engine(files[case, "f32"], "f32", threads=1, context_window_size=512) as engine:
        assert engine.manifest.drafter.kind == "mtp"
        assert engine.generate(TOKENS[:30], **options).token_ids == expected
