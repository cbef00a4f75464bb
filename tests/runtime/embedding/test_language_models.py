"""A decoder that embeds or reranks is a language model too, if it has an output layer."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.embedders import tasks_of
from gorgon.errors import GorgonError, PromptTooLong
from gorgon.packaging.apps.text_export import TEXT_TABLE
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.support.files import read_json
from tests.support.embedders import QWEN3, QWEN3_CLASSIFIER, load, pooling, with_modules, write_json
from tests.support.folders import snapshot
from tests.support.hub import mock_hub
from tests.support.server import serving, user
from tests.support.terminal import run

PROMPT = "A prompt of more than twenty tokens"
GREEDY = {"max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def both(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoders") / "both"
    return with_modules(tiny_folder, folder, pooling("lasttoken"), transformer={"max_seq_length": 20})


def assert_same_language_model(engine, plain):
    ids = plain.tokenizer.encode(PROMPT)
    assert engine.context_window_size == plain.context_window_size
    assert engine.generate(PROMPT, **GREEDY).token_ids == plain.generate(PROMPT, **GREEDY).token_ids
    assert np.array_equal(engine.logits(ids), plain.logits(ids))


def test_one_engine_generates_and_embeds(both, plain):
    with load(both) as engine:
        assert engine.tasks == ("embed", "generate")
        assert np.array_equal(engine.embed(["short"])[0], plain.features(plain.tokenizer.encode("short"))[-1, 0])
        assert_same_language_model(engine, plain)
        with pytest.raises(PromptTooLong, match="the model takes 20"):
            engine.embed([PROMPT])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [{"type": "custom.Module", "path": ""}], "lists the module custom.Module"),
        ("config_sentence_transformers.json", [], "config_sentence_transformers.json"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "sets do_lower_case"),
    ],
)
def test_a_file_that_cannot_be_followed_refuses_only_embeddings(name, content, message, tiny_folder, plain, tmp_path):
    folder = with_modules(tiny_folder, tmp_path / "model", pooling())
    write_json(folder / name, content)
    with load(folder) as engine:
        assert_same_language_model(engine, plain)
        with pytest.raises(GorgonError, match=message):
            engine.embed(["a"])


def test_a_classifier_generates_if_it_has_an_output_layer(tiny_folder, plain, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    classifier = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    write_json(folder / "config.json", read_json(folder / "config.json") | classifier)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"score.weight": tensors["model.norm.weight"][None].clone()}, folder / "model.safetensors")
    with load(folder) as engine:
        assert engine.rerank("a", ["b"]).shape == (1,)
        assert_same_language_model(engine, plain)


@pytest.mark.parametrize("weights", [False, True])
def test_a_decoder_without_an_output_layer_is_known_early(weights, saved, tmp_path):
    embedder = with_modules(saved(QWEN3)[1], tmp_path / "model", pooling())
    assert tasks_of(Checkpoint.open(embedder, weights)) == ("embed",)
    assert tasks_of(Checkpoint.open(saved(QWEN3_CLASSIFIER)[1], weights)) == ("rerank",)


def test_an_app_refuses_a_decoder_whose_config_promises_an_output_layer(saved, tmp_path):
    folder = with_modules(saved(QWEN3)[1], tmp_path / "model", pooling())
    write_json(folder / "config.json", read_json(folder / "config.json") | {"architectures": ["Qwen3ForCausalLM"]})
    config = tmp_path / "mlc-package-config.json"
    write_json(config, {"device": "host", "model_list": [{"model": str(folder), "model_id": "m"}]})
    result = run("package", "--package-config", config, "-o", tmp_path / "dist")
    assert "is an embedding model, which writes no text" in result.stderr


@pytest.mark.extended
def test_a_bundle_serves_both_routes_and_the_embedded_runtime(both, tmp_path):
    bundle = tmp_path / "bundle"
    write_bundle(ModelBuild.make(both, "f32", "off"), bundle)
    assert (bundle / TEXT_TABLE).is_file()
    with serving(bundle, "--threads", 1) as server:
        [entry] = server.http.get("/v1/models").json()["data"]
        assert entry["tasks"] == ["embed", "generate"]
        assert server.http.post("/v1/embeddings", json={"input": "a"}).is_success
        assert server.http.post("/v1/chat/completions", json={"messages": user(), "max_tokens": 1}).is_success


def test_a_download_without_the_modules_loads_offline(both, tmp_path, monkeypatch):
    """Earlier releases fetched none of them."""
    with mock_hub({"org/both": snapshot(both)}, tmp_path / "hub", monkeypatch):
        (Checkpoint.open("org/both").folder / "modules.json").unlink()
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert tasks_of(Checkpoint.open("org/both")) == ("generate",)
