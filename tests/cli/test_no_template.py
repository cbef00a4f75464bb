"""A model on the Hub that has no chat template is told before its weights are downloaded."""

import shutil

import pytest

from gorgon.packaging.jit.preflight import lacks_chat_template
from tests.support import tiny
from tests.support.folders import snapshot
from tests.support.gguf_models import llama, write
from tests.support.hub import mock_hub
from tests.support.terminal import run, user

SPLIT = {"split_max_tensors": 6, "small_first_shard": True}


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    files = snapshot(tiny_folder)
    base = {name: body for name, body in files.items() if name != "chat_template.jinja"}
    with mock_hub({"org/base": base, "org/instruct": files}, tmp_path / "hub", monkeypatch) as server:
        yield server


def publish_gguf(hub, folder, changes, **options):
    metadata, tensors = llama()
    folder.mkdir()
    write(folder / "model-F16.gguf", metadata | changes, tensors, **options)
    hub.repos["org/gguf"] = snapshot(folder)


def test_a_repository_is_told_by_its_small_files_and_runs_raw(hub, model, answer):
    result = run("run", "org/base", *model[1:], "Hi")
    assert result.returncode == 1
    assert result.stderr.startswith("error: org/base has no chat template; add --raw")
    assert "model.safetensors" not in hub.sent
    assert run("run", "org/base", *model[1:], "Hi", "--raw").stdout == answer("Hi") + "\n"


def test_a_gguf_is_told_by_its_header(hub, tmp_path):
    publish_gguf(hub, tmp_path / "made", {})
    assert run("chat", "org/gguf:F16").stderr.startswith("error: org/gguf:F16 has no chat template; add --raw")
    assert list(tmp_path.glob("hub/*/blobs/*")) == []


@pytest.mark.parametrize("options", [{}, SPLIT], ids=["whole", "split"])
@pytest.mark.parametrize("template", [None, tiny.TEMPLATE], ids=["base", "instruct"])
def test_a_gguf_is_judged_alike_on_the_hub_and_on_disk(hub, tmp_path, template, options):
    publish_gguf(hub, tmp_path / "made", {"tokenizer.chat_template": template}, **options)
    assert lacks_chat_template("org/gguf", None) == (template is None)
    assert lacks_chat_template(str(tmp_path / "made"), None) == (template is None)


def test_a_model_whose_download_is_gone_runs_without_the_hub(hub, model, answer, tmp_path):
    expected = answer([user("Hi")]) + "\n"
    assert run("run", "org/instruct", *model[1:], "Hi").stdout == expected
    shutil.rmtree(tmp_path / "hub")
    hub.requests.clear()
    assert run("run", "org/instruct", *model[1:], "Hi").stdout == expected
    assert hub.requests == []
