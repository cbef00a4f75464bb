"""Package configs such as MLC's own apps have are accepted, and a fault in any entry costs no download of weights."""

import json

import pytest
from transformers import AutoModelForCausalLM, MistralConfig

from gorgon import Engine, GorgonError
from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.backends.cpu.platforms import HOST
from gorgon.evaluation.agreement import Agreement
from gorgon.packaging.apps.config import PackageConfig
from gorgon.packaging.apps.entries import CheckedEntry
from tests.checkpoints import mlc_writer, test_mlc
from tests.packaging.apps.projects import keep_one_variant
from tests.support import tiny
from tests.support.drafters.layouts import edit_config
from tests.support.hub import mock_hub

# The families, quantisations and overrides that the configs of MLC's Android and iOS apps combine.
APP_ENTRIES = [
    ("phi3", "q4f16_0", {"prefill_chunk_size": 128}),
    ("qwen3", "q0f16", {"prefill_chunk_size": 128, "context_window_size": 2048}),
    ("gemma2", "q4f16_1", {}),
    ("mistral", "q4f16_1", {"sliding_window_size": 768, "prefill_chunk_size": 256}),
    ("mistral", "q3f16_1", {"prefill_chunk_size": 128, "context_window_size": 768}),
    ("llama", "q3f16_1", {}),
    ("phi", "q4f16_1", {}),
]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def converted(folder, family, quantization):
    model = test_mlc.make(family)
    if family == "mistral":  # as v0.3, which has no window of its own
        model = tiny.randomise(
            AutoModelForCausalLM.from_config(MistralConfig(**test_mlc.SIZES, sliding_window=None)), 1
        )
    model.config.max_position_embeddings = 4096
    mlc_writer.convert(model, folder, quantization)
    if family == "phi":
        mlc_writer.as_phi_msft(folder)
    if family == "mistral":
        test_mlc.edit_json(folder / "mlc-chat-config.json", lambda fields: fields.update(context_window_size=4096))
    return files_of(folder)


@pytest.fixture(scope="module")
def app_repos(tmp_path_factory):
    return {
        f"mlc-ai/{family}-{quantization}-MLC": converted(tmp_path_factory.mktemp(family), family, quantization)
        for family, quantization, _ in APP_ENTRIES
    }


@pytest.fixture
def hub(app_repos, tmp_path, monkeypatch):
    with mock_hub(dict(app_repos), tmp_path / "hub", monkeypatch) as server:
        yield server


def app_entries():
    return [
        {
            "model": f"HF://mlc-ai/{family}-{quantization}-MLC",
            "model_id": f"{family}-{quantization}",
            "overrides": given,
        }
        for family, quantization, given in APP_ENTRIES
    ]


def checked(project):
    config = PackageConfig.read(project.config)
    return [CheckedEntry.check(config, index, (HOST,), Cache()) for index in range(len(config.models))]


def weights_sent(hub):
    return [name for name in hub.sent if name.endswith((".bin", ".safetensors"))]


def test_the_entries_of_mlcs_apps_pass_the_checks_without_their_weights(project, hub):
    project.configure("android", *app_entries())
    assert [entry.context for entry in checked(project)] == [None, 2048, None, 768, 768, None, None]
    assert hub.sent and not weights_sent(hub)


@pytest.mark.slow
def test_they_are_packaged_and_answer(project, hub, monkeypatch, tmp_path):
    keep_one_variant(monkeypatch)
    package = project.package("host", *app_entries())
    assert [model.manifest.limits.context for model in package.models] == [4096, 2048, 4096, 768, 768, 4096, 4096]
    for model in package.models:
        name = model.entry.model_id
        reference = test_mlc.in_transformers(Checkpoint.open(model.entry.model), tmp_path / name)
        with Engine(project.dist / "bundle" / name, threads=1) as engine:
            agreement = Agreement.between(
                engine.logits(tiny.prompt(24)), tiny.reference_logits(reference, tiny.prompt(24))
            )
        # Groups of 40 are rounded again to 4 bits, where the others keep their values or get 8.
        assert agreement.relative_l2 < (0.3 if "q3" in name else 0.06), name


@pytest.mark.parametrize(
    ("own_window", "overrides", "context"),
    [
        (None, {"sliding_window_size": 100}, 100),
        (None, {"sliding_window_size": 100, "attention_sink_size": 4}, 100),
        (None, {"sliding_window_size": 100, "context_window_size": 90}, 90),
        (None, {"sliding_window_size": 9999}, None),
        (200, {"sliding_window_size": 100}, 100),
        (100, {"sliding_window_size": 100}, None),
        (100, {"sliding_window_size": 100, "attention_sink_size": 4}, 100),
    ],
)
def test_a_window_that_the_model_lacks_ends_the_context(project, caplog, own_window, overrides, context):
    edit_config(project.checkpoint, model_type="mistral", sliding_window=own_window)
    project.configure("android", {"overrides": overrides})
    assert checked(project)[0].context == context
    assert ("ends the context at 100 tokens" in caplog.text) == (context == 100)


def changed(files, name, **changes):
    return {**files, name: json.dumps({**json.loads(files[name]), **changes})}


YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 512}
WORD_LEVEL = {"type": "WordLevel", "vocab": {"<s>": 0}, "unk_token": "<s>"}


@pytest.mark.parametrize(
    ("file", "changes", "entry", "message"),
    [
        ("config.json", {"model_type": "rwkv"}, {}, "unknown architecture"),
        ("config.json", {"hidden_act": "relu"}, {}, "'relu'"),
        ("config.json", {"rope_parameters": {"rope_theta": None}}, {}, "rope_theta"),
        ("config.json", {"rope_parameters": YARN}, {"overrides": {"context_window_size": 1025}}, "the model has 1024"),
        ("tokenizer.json", {"model": WORD_LEVEL}, {}, "WordLevel"),
        ("config.json", {}, {"model": "org/absent"}, "org/absent"),
        ("config.json", {}, {"draft": "org/absent"}, "org/absent"),
        ("config.json", {}, {"adapter": "org/absent"}, "org/absent"),
        ("config.json", {}, {"draft": "org/first", "speculation": "off"}, "uses no"),
        ("tokenizer.json", {"model": WORD_LEVEL}, {"model": "org/first", "draft": "org/last"}, "tokenizers differ"),
        ("config.json", {"rms_norm_eps": -1}, {"model": "org/first", "draft": "org/last"}, "rms_norm_eps"),
        ("config.json", {}, {"model_lib": "old"}, "old.tar is missing"),
    ],
)
def test_a_fault_in_the_last_entry_is_found_before_any_weights_are_fetched(project, hub, file, changes, entry, message):
    hub.repos["org/first"] = files_of(project.checkpoint)
    hub.repos["org/last"] = changed(hub.repos["org/first"], file, **changes)
    libraries = {"old": "old.tar"} if "model_lib" in entry else {}
    entries = {"model": "org/first"}, {"model": "org/last", "model_id": "last", **entry}
    with pytest.raises(GorgonError, match=message):
        project.package("android", *entries, model_lib_path_for_prepare_libs=libraries)
    assert hub.sent and not weights_sent(hub)


def test_a_drafter_of_the_wrong_kind_costs_only_its_own_weights(project, hub):
    hub.repos["org/draft"] = files_of(project.checkpoint)
    last = {"model_id": "last", "draft": "org/draft", "speculation": "eagle3"}
    with pytest.raises(GorgonError, match="needs speculation='model'"):
        project.package("android", app_entries()[0], last)
    assert weights_sent(hub) == ["model.safetensors"]
