"""Finding and downloading checkpoints, with the real huggingface_hub client against a mock hub."""

import errno
import json
import os
import re
import shutil
import socket
import subprocess
import sys

import pytest
from huggingface_hub import constants, try_to_load_from_cache

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.hub import locate
from gorgon.errors import GorgonError
from gorgon.support.files import TEXT_FILES
from tests.support.folders import write_files
from tests.support.hub import COMMIT, mock_hub, point_at

TEXT = dict.fromkeys(["config.json", "tokenizer.json", "tokenizer_config.json"], "{}") | {"chat_template.jinja": "hi"}
CLUTTER = dict.fromkeys(["onnx/model.onnx", "onnx/config.json", "modeling.py", "training_args.bin"], "clutter")
SHARDS = {
    "model.safetensors.index.json": json.dumps({"weight_map": {n: f"model-{n}-of-2.safetensors" for n in "12"}}),
    "model-1-of-2.safetensors": "one",
    "model-2-of-2.safetensors": "two",
}
MLC = {
    "mlc-chat-config.json": json.dumps({"model_type": "llama", "quantization": "q4f16_1", "model_config": {}}),
    "tokenizer.json": "{}",
}
MLC_SHARDS = {
    "ndarray-cache.json": json.dumps({"records": [{"dataPath": "params_shard_0.bin"}]}),
    "params_shard_0.bin": "shard",
}
ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": "lora"}
REPOS = {
    "org/converted-MLC": MLC | MLC_SHARDS | {"logs.txt": "clutter", "ndarray-cache-b16.json": "clutter"},
    "org/sharded": TEXT | CLUTTER | SHARDS | {"consolidated.safetensors": "all", "pytorch_model.bin": "old"},
    "org/heads": {"config.json": "{}", "medusa_lm_head.pt": "heads"} | CLUTTER,
    "org/gated": TEXT | SHARDS,
    "org/gated-anonymous": TEXT | SHARDS,
    "org/gated-narrow": TEXT | SHARDS,
    "org/readme": {"README.md": "soon"},
    "org/lora": ADAPTER | CLUTTER | {"adapter_model.bin": "old", "checkpoint-5/adapter_model.safetensors": "early"},
    "org/onnx": TEXT | CLUTTER,
    "org/hqq": SHARDS | {"config.json": '{"quantization_config": {"quant_method": "hqq"}}'},
}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with mock_hub(REPOS, tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.fixture
def disconnect(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield lambda: point_at(monkeypatch, closed.getsockname()[1])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def refusal(model):
    with pytest.raises(GorgonError) as caught:
        Checkpoint.open(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_downloads_only_what_is_used():
    assert contents(locate("org/sharded", weights=False)) == TEXT
    assert contents(locate("HF://org/sharded")) == TEXT | SHARDS
    assert contents(locate("org/heads")).keys() == {"config.json", "medusa_lm_head.pt"}
    assert Checkpoint.open("hf://org/heads").name == "org/heads"


def test_only_an_adapter_s_own_files_are_downloaded(hub):
    assert contents(locate("org/lora", weights=False)) == ADAPTER
    hub.requests.clear()
    assert contents(locate("org/lora", weights=False)) == ADAPTER
    assert hub.requests == []
    with pytest.raises(GorgonError, match="org/sharded is no peft adapter"):
        Checkpoint.open("org/heads", adapter="org/sharded")
    assert not any("safetensors" in path for path in hub.requests)


def test_an_mlc_repository_is_downloaded_once(hub):
    assert contents(locate("org/converted-MLC", weights=False)) == MLC
    assert contents(Checkpoint.open("HF://org/converted-MLC").folder) == MLC | MLC_SHARDS
    hub.requests.clear()
    assert Checkpoint.open("HF://org/converted-MLC").default_quantization == "q4"
    assert hub.requests == []


def test_complete_snapshot_needs_no_request_and_no_heavy_import(hub):
    folder = locate("org/sharded")
    hub.requests.clear()
    script = (
        "import sys; from gorgon.checkpoints.checkpoint import Checkpoint;"
        "print(Checkpoint.open('org/sharded').folder);"
        "assert not {'huggingface_hub', 'torch', 'transformers', 'tvm'} & set(sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == str(folder)
    assert hub.requests == []


def write_released_snapshot(cache, commit, files):
    """Lays out a snapshot as Gorgon 0.1.0 left it: with a marker for each absent file, and no listing."""
    notes = {f".no_exist/{commit}/{name}": "" for name in TEXT_FILES if name not in files}
    content = {f"snapshots/{commit}/{name}": body for name, body in files.items()}
    folder = write_files(cache / "models--org--sharded", {"refs/main": commit, **notes, **content})
    return folder / "snapshots" / commit


def test_a_snapshot_that_the_release_downloaded_needs_no_request(hub, tmp_path):
    snapshot = write_released_snapshot(tmp_path / "hub", COMMIT, TEXT | SHARDS)
    assert locate("org/sharded") == snapshot
    assert hub.requests == []


def test_other_tools_find_the_download_offline(hub):
    folder = locate("org/sharded")
    hub.requests.clear()
    for name in TEXT | SHARDS:
        assert try_to_load_from_cache("org/sharded", name, cache_dir=folder.parents[2]) == str(folder / name)
    assert hub.requests == []


def test_an_interrupted_download_leaves_the_earlier_snapshot_in_use(hub, tmp_path):
    earlier = write_released_snapshot(tmp_path / "hub", "cd" * 20, TEXT)
    hub.lost.add("model-2-of-2.safetensors")
    assert "lacks a file" in refusal("org/sharded")
    assert locate("org/sharded", weights=False) == earlier


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja", "model-2-of-2.safetensors"])
def test_incomplete_snapshot_is_completed(name):
    (locate("org/sharded") / name).resolve().unlink()
    assert contents(locate("org/sharded")) == TEXT | SHARDS


def test_no_network(disconnect):
    folder = locate("org/sharded")
    disconnect()
    assert "network" in refusal("org/heads")
    shutil.rmtree(folder.parents[1] / "trees")  # as if another tool had downloaded it
    assert locate("org/sharded") == folder
    (folder / "model-1-of-2.safetensors").unlink()
    assert "network" in refusal("org/sharded")


def test_offline_mode(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal("org/sharded")


@pytest.mark.parametrize(
    ("repo", "words"),
    [
        ("org/absent", "404"),
        ("org/forbidden", "403"),
        ("org/down", "500"),
        ("org/gated", "accept its terms"),
        ("org/gated-anonymous", "hf auth login"),
        ("org/gated-narrow", "is gated, and your token lacks the right"),
        ("org/readme", "no config.json"),
        ("org/onnx", "no safetensors"),
        ("org/hqq", "'hqq'"),
    ],
)
def test_refusals_come_before_any_weights(hub, repo, words):
    message = refusal(repo)
    assert repo in message and words in message
    assert not any("safetensors" in path for path in hub.requests)


@pytest.mark.parametrize("kind", [OSError, RuntimeError])  # Xet raises the second
def test_a_full_disk(monkeypatch, kind):
    def download(*arguments, **options):
        raise kind(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert re.match("the disk is full.*HF_HOME", refusal("org/sharded"))


def test_unwritable_cache(tmp_path):
    (tmp_path / "hub").write_text("a file in the way")
    assert "HF_HOME" in refusal("org/sharded")


def test_folders_never_reach_the_hub(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org/sharded").mkdir(parents=True)
    (tmp_path / "org/model.bin").touch()
    assert locate("org/sharded") == tmp_path / "org/sharded"
    assert "is a file" in refusal("org/model.bin")
    for mistake in ("./org/shraded", tmp_path / "absent", "name", "", "a/b/c", "HF://../x", "a\nb"):
        assert "neither a folder" in refusal(mistake)
    assert hub.requests == []
