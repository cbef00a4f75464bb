"""Tags, revisions and addresses, with the real huggingface_hub client against a mock hub."""

import json
import random

import pytest
from huggingface_hub import try_to_load_from_cache

from gorgon.checkpoints.hub import download, locate
from gorgon.checkpoints.hub.locating import locate_named
from gorgon.checkpoints.hub.names import HubName, parse_name
from gorgon.errors import GorgonError
from gorgon.packaging.apps.config import PackageConfig
from tests.support.folders import write_files
from tests.support.hub import commit, mock_hub

SPLIT = [f"Q6_K/m-Q6_K-0000{number}-of-00002.gguf" for number in (1, 2)]
TYPES = ["Q4_K_M", "Q4_K_S", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_0", "Q4_0_4_4", "IQ4_XS", "Q8_0", "bf16"]
COMPANIONS = ["mmproj-F16.gguf", "mmproj-m-Q8_0.gguf", "imatrix.gguf", "mtp-m-Q4_0.gguf", "config.json", "README.md"]
FOLDER = {"config.json": "{}", "model.safetensors": "first"}


def named(*names):
    return {name: name for name in names}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    repos = {
        "org/many": named(*(f"m-{kind}.gguf" for kind in TYPES), *SPLIT, *COMPANIONS, "Q5_1/model.gguf"),
        "org/eight": named("m.f16.gguf", "m.bf16.gguf", "m.q8_0.gguf", "m.q4_k.gguf"),
        "org/one": named("my model [v2].gguf", "mmproj.gguf"),
        "org/sizes": named("1b-Q4_K_M.gguf", "3b-Q4_K_M.gguf"),
        "org/unusual": named("m-Q2_K.gguf", "m-Q3_K_S.gguf"),
        "org/holed": named(SPLIT[1]),
        "org/both": FOLDER | named("m-Q4_K_M.gguf") | {f"later/{name}": body for name, body in FOLDER.items()},
    }
    with mock_hub(repos, tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.mark.parametrize(
    ("model", "name", "files"),
    [
        ("org/many:Q4_K_M", "org/many:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("org/many:q4_0", "org/many:Q4_0", ["m-Q4_0.gguf"]),
        ("org/many:BF16", "org/many:BF16", ["m-bf16.gguf"]),
        ("org/many:Q4_K_XL", "org/many:UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("org/many:Q6_K", "org/many:Q6_K", SPLIT),
        ("org/many:Q5_1", "org/many:Q5_1", ["Q5_1/model.gguf"]),
        ("org/many:m-IQ4_XS.gguf", "org/many:IQ4_XS", ["m-IQ4_XS.gguf"]),
        ("org/many", "org/many:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("hf.co/org/many:latest", "org/many:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("org/eight", "org/eight:Q8_0", ["m.q8_0.gguf"]),
        ("org/eight:F16", "org/eight:F16", ["m.f16.gguf"]),
        ("org/eight:Q4_K", "org/eight:Q4_K", ["m.q4_k.gguf"]),
        ("org/one", "org/one:my model [v2]", ["my model [v2].gguf"]),
        ("org/sizes:3B-q4_k_m", "org/sizes:3b-Q4_K_M", ["3b-Q4_K_M.gguf"]),
        ("org/both:Q4_K_M", "org/both:Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("https://huggingface.co/org/many/blob/main/m-Q8_0.gguf", "org/many:Q8_0", ["m-Q8_0.gguf"]),
        (f"https://hf.co/org/many/resolve/main/{SPLIT[1]}?download=true", "org/many:Q6_K", SPLIT),
        ("https://huggingface.co/org/many/tree/main/Q6_K", "org/many:Q6_K", SPLIT),
        ("hf://org/one/my%20model%20[v2].gguf", "org/one:my model [v2]", ["my model [v2].gguf"]),
    ],
)
def test_only_the_named_gguf_is_fetched_and_only_once(hub, model, name, files):
    found, path = locate_named(model)
    assert (found, path.read_text(), hub.sent) == (name, files[0], files)
    hub.requests.clear()
    assert locate(model) == locate(name) == path
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("org/many:Q4_K", "no GGUF file with the tag 'Q4_K'; give org/many:TAG with one of BF16, IQ4_XS, Q4_0, "),
        ("org/many:F16", "no GGUF file with the tag 'F16'"),
        ("org/many:imatrix", "no GGUF file"),
        ("org/sizes:Q4_K_M", "several GGUF files with the tag 'Q4_K_M'.*1b-Q4_K_M, 3b-Q4_K_M$"),
        ("org/unusual", "several GGUF files.*Q2_K, Q3_K_S$"),
        ("org/holed", "lacks Q6_K/m-Q6_K-00001-of-00002.gguf"),
        ("org/many@v9", "no branch, tag or commit called 'v9'"),
        ("hf.co/org/many/blob/main/absent.gguf", "nothing called absent.gguf"),
        ("https://huggingface.co/datasets/org/many", "neither a folder"),
        ("org/many@../../x", "neither a folder"),
        ("hf://org/many/%2E%2E/x", "neither a folder"),
        ("org/many:", "neither a folder"),
    ],
)
def test_a_name_that_picks_no_model_fetches_nothing(hub, model, words):
    with pytest.raises(GorgonError, match=words):
        locate(model)
    assert hub.sent == []


@pytest.mark.parametrize(
    ("model", "folder"),
    [
        ("org/both", ""),
        ("https://huggingface.co/org/both/", ""),
        ("HF://org/both/tree/main", ""),
        ("www.huggingface.co/org/both?library=transformers#usage", ""),
        ("https://huggingface.co/org/both/blob/main/config.json", ""),
        ("https://huggingface.co/org/both/tree/main/later", "later/"),
    ],
)
def test_addresses_of_a_folder(hub, model, folder):
    assert (locate(model) / "model.safetensors").read_text() == "first"
    assert hub.sent[0] == f"{folder}config.json"
    assert {name.removeprefix(folder) for name in hub.sent} == FOLDER.keys()


@pytest.mark.parametrize("revision", ["v1.0", "feature/x", "refs/pr/7", None])
def test_a_revision_lives_beside_main(hub, tmp_path, revision):
    files = FOLDER | {"model.safetensors": "second", "m-Q4_K_M.gguf": "other"}
    digest = commit(hub, "org/both", files, revision or "unnamed")
    revision = revision or digest
    escaped = revision if revision.startswith("refs") else revision.replace("/", "%2F")
    expected = {
        "org/both": "first",
        f"org/both@{revision}": "second",
        f"hf://org/both@{escaped}": "second",
        f"https://huggingface.co/org/both/tree/{escaped}": "second",
    }
    for _ in ("download", "cached"):
        hub.requests.clear()
        assert {model: (locate(model) / "model.safetensors").read_text() for model in expected} == expected
        assert locate(f"org/both@{revision}:q4_k_m") == locate(f"org/both:Q4_K_M@{revision}")
        assert locate(f"org/both@{revision}:q4_k_m").read_text() == "other"
    assert hub.requests == []
    found = try_to_load_from_cache("org/both", "config.json", cache_dir=tmp_path / "hub", revision=revision)
    assert digest in found


def test_a_package_config_takes_every_name(tmp_path):
    names = ["org/many:Q8_0", "hf.co/org/many:q8_0", "https://huggingface.co/org/many/resolve/main/m-Q8_0.gguf?x=1"]
    entries = [{"model": name, "model_id": f"model{index}"} for index, name in enumerate(names)]
    write_files(tmp_path, {"package.json": json.dumps({"device": "host", "model_list": entries})})
    config = PackageConfig.read(tmp_path / "package.json")
    assert {locate(config.model_name(entry.model)).name for entry in config.models} == {"m-Q8_0.gguf"}


def test_every_name_parses_back_from_its_text():
    choose = random.Random(0).choice
    for _ in range(100):
        ending = choose([{}, {"tag": "Q4_K_M"}, {"tag": "a/b c.gguf"}, {"path": "sub"}, {"path": "a/b c.gguf"}])
        name = HubName(choose(["a/b", "o.r-g/n_1.5"]), choose(["main", "v1", "a/b", "refs/pr/3"]), **ending)
        assert parse_name(str(name)) == name


def test_a_large_download_is_reported_without_a_terminal(monkeypatch, caplog):
    monkeypatch.setattr(download, "_REPORTED_BYTES", len(SPLIT[0]))
    caplog.set_level("DEBUG", "gorgon.progress")
    locate("org/many:Q4_0")
    assert caplog.messages == []
    locate("org/many:Q6_K")
    for shard in SPLIT:
        title = f"Downloading {shard} of org/many (0 MB)"
        assert {f"{title}...", f"{title}: 0%", f"{title}: 100%"} <= set(caplog.messages)


def test_gguf_files_on_this_machine(hub, tmp_path):
    folder = write_files(tmp_path / "local", named("m-Q4_0.gguf", *COMPANIONS) | {"sha256-abc": "GGUF"})
    assert locate_named(folder) == ("m-Q4_0", folder / "m-Q4_0.gguf")
    assert locate(folder / "sha256-abc") == folder / "sha256-abc"
    (folder / "m-Q8_0.GGUF").touch()
    with pytest.raises(GorgonError, match=r"several GGUF models.*m-Q4_0\.gguf, m-Q8_0\.GGUF$"):
        locate(folder)
    assert locate(write_files(folder, FOLDER)) == folder
    assert hub.requests == []
