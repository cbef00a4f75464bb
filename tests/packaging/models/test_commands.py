"""`gorgon models`, against a mock hub. huggingface_hub's own scan says what is left in its cache."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from huggingface_hub import scan_cache_dir

from gorgon import Engine, GorgonError
from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.hub import locate
from gorgon.packaging.jit import catalogue
from gorgon.packaging.jit.calibrations import save_calibration
from tests.packaging.models.conftest import PROMPT, answer, kinds, models
from tests.support import tiny
from tests.support.drafters.layouts import edit_config
from tests.support.folders import snapshot, write_files
from tests.support.hub import COMMIT, commit

F32 = ("--quantization", "f32")


@pytest.fixture
def cached(tmp_path):
    """Gives the commits in the Hub's cache, by repository."""

    def scan():
        info = scan_cache_dir(tmp_path / "hub")
        assert info.warnings == []
        return {repo.repo_id: {revision.commit_hash for revision in repo.revisions} for repo in info.repos}

    return scan


def rows(output):
    return re.findall(r"^  (\w+) +([\d.]+) MB", output, re.MULTILINE)


def test_pull_list_and_rm_as_real_processes(hub, home, expected, cached, monkeypatch):
    def run(*arguments):
        return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout

    assert models("pull", "org/tiny", *F32) == "org/tiny is ready\n"
    listing = run("-m", "gorgon", "models", "list")
    assert re.match(r"org/tiny  [\d.]+ MB  \(ready\)\n", listing)
    sizes = dict(rows(listing))
    assert list(sizes) == ["download", "weights", "library", "other"]
    assert sizes["download"] == f"{sum(map(len, hub.repos['org/tiny'].values())) / 1e6:.1f}"

    assert f"Freed {sizes['download']} MB" in run("-m", "gorgon", "models", "rm", "--source", "org/tiny")
    assert cached() == {}
    assert "ready, without its source" in models("list", "https://huggingface.co/org/tiny")
    hub.requests.clear()
    monkeypatch.setenv("GORGON_JIT_POLICY", "READONLY")
    script = (
        f"import gorgon, sys; print(gorgon.Engine('hf://org/tiny', 'f32').generate({PROMPT}, max_tokens=8).token_ids)\n"
        "assert not {'huggingface_hub', 'tvm', 'torch', 'transformers'} & sys.modules.keys()"
    )
    assert json.loads(run("-c", script)) == expected
    assert hub.requests == []

    models("rm", "org/tiny")
    assert Cache().entries() == []
    assert models("list") == "0 models, 0.0 MB\n"
    with pytest.raises(GorgonError, match="nothing is on disk for org/tiny"):
        models("rm", "org/tiny")


def test_rm_keeps_the_library_and_the_drafter_of_another_model(hub, cached):
    models("pull", "org/tiny", "org/other", "--draft", "maker/heads", *F32)
    before = answer("org/other", draft="maker/heads")
    assert models("list").endswith(" MB\n") and "\n2 models" in models("list")
    assert re.search(r"Kept +library.*used by org/other", models("rm", "org/tiny"))
    assert "used by org/other" in models("rm", "maker/heads")
    assert cached().keys() == {"org/other", "maker/heads"}
    assert kinds() == ["library", "weights", "weights"]
    hub.requests.clear()
    assert answer("org/other", draft="maker/heads") == before
    assert hub.requests == []
    models("rm", "org/other")
    assert (cached(), kinds()) == ({}, [])


def test_a_fetched_drafter_outlasts_the_source(hub, cached, tmp_path, monkeypatch):
    model = {"id": "org/tiny", "shape": ["llama", 70, 7], "token": ["</s>", tiny.EOS], "drafters": ["maker/heads"]}
    listed = {"format_version": 1, "models": [model], "drafters": {"maker/heads": {"speculation": "eagle3"}}}
    monkeypatch.setattr(catalogue, "CATALOGUE_FILE", write_files(tmp_path, {"c.json": json.dumps(listed)}) / "c.json")
    models("pull", "org/tiny", *F32)
    models("rm", "--source", "org/tiny")
    assert cached() == {}
    hub.requests.clear()
    with Engine("org/tiny", "f32") as engine:
        assert engine.manifest.drafter_name == "maker/heads"
    assert hub.requests == []


@pytest.mark.parametrize("flags", [(), ("--source",), ("--heads",)])
def test_rm_never_deletes_what_was_given_by_path(own, flags):
    before = snapshot(own)
    answer(own)
    assert f"Left {own} alone" in models("rm", own, *flags)
    assert snapshot(own) == before
    assert bool(kinds()) == ("--source" in flags)


def test_a_path_into_the_hub_s_cache_is_the_user_s_too():
    folder = locate("org/tiny")
    before = snapshot(folder)
    answer(folder)
    answer("org/tiny")
    assert "given by path" in models("rm", "org/tiny")
    models("rm", folder)
    assert snapshot(folder) == before


def test_the_source_of_an_unconverted_model_stays(cached):
    models("pull", "org/tiny", *F32)
    Cache().clear()
    assert "(not ready)" in models("list")
    with pytest.raises(GorgonError, match="not converted"):
        models("rm", "--source", "org/tiny")
    assert cached() == {"org/tiny": {COMMIT}}


@pytest.mark.parametrize("local", [False, True])
def test_heads_and_calibrations_go_only_when_asked(own, home, local):
    name = own if local else "org/tiny"
    answer(name)
    model = Checkpoint.open(name)
    config = json.dumps({"gorgon": {"base_model": model.name}})
    heads = write_files(home / "heads" / model.fingerprint(), {"eagle3/config.json": config})
    calibration = save_calibration(model, {})
    assert {"heads", "calibration"} <= dict(rows(models("list"))).keys()
    assert re.search(r"Kept +heads.*add --heads", models("rm", name))
    assert heads.exists() and calibration.exists() and kinds() == []
    assert [kind for kind, _ in rows(models("list"))] == ["heads", "calibration"]
    models("rm", name, "--heads")
    assert not heads.exists() and not calibration.exists()


def test_heads_trained_since_the_last_load_come_in_before_the_source_goes(hub, home, drafters):
    models("pull", "org/tiny", *F32)
    fingerprint = Checkpoint.open("org/tiny").fingerprint()
    heads = shutil.copytree(drafters("eagle3-original")[0], home / "heads" / fingerprint / "eagle3")
    edit_config(heads, gorgon={"kind": "eagle3", "base_fingerprint": fingerprint, "base_model": "org/tiny"})
    models("rm", "--source", "org/tiny")
    hub.requests.clear()
    with Engine("org/tiny", "f32") as engine:
        assert (engine.manifest.drafter_name, hub.requests) == ("the heads trained for org/tiny", [])


def test_tags_of_one_repository_are_models_of_their_own(hub, cached, tmp_path):
    shards = [f"m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
    hub.repos["org/gguf"] = {name: name for name in ("m-Q8_0.gguf", "m-Q4_K_M.gguf", *shards)}
    kept = locate("org/gguf:Q8_0")
    locate("org/gguf:Q6_K")
    assert re.findall(r"^org\S+", models("list"), re.MULTILINE) == ["org/gguf:Q6_K", "org/gguf:Q8_0"]
    with pytest.raises(GorgonError, match="several models"):
        models("rm", "org/gguf")
    models("rm", "org/gguf:q6_k")
    assert [path.read_text() for path in tmp_path.glob("hub/*/blobs/*")] == [kept.read_text()]
    models("rm", "org/gguf")
    assert cached() == {}


def test_entries_of_the_first_release_and_foreign_downloads(hub, cached):
    hub.repos["org/speech"] = {"config.json": '{"model_type": "whisper"}', "model.safetensors": "x"}
    for repo in ("org/tiny", "org/speech"):
        locate(repo)
    for kind, label in (("weights", "org/tiny (q8)"), ("library", "org/tiny (q8, avx2)"), ("weights", "mine (q4)")):
        record = Cache().obtain(kind, {"label": label}, label, lambda folder: None) / ".entry.json"
        fields = json.loads(record.read_text())
        del fields["tags"]
        record.write_text(json.dumps(fields))
    listing = models("list")
    assert re.findall(r"^(\S+)  ", listing, re.MULTILINE) == ["mine", "org/tiny"]
    models("rm", "org/tiny", "mine")
    assert (cached().keys(), kinds()) == ({"org/speech"}, [])


@pytest.mark.parametrize("without_source", [False, True])
def test_update_moves_to_the_newest_commit_and_drops_the_old(hub, cached, expected, other_folder, without_source):
    newer = answer(other_folder)
    models("rm", other_folder)
    models("pull", "org/tiny", *F32)
    if without_source:
        models("rm", "--source", "org/tiny")
    hub.sent.clear()
    assert (models("update"), hub.sent) == ("org/tiny is up to date\n", [])
    digest = commit(hub, "org/tiny", hub.repos["org/other"])
    assert answer("org/tiny") == expected != newer
    assert f"from commit {COMMIT[:7]} to {digest[:7]}" in models("update", "org/tiny")
    hub.requests.clear()
    assert (answer("org/tiny"), hub.requests) == (newer, [])
    assert cached() == ({} if without_source else {"org/tiny": {digest}})
    assert kinds() == ["library", "weights"]


def test_update_leaves_a_pinned_commit_alone(hub, cached, expected):
    models("pull", "org/tiny", f"org/tiny@{COMMIT}", *F32)
    digest = commit(hub, "org/tiny", hub.repos["org/other"])
    models("update")
    assert cached() == {"org/tiny": {COMMIT, digest}}
    assert kinds() == ["library", "weights", "weights"]
    assert answer(f"org/tiny@{COMMIT}") == expected != answer("org/tiny")


def test_a_failed_update_loses_nothing_and_the_others_go_on(hub, expected, own):
    models("pull", "org/tiny", own, *F32)
    shutil.rmtree(own)
    commit(hub, "org/tiny", hub.repos["org/other"])
    hub.lost.add("model.safetensors")
    output = models("update", status=1)
    assert "lacks a file" in output and f"{own} is up to date" in output
    assert answer("org/tiny") == expected
    hub.lost.clear()
    commit(hub, "org/tiny", hub.repos["org/other"] | {"config.json": '{"model_type": "new"}'})
    assert re.search(f"moved from commit {COMMIT}.*unknown architecture", models("update", "org/tiny", status=1))
    assert answer(f"org/tiny@{COMMIT}") == expected
