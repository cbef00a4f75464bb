"""GGUFs that the gguf package wrote: their tensors, shards, older forms and refusals."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Kind
from transformers import LlamaConfig, LlamaForCausalLM

from gorgon import Engine, GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.layers.rope import Rope
from gorgon.compiler.models import with_defaults
from tests.support import tiny
from tests.support.gguf_models import EXPERTS, HEADS, KV_HEADS, TOKENS, as_transformers, decoded, llama, write

QUERIES = "model.layers.0.self_attn.q_proj.weight"
ONES = (Kind.F32, np.ones(32, np.float32))


@pytest.fixture
def opened(tmp_path):
    def open_with(metadata=(), tensors=(), model=None):
        own_metadata, own_tensors = model or llama()
        kept = {name: tensor for name, tensor in (own_tensors | dict(tensors)).items() if tensor is not None}
        return Checkpoint.open(write(tmp_path / "model.gguf", own_metadata | dict(metadata), kept))

    return open_with


def assert_same(checkpoint, other):
    assert checkpoint.config == other.config and checkpoint.shapes == other.shapes
    for name in checkpoint.shapes:
        np.testing.assert_array_equal(checkpoint.read(name), other.read(name), err_msg=name)


@pytest.mark.parametrize(
    ("kind", "format"),
    [(Kind.F32, "f16"), (Kind.BF16, "f16"), (Kind.Q4_0, "q4"), (Kind.Q4_K, "q4_offset"), (Kind.Q6_K, "q6_halves")],
    ids=lambda value: getattr(value, "name", value),
)
def test_floats_and_codes_have_transformers_names_and_order(opened, kind, format):
    model = llama(kind, hidden=256)
    checkpoint = opened(model=model)
    expected = as_transformers(model[1])
    assert checkpoint.shapes == {name: values.shape for name, values in expected.items()}
    assert checkpoint.formats == {name: format for name, values in expected.items() if values.ndim == 2}
    assert checkpoint.stored_as == kind.name and checkpoint.conversion_note is None
    for name, values in expected.items():
        for rows in (slice(None), slice(5, 70), slice(100, 3, -7), slice(9, 9), slice(120, 10**6)):
            np.testing.assert_array_equal(checkpoint.read(name, rows), values[rows], strict=True)
            codes = checkpoint.read_codes(name, rows)
            assert (codes is None) == (format == "f16" or values.ndim == 1)
            if codes is not None:
                np.testing.assert_allclose(decoded(codes), values[rows], atol=1e-7)


def test_a_file_of_mixed_types_keeps_them_and_runs_as_transformers_does(tmp_path):
    metadata, tensors = llama(Kind.Q4_K, hidden=256, token_embd=Kind.Q6_K, ffn_down=Kind.Q8_0)
    path = write(tmp_path / "model.gguf", metadata | {"general.file_type": 15}, tensors)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": len(TOKENS)}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    config = LlamaConfig(**sizes, **heads, rope_theta=500.0, rms_norm_eps=1e-5, tie_word_embeddings=True)
    state = {name: torch.tensor(values) for name, values in as_transformers(tensors).items()}
    reference = LlamaForCausalLM.from_pretrained(None, config=config, state_dict=state)
    tokens = tiny.prompt(30)
    with Engine(path, speculation="off", threads=1) as engine:
        assert {recipe.format for recipe in engine.manifest.recipes} == {"vector", "q4_offset", "q6_halves", "q8"}
        logits = engine.logits(tokens)
        assert engine.generate("abab", max_tokens=1).prompt_tokens == 2
    expected = tiny.reference_logits(reference, tokens)
    assert np.linalg.norm(logits - expected) < 0.03 * np.linalg.norm(expected)


def test_a_type_without_a_format_is_dequantised_with_a_note_of_the_sizes(opened):
    model = llama(Kind.Q8_0, hidden=256, attn_q=Kind.TQ2_0, attn_output=Kind.TQ2_0)
    checkpoint = opened(model=model)
    assert checkpoint.formats[QUERIES] == "q4" and checkpoint.read_codes(QUERIES, slice(0, 1)) is None
    np.testing.assert_array_equal(checkpoint.read(QUERIES), as_transformers(model[1])[QUERIES])
    assert "TQ2_0 matrices" in checkpoint.conversion_note
    assert "into q4 and go from 0.03 MB to 0.07 MB" in checkpoint.conversion_note


@pytest.mark.parametrize("up", [Kind.Q4_0, Kind.Q5_0], ids=["alike", "mixed"])
def test_experts_are_stacked_from_either_layout(opened, tmp_path, up):
    metadata, tensors = llama(Kind.Q4_0, experts=True, ffn_up_exps=up)
    stacked = opened(model=(metadata, tensors))
    gates, ups = (dequantize(*tensors[f"blk.0.ffn_{part}_exps.weight"][::-1]) for part in ("gate", "up"))
    expected = np.concatenate([gates, ups], axis=1)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert stacked.config["model_type"] == "mixtral"
    np.testing.assert_array_equal(stacked.read(name, slice(1, 3)), expected[1:3])
    codes = stacked.read_codes(name, slice(1, 3))
    if up == Kind.Q4_0:
        np.testing.assert_array_equal(decoded(codes), expected[1:3])
    else:
        assert codes is None and stacked.formats[name] == "q8" and "Q4_0, Q5_0" in stacked.conversion_note

    for part in ("gate", "up", "down"):
        kind, data = tensors.pop(f"blk.0.ffn_{part}_exps.weight")
        tensors |= {f"blk.0.ffn_{part}.{expert}.weight": (kind, data[expert]) for expert in range(EXPERTS)}
    assert_same(Checkpoint.open(write(tmp_path / "older.gguf", metadata, tensors)), stacked)


def test_an_older_file_gets_llama_cpps_defaults(tmp_path):
    metadata, tensors = llama()
    absent = {"llama.rope.freq_base": None, "llama.attention.head_count_kv": None}
    older = {"llama.rope.scale_linear": 4.0, "llama.expert_count": 0, "llama.expert_used_count": 0}
    square = {f"blk.0.attn_{part}.weight": tensors["blk.0.attn_q.weight"] for part in "kv"}
    path = write(tmp_path / "model.gguf", metadata | absent | older | {"general.alignment": 256}, tensors | square)
    data = path.read_bytes()
    path.write_bytes(data[:4] + (2).to_bytes(4, "little") + data[8:])
    checkpoint = Checkpoint.open(path)
    assert checkpoint.config["rope_parameters"] == {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}
    assert checkpoint.config["num_key_value_heads"] == HEADS and checkpoint.config["rms_norm_eps"] == 1e-5
    np.testing.assert_array_equal(checkpoint.read(QUERIES), as_transformers(tensors)[QUERIES])


def test_keys_without_an_effect_on_text_are_passed_over(opened):
    neutral = {"llama.attention.causal": True, "llama.attention.clamp_kqv": 0.0, "llama.expert_weights_scale": 1.0}
    images = {"llama.vision.block_count": 27, "llama.mm.tokens_per_image": 256}
    assert opened(neutral | images).config == opened().config


def test_biases_that_a_file_leaves_out_are_zeros(opened):
    bias = {"blk.0.attn_q.bias": (Kind.F32, np.arange(32, dtype=np.float32))}
    checkpoint = opened(tensors=bias)
    name = QUERIES.replace("weight", "bias")
    assert checkpoint.config["attention_bias"] and not checkpoint.config["mlp_bias"]
    np.testing.assert_array_equal(checkpoint.read(name), as_transformers(bias)[name])
    np.testing.assert_array_equal(checkpoint.read("model.layers.0.self_attn.o_proj.bias"), np.zeros(32))


def test_a_llama_with_a_window_is_a_mistral(opened):
    config = opened({"llama.attention.sliding_window": 64}).config
    assert (config["model_type"], config["sliding_window"]) == ("mistral", 64)


def test_frequency_factors_a_linear_scale_and_a_magnitude_combine(opened):
    factors = np.float32([1, 1.5, 3, 7])
    scaling = {"llama.rope.scaling.factor": 2.0, "llama.rope.scaling.attn_factor": 1.25}
    config = opened(scaling, {"rope_freqs.weight": (Kind.F32, factors)}).config
    rope = Rope.from_config(with_defaults(config), head_size=8)
    np.testing.assert_allclose(rope.frequencies[:4], 500 ** (-np.arange(4) / 4) / factors / 2, rtol=1e-6)
    assert rope.magnitude == 1.25 and rope.long_after == rope.context == 512


@pytest.mark.parametrize(
    ("metadata", "source"),
    [
        ({"general.name": "SmolLM2 135M Instruct"}, "SmolLM2-135M-Instruct"),
        ({"general.name": "Qwen3 4B", "general.organization": "Qwen"}, "Qwen/Qwen3-4B"),
        ({"general.name": "x", "general.source.repo_url": "https://huggingface.co/org/model"}, "org/model"),
        ({"general.name": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}, None),
        ({"general.name": "D:\\models"}, None),
    ],
)
def test_the_file_says_what_it_was_made_from(opened, metadata, source):
    assert opened(metadata).config.get("_name_or_path") == source


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.architecture": "arwkv7"}, {}, "unknown architecture 'arwkv7'.*llama, mamba"),
        ({"general.architecture": "clip"}, {}, "mmproj"),
        ({"general.type": "mmproj"}, {}, "mmproj"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"general.type": "imatrix", "general.architecture": None}, {}, "imatrix"),
        ({}, dict.fromkeys(llama()[1]), "a vocabulary and no weights"),
        ({"llama.attention.causal": False}, {}, "attention.causal' to False"),
        ({"llama.attention.max_alibi_bias": 8.0}, {}, "max_alibi_bias' to 8.0"),
        ({"llama.a_later_key": "on"}, {}, "a_later_key"),
        ({"llama.attention.value_length": 4}, {}, "value_length to 4"),
        ({"llama.rope.dimension_count": 4}, {}, "dimension_count to 4"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "scaling.type to 'dynamic'"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "rope_factors_long"),
        ({"llama.block_count": 2, "llama.attention.head_count": [4, 8]}, {}, r"head_count to \[4, 8\]"),
        ({"llama.attention.head_count_kv": 3}, {}, "head_count_kv is 3"),
        ({"llama.embedding_length": None}, {}, "embedding_length is missing"),
        ({"llama.embedding_length": 64}, {}, r"'token_embd.weight' has the shape \[259, 32\]"),
        ({"llama.rope.freq_base": float("nan")}, {}, "freq_base is nan"),
        ({"tokenizer.ggml.tokens": [*TOKENS, "abc"]}, {}, "260 tokens, and embeddings for 259"),
        ({}, {"blk.0.ffn_norm.weight": None}, "no tensor 'blk.0.ffn_norm.weight'"),
        ({}, {"blk.0.attn_q.scale": ONES}, "holds the tensor 'blk.0.attn_q.scale'"),
        ({}, {"rope_freqs.weight": (Kind.F32, np.zeros(4, np.float32))}, "rope_freqs.weight' does not hold positive"),
        ({}, {"blk.0.attn_q.weight": (Kind.Q8_1, np.zeros((32, GGML_QUANT_SIZES[Kind.Q8_1][1]), np.uint8))}, "as Q8_1"),
    ],
)
def test_what_would_be_another_model_is_refused_by_name(opened, metadata, tensors, words):
    with pytest.raises(GorgonError, match=f"model.gguf .*{words}"):
        opened(metadata, tensors)


def test_a_big_endian_file_is_refused(tmp_path):
    with pytest.raises(GorgonError, match=r"model\.gguf is big-endian"):
        Checkpoint.open(write(tmp_path / "model.gguf", *llama(), big_endian=True))


def split(folder, **model):
    folder.mkdir()
    write(folder / "model.gguf", *llama(**model), split_max_tensors=4, small_first_shard=True)
    return sorted(folder.iterdir())


def test_any_shard_opens_the_whole_model(opened, tmp_path):
    shards = split(tmp_path / "split")
    assert len(shards) == 4
    for shard in shards:
        checkpoint = Checkpoint.open(shard)
        assert checkpoint.weight_paths() == shards
        assert_same(checkpoint, opened())
        assert checkpoint.fingerprint() == opened().fingerprint()


def test_shards_that_are_missing_cut_swapped_or_renamed_are_named(tmp_path):
    shards = split(tmp_path / "split")
    Checkpoint.open(shards[0])  # what this caches must not hide the damage
    data = shards[2].read_bytes()
    shards[2].write_bytes(data[:-40])
    with pytest.raises(GorgonError, match=f"{shards[2].name} is cut short"):
        Checkpoint.open(shards[0])
    shards[2].write_bytes(shards[1].read_bytes())
    with pytest.raises(GorgonError, match=f"{shards[2].name} is shard 2 of 4"):
        Checkpoint.open(shards[0])
    shards[2].write_bytes(split(tmp_path / "other", experts=True)[2].read_bytes())
    with pytest.raises(GorgonError, match=f"{shards[2].name} does not belong"):
        Checkpoint.open(shards[0])
    shards[2].unlink()
    with pytest.raises(GorgonError, match=f"{shards[2].name} is missing; put all 4 shards"):
        Checkpoint.open(shards[0])
    with pytest.raises(GorgonError, match=r"alone\.gguf is shard 1 of 4.*-00001-of-00004\.gguf"):
        Checkpoint.open(shards[0].rename(tmp_path / "alone.gguf"))


def test_a_file_that_shrinks_while_it_is_read_is_named(opened, tmp_path):
    checkpoint = opened()
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(GorgonError, match=r"model\.gguf was cut short"):
        checkpoint.read(QUERIES)


def test_a_cached_checkpoint_reads_from_many_threads(opened, tmp_path):
    first = opened(model=llama(Kind.Q4_0))
    again = Checkpoint.open(tmp_path / "model.gguf")
    with ThreadPoolExecutor(4) as pool:
        for name, values in zip(again.shapes, pool.map(again.read, again.shapes), strict=True):
            np.testing.assert_array_equal(values, first.read(name))


def test_a_second_opening_parses_nothing_and_ignores_the_files_beside_it(opened, tmp_path):
    (tmp_path / "tokenizer.json").write_text("not this model's")
    (tmp_path / "config.json").write_text("nor this")
    first = opened()
    code = (
        "import sys; from gorgon.checkpoints.checkpoint import Checkpoint; c = Checkpoint.open(sys.argv[1]); "
        "c.config, c.shapes, c.formats, c.text_files(); print(c.fingerprint(), c.tokenizer_fingerprint()); "
        "print(*sorted({'gguf', 'torch', 'transformers'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.gguf"], text=True)
    assert output.split() == [first.fingerprint(), first.tokenizer_fingerprint()]


@pytest.mark.parametrize("policy", ["OFF", "READONLY"])
def test_it_opens_where_nothing_may_be_cached(opened, monkeypatch, tmp_path, policy):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GORGON_JIT_POLICY", policy)
    assert opened().config["hidden_size"] == 32
    assert not (tmp_path / "home").exists()
