"""A converted model runs without its source, and what a new conversion makes stale goes."""

import json
import os
import shutil

import pytest

from gorgon import Engine, GorgonError
from gorgon.cache import Cache
from gorgon.formats.manifest import Manifest
from gorgon.packaging.jit import build, recording, stale
from gorgon.packaging.jit.build import ModelBuild
from tests.checkpoints.adapters.training import set_options, train
from tests.checkpoints.quantized.test_checkpoint import INT8
from tests.checkpoints.quantized.writers import quantize_model
from tests.packaging.models.conftest import answer, kinds, models
from tests.support import gguf_models
from tests.support.folders import snapshot


@pytest.mark.parametrize("delete", [shutil.rmtree, lambda folder: (folder / "model.safetensors").unlink()])
def test_a_deleted_folder_runs_by_any_spelling_of_its_path(own, expected, delete, hub, monkeypatch):
    monkeypatch.chdir(own.parents[1])
    answer(own)
    delete(own)
    for name in (own, "mine/final", "./mine/final/"):  # the second looks like a hub id
        assert answer(name) == expected
    assert answer(own, speculation="off") == expected
    assert hub.requests == []
    with pytest.raises(GorgonError, match=r"final is gone, and these settings need it.*quantization=f32"):
        answer(own, quantization="q4")
    with pytest.raises(GorgonError, match="final is gone"):
        answer(own, draft="maker/heads")


def test_a_damaged_source_is_not_passed_over(own):
    answer(own)
    (own / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(GorgonError, match="cut short"):
        answer(own)


def test_without_its_source_a_damaged_library_is_compiled_again_and_damaged_weights_never_run(own, home, expected):
    answer(own)
    shutil.rmtree(own)
    next(home.glob("jit/library-*/model.so")).unlink()
    assert answer(own) == expected
    weights = next(home.glob("jit/weights-*/weights.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(GorgonError, match="neither a folder"):
        answer(own)


@pytest.mark.slow
def test_another_kv_format_needs_no_source(own):
    with Engine(own, kv_cache="f16") as engine:
        before = engine.manifest.kv_format
    shutil.rmtree(own)
    with Engine(own, quantization="q8", kv_cache="q8") as engine:
        assert (before, engine.manifest.kv_format) == ("f16", "q8")
        assert engine.generate("Hi", max_tokens=2).token_ids
    assert kinds() == ["library", "library", "weights"]


def test_the_drafter_runs_too_unless_it_has_changed(own, drafters, expected, tmp_path):
    heads = shutil.copytree(drafters("eagle3-original")[0], tmp_path / "heads")
    answer(own, draft=heads)
    shutil.rmtree(own)
    with Engine(own, "f32", draft=heads, draft_rows=8, threads=1) as engine:
        assert "drafter" in engine.generate("Hi", max_tokens=20, ignore_eos=True).sources
    os.utime(heads / "model.safetensors")
    with pytest.raises(GorgonError, match="final is gone"):
        answer(own, draft=heads)
    shutil.rmtree(heads)
    assert answer(own, draft=heads) == answer(own, draft="none") == expected


@pytest.mark.parametrize("alone", [False, True])
def test_a_merged_adapter_runs_without_either_source_unless_it_has_changed(own, tiny_model, expected, tmp_path, alone):
    adapter = tmp_path / "adapter"
    train(tiny_model, adapter)
    set_options(adapter, base_model_name_or_path=str(own))
    model, options = (adapter, {}) if alone else (own, {"adapter": adapter})
    merged = answer(model, **options)
    shutil.rmtree(own)
    assert answer(model, **options) == merged != expected
    with pytest.raises(GorgonError, match=r"gone|neither a folder"):
        answer(own)
    set_options(adapter, lora_alpha=1)
    with pytest.raises(GorgonError, match=r"gone|not on this machine"):
        answer(model, **options)
    shutil.rmtree(adapter)
    assert answer(model, **options) == merged


def test_an_adapter_from_the_hub_shares_its_base(hub, tiny_model, tmp_path):
    train(tiny_model, tmp_path / "adapter")
    set_options(tmp_path / "adapter", base_model_name_or_path="org/tiny")
    hub.repos["org/lora"] = snapshot(tmp_path / "adapter")
    merged = answer("org/lora")
    assert merged == answer("org/tiny", adapter="https://hf.co/org/lora") != answer("org/tiny")
    assert "used by org/lora" in models("rm", "org/tiny")
    models("rm", "--source", "org/lora")
    hub.requests.clear()
    assert (answer("org/lora"), hub.requests, list(tmp_path.glob("hub/models*"))) == (merged, [], [])


@pytest.mark.parametrize("name", ["org/small:F16", pytest.param("org/small", marks=pytest.mark.slow)])
def test_a_gguf_and_a_quantised_checkpoint_run_offline_after_rm_source(hub, tiny_folder, tiny_model, tmp_path, name):
    folder = tmp_path / "small"
    if ":" in name:
        folder.mkdir()
        gguf_models.write(folder / "m-F16.gguf", *gguf_models.llama())
    else:
        quantize_model(tiny_model, shutil.copytree(tiny_folder, folder), INT8)
    hub.repos["org/small"] = snapshot(folder)

    def reply(model):
        with Engine(model, threads=1) as engine:
            return engine.generate("Hi", max_tokens=8, temperature=0, ignore_eos=True).token_ids

    before = reply(name)
    models("rm", "--source", name)
    hub.requests.clear()
    assert reply(name) == reply("org/small") == before
    assert (hub.requests, list(tmp_path.glob("hub/models*"))) == ([], [])


@pytest.fixture(scope="module")
def real_gguf(llama_cpp, real_model):
    """Its wider scope makes it run before the mock hub takes the real one's place."""
    return llama_cpp.gguf(real_model, "Q4_K_M")


@pytest.mark.slow
def test_a_real_gguf_by_path_and_by_tag(hub, real_gguf, tmp_path):
    def reply(model):
        with Engine(model, threads=1, speculation="off") as engine:
            return engine.generate([{"role": "user", "content": "What is the capital of France?"}], temperature=0).text

    path = shutil.copy(real_gguf, tmp_path / "own.gguf")
    text = reply(path)
    assert "Paris" in text
    entries = sorted(entry.kind for entry in Cache().entries())
    os.utime(path)
    reply(path)
    assert sorted(entry.kind for entry in Cache().entries()) == entries
    hub.repos["org/gguf"] = {"m-Q4_K_M.gguf": path.read_bytes(), "m-Q8_0.gguf": "never fetched"}
    path.unlink()
    assert reply(path) == reply("org/gguf:q4_k_m") == text
    models("rm", "--source", "org/gguf")
    assert reply("org/gguf") == reply("hf.co/org/gguf/blob/main/m-Q4_K_M.gguf") == text
    assert hub.sent == ["m-Q4_K_M.gguf"] * 2  # its header, and then all of it
    models("rm", "org/gguf:Q4_K_M", path)
    assert Cache().entries() == []


def test_settings_that_need_a_removed_download_fetch_it_again(hub, caplog):
    answer("org/tiny")
    models("rm", "--source", "org/tiny")
    hub.sent.clear()
    assert answer("org/tiny", draft="maker/heads")
    assert "model.safetensors" in hub.sent
    assert any("need org/tiny to be downloaded again" in message for message in caplog.messages)


@pytest.mark.parametrize("damage", ["{", json.dumps({"format_version": 2}), json.dumps({"format_version": 1})])
def test_an_unreadable_record_is_written_anew(own, home, expected, damage):
    answer(own)
    [record] = home.glob("jit/.loads/*")
    record.write_text(damage)
    assert "1 model" in models("list")
    answer(own)
    shutil.rmtree(own)
    assert answer(own) == expected


def weights_entries():
    return {entry.path for entry in Cache().entries() if entry.kind == "weights"}


def touch(own, monkeypatch):
    os.utime(own / "model.safetensors")


def upgrade(own, monkeypatch):
    for module in (build, recording, stale):
        monkeypatch.setattr(module, "CONVERTER_PACKAGES", ("formats",))


@pytest.mark.parametrize("change", [touch, upgrade])
def test_stale_weights_go_while_other_settings_and_other_models_stay(own, tmp_path, change, monkeypatch):
    namesake = shutil.copytree(own, tmp_path / "another" / own.name)
    answer(namesake)
    others = weights_entries()
    answer(own)
    answer(own, quantization="q8")
    before = weights_entries()
    assert len(before) == 3
    change(own, monkeypatch)
    answer(own)
    assert len(weights_entries()) == 2
    assert weights_entries() & before == others


@pytest.mark.parametrize("change", [touch, upgrade])
def test_stale_weights_go_when_only_packaged(own, change, monkeypatch):
    def convert(quantization):
        plan = ModelBuild.make(own, quantization)
        return plan.weights(Cache(), Manifest.read(plan.library(Cache())), "target").parent

    Cache().obtain("weights", {}, f"{own.name} (q8)", lambda folder: None)  # as the first release left it
    assert {convert("f32"), convert("q8")} == weights_entries()
    change(own, monkeypatch)
    assert {convert("f32")} == weights_entries()


def test_an_upgrade_keeps_the_only_copy_of_a_model(own, other_folder, expected, monkeypatch):
    answer(own)
    shutil.rmtree(own)
    upgrade(own, monkeypatch)
    answer(shutil.copytree(other_folder, own.parents[1] / own.name))
    assert answer(own) == expected
