"""SmolLM2-135M-Instruct as llama.cpp's own tools quantise and split it, wherever a checkpoint is taken."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from gguf import GGUFReader
from transformers import AutoModelForCausalLM

from gorgon import Engine
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.hub import locate
from gorgon.evaluation.agreement import Agreement
from gorgon.packaging.apps.package import build_package
from tests.packaging.apps.projects import chat_tokens, keep_one_variant, output_of
from tests.support import tiny
from tests.support.gguf_models import as_transformers

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"
CHAT = [{"role": "user", "content": QUESTION}]
GREEDY = {"max_tokens": 24, "temperature": 0}


@pytest.fixture(scope="module")
def path(llama_cpp, real_model):
    return llama_cpp.gguf(real_model, "Q4_K_M")


@pytest.fixture(scope="module")
def engine(path):
    with Engine(path, speculation="off", threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def answer(engine):
    return engine.generate(CHAT, **GREEDY)


def test_it_gives_the_logits_of_its_dequantised_weights(engine, answer, path, real_model):
    model = AutoModelForCausalLM.from_pretrained(locate(real_model), dtype=torch.float32)
    tensors = {tensor.name: (tensor.tensor_type, tensor.data) for tensor in GGUFReader(path).tensors}
    floats = as_transformers(tensors, model.config.num_attention_heads, model.config.num_key_value_heads)
    model.load_state_dict({name: torch.tensor(values) for name, values in floats.items()}, strict=False)
    text = " ".join((Path(__file__).parents[3] / "LICENSE").read_text().split())
    tokens = engine.tokenizer.encode(text)[:200]
    assert Agreement.between(engine.logits(tokens), tiny.reference_logits(model, tokens)).mean_kl < 0.005
    assert Checkpoint.open(path).stored_as == "Q4_K_M" and "Paris" in answer.text


def test_llama_cpps_shards_and_their_merger_are_the_same_model(llama_cpp, path, answer, tmp_path):
    program = llama_cpp.program("llama-gguf-split")
    output_of(program, "--split-max-size", "40M", "--no-tensor-first-split", path, tmp_path / "model")
    shards = sorted(tmp_path.iterdir())
    assert len(shards) > 3
    output_of(program, "--merge", shards[0], tmp_path / "merged.gguf")
    assert Checkpoint.open(tmp_path / "merged.gguf").fingerprint() == Checkpoint.open(path).fingerprint()
    with Engine(shards[2], speculation="off", threads=1) as engine:
        assert engine.generate(CHAT, **GREEDY).token_ids == answer.token_ids


def test_a_type_without_a_format_runs_and_says_what_it_costs(llama_cpp, real_model, tmp_path, caplog):
    # With few rows that are a multiple of 256, only the down projections can be Q3_K.
    path = tmp_path / "model.gguf"
    output_of(llama_cpp.program("llama-quantize"), llama_cpp.gguf(real_model, "f16"), path, "Q3_K_S", 1)
    with Engine(path, speculation="off", threads=1) as engine:
        assert "Paris" in engine.generate(CHAT, **GREEDY).text
    assert "Q3_K matrices" in caplog.text


def test_its_bundle_runs_without_it(path, answer, tmp_path):
    copy = shutil.copy(path, tmp_path / "copy.gguf")
    command = [sys.executable, "-m", "gorgon", "compile", copy, "--speculation", "off", "-o", tmp_path / "bundle"]
    output_of(*command, timeout=1200)
    copy.unlink()
    with Engine(tmp_path / "bundle", threads=1) as engine:
        assert engine.generate(CHAT, **GREEDY).token_ids == answer.token_ids


def test_its_package_answers_in_c(path, answer, tmp_path, monkeypatch):
    keep_one_variant(monkeypatch)
    entry = {"model": str(path), "model_id": "small", "bundle_weight": True, "speculation": "off"}
    config = tmp_path / "mlc-package-config.json"
    config.write_text(json.dumps({"device": "host", "model_list": [entry]}))
    build_package(config, tmp_path / "dist", False)
    program = tmp_path / "dist" / "bin" / "gorgon-chat"
    assert chat_tokens(program, tmp_path / "dist" / "bundle" / "small", question=QUESTION) == answer.token_ids


def test_it_drafts_for_the_checkpoint_that_it_was_made_from(path, real_model):
    with Engine(real_model, speculation="off", threads=1) as plain:
        expected = plain.generate(CHAT, **GREEDY)
    with Engine(real_model, draft=path, draft_rows=4, threads=1) as engine:
        assert engine.manifest.drafter.kind == "model"
        output = engine.generate(CHAT, **GREEDY)
    assert output.token_ids == expected.token_ids and output.tokens_per_step > 1.5


def test_a_cached_start_does_not_parse_the_file(path):
    code = "import sys, gorgon; gorgon.Engine(sys.argv[1]).close(); print('gguf' in sys.modules)"
    assert [output_of(sys.executable, "-c", code, path, timeout=1200).strip() for _ in range(2)][-1] == "False"
