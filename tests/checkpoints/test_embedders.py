"""An embedder's files: what is refused, downloaded and bundled, and which commands take such a model."""

import shutil

import numpy as np
import pytest

from gorgon import Engine
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.embedders.description import describe
from gorgon.compiler.layers.weights import WeightScope
from gorgon.compiler.models import build_model
from gorgon.errors import GorgonError
from gorgon.evaluation.agreement import check_model
from gorgon.evaluation.pair import engine_pair
from gorgon.formats.embedder import EMBEDDER_FILE, EmbedderSpec
from gorgon.packaging.bundle import complete_bundle, write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.packaging.jit.preflight import lacks_chat_template
from gorgon.server.offers import read_offers
from gorgon.training.base import Base
from gorgon.training.calibration import calibrate
from tests.support.embedders import (
    BERT,
    BERT_RERANKER,
    NORMALIZE,
    ROBERTA,
    TEXTS,
    dense,
    load,
    pooling,
    with_modules,
    write_json,
)
from tests.support.folders import snapshot
from tests.support.hub import mock_hub
from tests.support.terminal import run


@pytest.mark.parametrize(
    ("modules", "settings", "message"),
    [
        ([pooling(), ("LSTM", {})], {}, "lists the module sentence_transformers.models.LSTM"),
        ([dense(42, 8)], {}, "has a Dense out of the order"),
        ([pooling(), NORMALIZE, dense(42, 8)], {}, "has a Dense out of the order"),
        ([], {}, "do not give one vector for a text"),
        ([pooling()], {"model_type": "CrossEncoder"}, "do not give one score for a pair"),
        ([pooling(pooling_mode="median")], {}, 'sets pooling_mode to "median"'),
        ([pooling(include_prompt="no")], {}, "give true or false"),
        ([("Pooling", None)], {}, "1_Pooling/config.json is missing"),
        ([pooling(), dense(41, 8)], {}, r"has shape \[8, 41\] where \[8, 42\] is needed"),
        ([pooling(), dense(42, 8, "activation.Mish")], {}, "sets activation_function"),
        ([pooling(), ("Normalize", {"module_input_name": "token_embeddings"})], {}, "sets module_input_name"),
        ([pooling()], {"transformer": {"max_seq_length": 0}}, "max_seq_length in .* is 0"),
        ([pooling()], {"transformer": {"query_expansion": {"length": 32}}}, "sets query_expansion"),
        ([pooling()], {"transformer": {"transformer_task": "fill-mask"}}, "sets transformer_task"),
        ([pooling()], {"default_prompt_name": "absent"}, "the name of one of its prompts"),
        ([pooling()], {"prompts": {"query": 3}}, "query in prompts in .* is 3"),
    ],
)
def test_what_is_not_implemented_is_refused_before_compiling(modules, settings, message, saved, tmp_path):
    folder = with_modules(saved(BERT)[1], tmp_path / "model", *modules, **settings)
    with pytest.raises(GorgonError, match=message):
        ModelBuild.make(folder)


@pytest.mark.parametrize(
    ("listed", "message"),
    [
        ({"type": "x"}, "is not a list of modules"),
        ([{"type": "sentence_transformers.models.Pooling", "path": "../other"}], "points outside its folder"),
        ([{"type": "sentence_transformers.models.Transformer", "path": "0_Transformer"}], "in its own folder"),
        ([{"type": "custom_st.Transformer", "path": ""}], "lists the module custom_st.Transformer"),
    ],
)
def test_a_bad_list_of_modules_is_named(listed, message, saved, tmp_path):
    folder = with_modules(saved(BERT)[1], tmp_path / "model")
    write_json(folder / "modules.json", listed)
    with pytest.raises(GorgonError, match=message):
        describe(Checkpoint.open(folder))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (BERT, {"is_decoder": True}),
        (BERT, {"position_embedding_type": "alibi"}),
        (BERT, {"auto_map": {"AutoModel": "own.Model"}}),
        (ROBERTA, {"pad_token_id": None}),
    ],
)
def test_a_config_that_changes_the_maths_is_refused(case, changes, saved):
    checkpoint = Checkpoint.open(saved(case)[1])
    checkpoint.config |= changes
    with pytest.raises(GorgonError, match=next(iter(changes))):
        describe(checkpoint)
        build_model(checkpoint.config, WeightScope("target", "f32"))


def test_an_edited_module_takes_effect(embedder_folder, embedder, tmp_path):
    folder = shutil.copytree(embedder_folder, tmp_path / "model")
    with load(folder) as engine:
        assert np.array_equal(engine.embed(TEXTS), embedder.embed(TEXTS))
    write_json(folder / "1_Pooling" / "config.json", {"pooling_mode": ["cls", "max"]})
    with load(folder) as engine:
        assert engine.embed(["a"]).shape == (1, 84)


def test_the_modules_are_downloaded_and_outlast_their_source(saved, tmp_path, monkeypatch):
    folder = with_modules(saved(BERT)[1], tmp_path / "model", pooling("cls_token"), dense(42, 8), NORMALIZE)
    files = snapshot(folder)
    unused = {"2_Dense/pytorch_model.bin": b"older", "onnx/model.onnx": b"other"}
    with load(folder) as engine:
        expected = engine.embed(TEXTS)
    with mock_hub({"org/embedder": files | unused}, tmp_path / "hub", monkeypatch), load("org/embedder") as engine:
        assert np.array_equal(engine.embed(TEXTS), expected)
        assert not [path for name in unused for path in tmp_path.glob(f"hub/*/snapshots/*/{name}")]
        assert "org/embedder" in run("models", "list").stdout
    shutil.rmtree(folder)
    with load(folder) as engine:
        assert np.array_equal(engine.embed(TEXTS), expected)


def test_a_bundle_keeps_the_modules(embedder_folder, embedder, tmp_path):
    bundle = tmp_path / "bundle"
    write_bundle(ModelBuild.make(embedder_folder, "f32", weights=False), bundle, library_only=True)
    for _ in range(2):  # the second time, the folder holds a whole bundle
        complete_bundle(str(embedder_folder), bundle)
    with Engine(bundle) as engine:
        assert EMBEDDER_FILE in engine.manifest.files
        assert np.array_equal(engine.embed(TEXTS, prompt_name="query"), embedder.embed(TEXTS, prompt_name="query"))
    assert [offer.tasks for offer in read_offers([str(bundle)] * 2, ["a", "b"], {}, [])] == [("embed",)] * 2


def test_a_later_version_of_the_file_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gorgon.formats.embedder.EMBEDDER_VERSION", 2)
        EmbedderSpec("embed", 8, ("mean",)).write(tmp_path)
    with pytest.raises(GorgonError, match="has version 2 and this Gorgon reads 1"):
        EmbedderSpec.read(tmp_path)


def test_check_compares_embeddings_and_scores(embedder_folder, saved, tmp_path):
    embeddings = check_model(str(embedder_folder), "f32", None, 600, tmp_path, 1)
    assert 0 < embeddings.relative_l2 < 1e-4
    assert embeddings.least_cosine > 0.9999
    assert np.load(tmp_path / "transformers.npy").shape == (embeddings.texts, 42)
    assert check_model(str(saved(BERT_RERANKER)[1]), "f32", None, 600, None, 1).largest_error < 1e-4


@pytest.mark.parametrize(
    "command",
    [
        lambda model: lacks_chat_template(model, None),
        lambda model: engine_pair(model, {"quantization": "f32"}).__enter__(),
        lambda model: calibrate(model, 64),
        Base,
        lambda model: Engine(model, speculation="eagle3"),
    ],
    ids=["chat", "bench", "calibrate", "train-heads", "a drafter"],
)
def test_what_needs_a_language_model_refuses_an_embedder(command, embedder_folder, tmp_path):
    with pytest.raises(GorgonError, match="is an embedding model, which writes no text"):
        command(str(shutil.copytree(embedder_folder, tmp_path / "model")))
