"""Checkpoints converted by MLC LLM."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import transformers
from safetensors.numpy import save_file

from gorgon import Engine, GorgonError
from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.evaluation.agreement import check_model
from gorgon.formats.weights import PANEL, WEIGHT_FORMATS
from gorgon.packaging.apps.text_table import cached_text_table
from gorgon.packaging.jit.build import write_text_files
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.checkpoints import mlc_writer
from tests.support import tiny

SIZES = {
    "vocab_size": 267,
    "hidden_size": 72,
    "intermediate_size": 105,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "pad_token_id": None,
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
FAMILIES = {
    "llama": {"head_dim": 20, "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    "qwen3": {"head_dim": 16},
    "gemma2": {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 9, "final_logit_softcapping": 7.0},
    "gemma3_text": {"head_dim": 16, "sliding_window": 5, "num_hidden_layers": 6},
    "phi": {"layer_norm_eps": 0.02, "rope_theta": 300.0, "partial_rotary_factor": 0.34},
    "phi3": {},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 104},
    "qwen2_moe": {**EXPERTS, "shared_expert_intermediate_size": 50},
    "qwen3_moe": {**EXPERTS, "head_dim": 16, "norm_topk_prob": True},
}


def make(family):
    config = transformers.CONFIG_MAPPING[family](**{**SIZES, **FAMILIES[family]})
    return tiny.randomise(transformers.AutoModelForCausalLM.from_config(config), seed=1)


def in_transformers(checkpoint, folder):
    folder.mkdir()
    save_file({name: checkpoint.read(name).copy() for name in checkpoint.shapes}, folder / "model.safetensors")
    write_text_files(checkpoint, folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama-q4f16_1-MLC")
    mlc_writer.convert(make("llama"), folder, "q4f16_1")
    return folder


@pytest.fixture
def copy(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


def edit_json(path, change):
    fields = json.loads(path.read_text())
    change(fields)
    path.write_text(json.dumps(fields))


@pytest.mark.parametrize("family", FAMILIES)
def test_config_and_tensors_give_the_original_model_back(family, tmp_path):
    model, tokens = make(family), tiny.prompt(24)
    mlc_writer.convert(model, tmp_path / "mlc")
    restored = in_transformers(Checkpoint.open(tmp_path / "mlc"), tmp_path / "restored")
    expected = tiny.reference_logits(model, tokens)
    np.testing.assert_allclose(tiny.reference_logits(restored, tokens), expected, atol=1e-4 * np.abs(expected).max())


def test_microsofts_first_config_of_phi_means_the_same(tmp_path):
    model, tokens = make("phi"), tiny.prompt(24)
    mlc_writer.convert(model, tmp_path / "mlc")
    mlc_writer.as_phi_msft(tmp_path / "mlc")
    restored = in_transformers(Checkpoint.open(tmp_path / "mlc"), tmp_path / "restored")
    expected = tiny.reference_logits(model, tokens)
    np.testing.assert_allclose(tiny.reference_logits(restored, tokens), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        *product(["llama", "qwen2_moe", "phi", "phi3"], ["q0f16", "q3f16_0", "q3f16_1", "q4f16_0", "q4f16_1"]),
        *product(["llama"], ["q0bf16", "q4bf16_0", "q4bf16_1", "q4f16_2", "q4f32_1"]),
    ],
)
def test_every_quantization_reads_as_the_values_that_mlc_computes_with(family, quantization, tmp_path):
    meant = mlc_writer.convert(make(family), tmp_path, quantization)
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.default_quantization == ("q8" if quantization.startswith("q0") else "q4")
    assert bool(checkpoint.conversion_note) == quantization.startswith("q3")
    read = mlc_writer.mlc_tensors({name: checkpoint.read(name) for name in checkpoint.shapes}, family)
    assert read.keys() == meant.keys()
    for name, values in read.items():  # MLC rounds float32 to bfloat16 as it writes
        np.testing.assert_allclose(values, meant[name], rtol=2**-8 if quantization == "q4f32_1" else 0, atol=0)
    for name in checkpoint.shapes:
        for rows in (slice(1, 9), slice(20, 1000), slice(1000, 1001), slice(None, None, -2)):
            np.testing.assert_array_equal(checkpoint.read(name, rows), checkpoint.read(name)[rows])


def unpack_q4(packed, shape):
    format = WEIGHT_FORMATS["q4"]
    panels, groups, _ = packed.shape
    octets = packed[..., : format.scales_start].copy().view(np.uint8).reshape(panels, groups, -1, PANEL, 4)
    levels = np.stack([octets & 15, octets >> 4], axis=3).astype(np.float32) - 8
    scales = packed[..., format.scales_start :].copy().view(np.float16)
    values = levels * scales[:, :, None, None, :, None]
    return values.transpose(0, 4, 1, 2, 3, 5).reshape(panels * PANEL, -1)[: shape[0], : shape[1]]


@pytest.mark.parametrize("quantization", ["q4f16_1", "q4bf16_1", "q4f32_1"])
def test_4_bit_groups_survive_requantising_exactly(quantization, tmp_path):
    mlc_writer.convert(make("llama"), tmp_path, quantization)
    checkpoint = Checkpoint.open(tmp_path)
    for name in (name for name in checkpoint.shapes if "proj" in name):
        values = checkpoint.read(name)
        np.testing.assert_array_equal(unpack_q4(WEIGHT_FORMATS["q4"].encode(values), values.shape), values)


def test_the_engine_runs_one_in_q4_with_its_stop_tokens_and_defaults(converted, tmp_path):
    tokens = tiny.prompt(24)
    expected = tiny.reference_logits(in_transformers(Checkpoint.open(converted), tmp_path / "restored"), tokens)
    with Engine(converted, speculation="off", threads=1) as engine:
        assert (engine.manifest.quantization, engine.context_window_size) == ("q4", 256)
        assert np.linalg.norm(engine.logits(tokens) - expected) < 0.04 * np.linalg.norm(expected)
        assert engine.tokenizer.stop_ids == {tiny.EOS, 77}
        assert engine.tokenizer.generation_defaults == {"temperature": 0.0, "top_p": 0.9}


def test_gorgon_check_compares_one_with_transformers(converted):
    assert check_model(str(converted), "auto", None, 32, None, threads=1).relative_l2 < 0.04


def test_the_conversation_template_stands_in_for_a_missing_chat_template(copy, tmp_path):
    def prompt(*turns):
        write_text_files(Checkpoint.open(copy), tmp_path)
        ids = Tokenizer(tmp_path).encode_chat([{"role": role, "content": text} for role, text in turns])
        return transformers.AutoTokenizer.from_pretrained(tmp_path).decode(ids)

    assert prompt(("user", "Hi")) == "<s>user: Hi</s><s>assistant: "
    (copy / "chat_template.jinja").unlink()
    assert prompt(("user", "Hi")) == '<s>[SYS]Be "brief".[/SYS]\n<Hi> [/INST]\n'
    chat = ("system", "S"), ("user", "A"), ("assistant", "B"), ("user", "C")
    assert prompt(*chat) == "<s>[SYS]S[/SYS]\n<A> [/INST] B</s>[INST] <C> [/INST]\n"
    assert cached_text_table(Checkpoint.open(copy), Cache()).is_file()  # it is verified as it is exported


def test_the_older_index_name_and_a_stray_config_json_change_nothing(converted, copy):
    (copy / "tensor-cache.json").rename(copy / "ndarray-cache.json")
    (copy / "config.json").write_text("{}")
    old, new = Checkpoint.open(copy), Checkpoint.open(converted)
    assert (old.config, old.fingerprint()) == (new.config, new.fingerprint())


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("mlc-chat-config.json", lambda c: c.update(quantization="q4f16_ft"), "quantization 'q4f16_ft'"),
        ("mlc-chat-config.json", lambda c: c.update(quantization="q3f16_1"), "does not fit mlc-chat-config.json"),
        ("mlc-chat-config.json", lambda c: c.update(quantization="q0f16"), "does not fit mlc-chat-config.json"),
        (
            "mlc-chat-config.json",
            lambda c: c["model_config"].update(position_embedding_base="n/a"),
            "model_config.position_embedding_base in .*mlc-chat-config.json",
        ),
        ("mlc-chat-config.json", lambda c: c.update(model_type="rwkv6"), "model_type 'rwkv6'"),
        ("mlc-chat-config.json", lambda c: c.update(model_config=[]), "no valid model_config"),
        ("mlc-chat-config.json", lambda c: c.update(quantization="q4f16_0"), "does not fit mlc-chat-config.json"),
        ("mlc-chat-config.json", lambda c: c["model_config"].update(num_key_value_heads=3), "qkv_proj.* does not fit"),
        ("tensor-cache.json", lambda c: c["records"][0].update(dataPath="../x.bin"), "points outside its folder"),
        ("tensor-cache.json", lambda c: c["records"][0].update(dataPath="x.bin"), "x.bin is missing"),
        ("tensor-cache.json", lambda c: c["records"][0].update(nbytes=10**6), "params_shard_0.bin has .* bytes"),
        ("tensor-cache.json", lambda c: c["records"][0]["records"][0].update(byteOffset=10**6), "is damaged at"),
        ("tensor-cache.json", lambda c: c["records"][0]["records"][0].update(dtype="int4"), "as 'int4'"),
        ("tensor-cache.json", lambda c: c.update(records={}), "has no records"),
    ],
)
def test_a_fault_is_named(copy, file, change, message):
    edit_json(copy / file, change)
    with pytest.raises(GorgonError, match=message):
        Checkpoint.open(copy).shapes  # noqa: B018
