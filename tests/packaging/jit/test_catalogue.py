"""`auto` fetches a listed drafter from a mock hub, and goes on without it whatever fails."""

import errno
import json
import re
import shutil
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from safetensors.torch import load, save

from gorgon import Engine
from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.models import FAMILIES
from gorgon.errors import GorgonError
from gorgon.formats.manifest import Manifest
from gorgon.packaging.apps.config import PackageConfig
from gorgon.packaging.apps.package import build_package
from gorgon.packaging.bundle import complete_bundle, write_bundle
from gorgon.packaging.jit import build, catalogue, notes
from gorgon.packaging.jit.build import ModelBuild
from gorgon.packaging.jit.heads import SPECULATIONS
from gorgon.runtime.scheduling.memory import Footprint
from gorgon.support.files import read_json
from tests.support import tiny
from tests.support.drafters.layouts import edit_config
from tests.support.drafters.sampling import HOT, PROMPTS
from tests.support.hub import mock_hub, point_at

SHIPPED = read_json(catalogue.CATALOGUE_FILE)
HEADS = "maker/heads"
SIBLING = "maker/sibling"
WEIGHTS = "model.safetensors"


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(drafters, tmp_path, monkeypatch):
    """Serves heads and a sibling for the tiny model. `hub.list` puts some of its repositories in the catalogue."""

    def list_drafters(*repos, shape=("llama", 70, 7), token=("</s>", tiny.EOS)):
        model = {"id": "org/tiny", "shape": shape, "token": token, "drafters": repos}
        kinds = {repo: {"speculation": "model" if repo == SIBLING else "eagle3"} for repo in repos}
        catalogue.CATALOGUE_FILE.write_text(json.dumps({"format_version": 1, "models": [model], "drafters": kinds}))

    monkeypatch.setattr(catalogue, "CATALOGUE_FILE", tmp_path / "catalogue.json")
    # The tests share one JIT cache, and must not share their notes.
    monkeypatch.setattr(notes, "_KIND", f"note{abs(hash(tmp_path))}")
    repos = {HEADS: files_of(drafters("eagle3-original")[0]), SIBLING: files_of(drafters("model-small")[0])}
    with mock_hub(repos, tmp_path / "hub", monkeypatch) as server:
        server.list = list_drafters
        list_drafters(HEADS)
        yield server


def drafter_of(model, **options):
    with Engine(model, quantization="f32", threads=1, **options) as engine:
        assert engine.generate(PROMPTS[1], max_tokens=2).token_ids
        return engine.manifest.drafter_name


def chosen(model, **options):
    """Chooses as a load does, without compiling."""
    return ModelBuild.make(model, "f32", cache=Cache(), **options).drafter_name


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("gorgon.packaging")]


def test_a_listed_drafter_is_fetched_once_and_announced(hub, tiny_folder, plain, caplog):
    with Engine(tiny_folder, quantization="f32", draft_rows=8, threads=1) as engine:
        output = engine.generate(PROMPTS[1], **HOT)
        assert engine.manifest.drafter_name == HEADS
    assert output.token_ids == plain.generate(PROMPTS[1], **HOT).token_ids
    assert "drafter" in output.sources
    line = f'Fetching {HEADS} (1 MB) to speed up {tiny_folder.name}; draft="none" turns this off'
    assert said(caplog) == [line]
    hub.requests.clear()
    assert drafter_of(tiny_folder) == HEADS
    assert (hub.requests, said(caplog)) == ([], [line])
    assert Manifest.read(ModelBuild.make(tiny_folder, "f32").library(Cache())).drafter_name == ""


def test_a_model_is_known_by_its_id_or_by_its_shape_and_tokenizer(hub, tiny_folder):
    hub.repos["org/tiny"] = files_of(tiny_folder)
    for other in ({"shape": ("llama", 70, 8)}, {"shape": ("qwen3", 70, 7)}, {"token": ("</s>", 2)}):
        hub.list(HEADS, **other)
        assert chosen(tiny_folder) == ""
    assert not hub.requests
    assert chosen("org/tiny") == HEADS


def test_a_named_kind_picks_from_the_catalogue_and_fails_aloud(hub, tiny_folder):
    hub.list("maker/gone", SIBLING)
    assert chosen(tiny_folder, speculation="model") == SIBLING
    with pytest.raises(GorgonError, match=r"no eagle3 drafter.*maker/gone.*HTTP 404"):
        chosen(tiny_folder, speculation="eagle3")


def test_heads_on_this_machine_come_before_a_download(hub, tiny_folder, drafters, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path))
    fingerprint = Checkpoint.open(tiny_folder).fingerprint()
    folder = shutil.copytree(drafters("chained")[0], tmp_path / "heads" / fingerprint / "chained")
    edit_config(folder, gorgon={"kind": "chained", "base_model": "tiny", "base_fingerprint": fingerprint})
    assert chosen(tiny_folder) == "the heads trained for tiny"
    assert not hub.requests


@pytest.mark.parametrize("excess", [0, 1])
def test_a_drafter_may_have_a_fifth_of_the_models_size(hub, tiny_folder, tmp_path, caplog, excess):
    size = (tiny_folder / WEIGHTS).stat().st_size // 5 + excess
    shards = {"a-1-of-2.safetensors": bytes(100), "a-2-of-2.safetensors": bytes(size - 100)}
    index = json.dumps({"weight_map": {name: name for name in shards}})
    hub.repos[HEADS] = {"config.json": "{}", f"{WEIGHTS}.index.json": index, "clutter.bin": bytes(size), **shards}
    chosen(tiny_folder)
    assert bool(list((tmp_path / "hub").rglob("*.safetensors"))) != bool(excess)
    assert ("are over 20% of the model's" in caplog.text) == bool(excess)


def lose_the_weights(hub, monkeypatch):
    hub.lost.add(WEIGHTS)
    return "lacks a file"


def withdraw_it(hub, monkeypatch):
    del hub.repos[HEADS]
    return "HTTP 404"


def pickle_the_weights(hub, monkeypatch):
    hub.repos[HEADS]["pytorch_model.bin"] = hub.repos[HEADS].pop(WEIGHTS)
    return "no safetensors"


def leave_little_room(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * len(hub.repos[HEADS][WEIGHTS])))
    return "too little room"


def fill_the_disk(hub, monkeypatch):
    def download(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return "No space left"


def damage_the_config(hub, monkeypatch):
    hub.repos[HEADS]["config.json"] = '{"gorgon": 1}'
    return "AttributeError"


def change_the_tokenizer(hub, monkeypatch):
    hub.repos[HEADS]["tokenizer.json"] = json.dumps({"model": {"vocab": {"a": 0}}})
    return "tokenizers differ"


def spoil_a_tensor(hub, monkeypatch):
    tensors = load(hub.repos[HEADS][WEIGHTS])
    tensors["fc.weight"][0, 0] = float("nan")
    hub.repos[HEADS][WEIGHTS] = save(tensors)
    return "finite floats"


def break_the_compiler(hub, monkeypatch):
    compile_library = build.compile_library

    def compile_without_drafters(request, *arguments):
        if request.drafter:
            raise GorgonError("the compiler failed")
        compile_library(request, *arguments)

    monkeypatch.setattr(build, "compile_library", compile_without_drafters)
    hub.repos[HEADS]["config.json"] = json.dumps({**json.loads(hub.repos[HEADS]["config.json"]), "never": "compiled"})
    return "the compiler failed"


FAULTS = [
    *(lose_the_weights, withdraw_it, pickle_the_weights, leave_little_room, fill_the_disk),
    *(damage_the_config, change_the_tokenizer, spoil_a_tensor, break_the_compiler),
]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_loads_without_a_drafter_that_fails_and_does_not_try_again(
    hub, tiny_folder, monkeypatch, caplog, fault
):
    reason = fault(hub, monkeypatch)
    assert drafter_of(tiny_folder) == ""
    [line] = [line for line in said(caplog) if not line.startswith("Fetching")]
    assert re.match(f"leaving out {HEADS}: .*{reason}", line)
    hub.requests.clear()
    caplog.clear()
    assert drafter_of(tiny_folder) == ""
    assert (hub.requests, caplog.messages) == ([], [])


@pytest.mark.parametrize("fault", [withdraw_it, change_the_tokenizer])
def test_the_next_listed_drafter_takes_the_place_of_one_that_fails(hub, tiny_folder, monkeypatch, fault):
    hub.list(HEADS, SIBLING)
    fault(hub, monkeypatch)
    assert chosen(tiny_folder) == SIBLING


def test_an_unreachable_hub_is_tried_once_a_day(hub, tiny_folder, monkeypatch, caplog):
    hub.list(HEADS, SIBLING)
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        point_at(patch, closed.getsockname()[1])
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")  # the same hub, as far as Gorgon can tell
        assert chosen(tiny_folder) == ""
    assert said(caplog) == [f"leaving out {HEADS}: the Hugging Face Hub cannot be reached"]
    assert (chosen(tiny_folder), hub.requests) == ("", [])
    tomorrow = time.time() + 24 * 3600
    monkeypatch.setattr(notes, "time", SimpleNamespace(time=lambda: tomorrow))
    assert chosen(tiny_folder) == HEADS


def test_offline_mode_uses_only_what_is_downloaded(hub, tiny_folder, monkeypatch, caplog):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert (chosen(tiny_folder), hub.requests, said(caplog)) == ("", [], [])
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert chosen(tiny_folder) == HEADS
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert chosen(tiny_folder) == HEADS


def test_a_read_only_cache_that_lacks_the_drafter_still_serves(hub, tiny_folder, plain, monkeypatch, caplog):
    monkeypatch.setenv("GORGON_JIT_POLICY", "READONLY")
    assert (drafter_of(tiny_folder), hub.requests) == ("", [])
    Checkpoint.open(HEADS)
    assert drafter_of(tiny_folder) == ""
    assert f"leaving out {HEADS}: the JIT policy is READONLY" in caplog.text


def test_a_drafter_gives_way_when_memory_is_short(hub, tiny_folder, plain, caplog):
    footprint = Footprint.of(plain.manifest)
    enough = footprint.weights + footprint.workspace + footprint.sequence(plain.manifest.limits.context)
    assert drafter_of(tiny_folder, max_memory=enough) == ""
    assert f"leaving out {HEADS}: with it the model needs" in caplog.text
    assert drafter_of(tiny_folder) == HEADS
    caplog.clear()
    with pytest.raises(GorgonError, match="raise max_memory"):
        drafter_of(tiny_folder, max_memory=1000)
    assert not said(caplog)


@pytest.mark.parametrize("speculation", ["auto", "off", "lookup"])
def test_draft_none_looks_for_nothing(hub, tiny_folder, speculation):
    assert (drafter_of(tiny_folder, draft="none", speculation=speculation), hub.requests) == ("", [])


@pytest.mark.parametrize("speculation", sorted({*SPECULATIONS} - {"auto", "off", "lookup"}))
def test_draft_none_contradicts_a_neural_drafter(tiny_folder, speculation):
    with pytest.raises(GorgonError, match=f"speculation='{speculation}' needs a drafter, which draft='none' turns off"):
        Engine(tiny_folder, speculation=speculation, draft="none")


def test_a_folder_called_none_is_reached_by_its_path(tiny_folder, drafters, tmp_path, monkeypatch):
    shutil.copytree(drafters("chained")[0], tmp_path / "none")
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text(json.dumps({"device": "host", "model_list": [{"model": "m", "model_id": "m"}]}))
    config = PackageConfig.read(Path("config.json"))
    for draft in ("./none", Path("none"), config.draft("./none")):
        assert chosen(tiny_folder, draft=draft) == "none"
    for draft in ("none", config.draft("none")):
        assert chosen(tiny_folder, draft=draft) == ""


def test_a_library_without_weights_fetches_nothing(hub, tiny_folder):
    assert (chosen(tiny_folder, weights=False), hub.requests) == ("", [])


@pytest.mark.slow
def test_a_bundle_holds_the_fetched_drafter_and_can_leave_it_idle(hub, tiny_folder, tmp_path, caplog):
    bundle = tmp_path / "bundle"
    write_bundle(ModelBuild.make(tiny_folder, "f32"), bundle)
    assert f"Fetching {HEADS}" in caplog.text
    assert Manifest.read(bundle).drafter_name == HEADS
    for draft in (None, "none"):
        with Engine(bundle, draft=draft, draft_rows=8, threads=1) as engine:
            assert ("drafter" in engine.generate(PROMPTS[1], **HOT).sources) == (draft is None)
    with pytest.raises(GorgonError, match="needs a drafter"):
        Engine(bundle, speculation="eagle3", draft="none")
    with pytest.raises(GorgonError, match="compile it again with --draft none"):
        complete_bundle(str(tiny_folder), bundle, "none")
    complete_bundle(str(tiny_folder), bundle)
    assert Manifest.read(bundle).drafter_name == HEADS


@pytest.mark.slow
def test_a_bundle_is_written_without_a_drafter_that_fails(hub, tiny_folder, tmp_path, monkeypatch):
    spoil_a_tensor(hub, monkeypatch)
    write_bundle(ModelBuild.make(tiny_folder, "f32"), tmp_path / "bundle")
    complete_bundle(str(tiny_folder), tmp_path / "bundle", "none")
    assert drafter_of(tmp_path / "bundle") == ""
    assert not (tmp_path / "bundle" / "draft.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_a_package_chooses_as_a_load_does(hub, tiny_folder, tmp_path, monkeypatch, fails):
    if fails:
        spoil_a_tensor(hub, monkeypatch)
    entry = {"model": str(tiny_folder), "quantization": "f32", "bundle_weight": True}
    entries = [{**entry, "model_id": "auto"}, {**entry, "model_id": "none", "draft": "none"}]
    (tmp_path / "package.json").write_text(json.dumps({"device": "host", "model_list": entries}))
    build_package(tmp_path / "package.json", tmp_path / "dist")
    assert drafter_of(tmp_path / "dist" / "bundle" / "auto") == ("" if fails else HEADS)
    assert drafter_of(tmp_path / "dist" / "bundle" / "none") == ""


def test_the_shipped_catalogue_is_whole_and_documented():
    page = (Path(__file__).parents[3] / "docs" / "drafters.md").read_text()
    assert {repo for model in SHIPPED["models"] for repo in model["drafters"]} == SHIPPED["drafters"].keys()
    for model in SHIPPED["models"]:
        assert model["shape"][0] in FAMILIES
        assert f"| {model['id']} | {', '.join(model['drafters'])} |" in page
    for drafter in SHIPPED["drafters"].values():
        assert drafter["speculation"] in SPECULATIONS
        assert drafter["source"].startswith("https://")
        assert isinstance(drafter["has_run"], bool)


@pytest.mark.slow
def test_smollm2_gets_its_small_sibling_under_any_name(real_model):
    large = Checkpoint.open("HuggingFaceTB/SmolLM2-1.7B-Instruct")
    for model in (large.name, large.folder):
        assert ModelBuild.make(model).drafter_name == real_model
