"""No name runs or removes another model than its own, and nothing removes the last copy of one unasked."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from gorgon import Engine, GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.hub import cached_folder
from gorgon.checkpoints.sources import find_source
from gorgon.cli.main import app
from gorgon.packaging.jit import catalogue
from tests.checkpoints.adapters.training import set_options, train
from tests.packaging.models.conftest import answer, kinds, models
from tests.support import gguf_models, tiny
from tests.support.folders import write_files
from tests.support.hub import commit


@pytest.fixture
def adapter(tiny_model, tmp_path):
    train(tiny_model, tmp_path / "adapter")
    set_options(tmp_path / "adapter", base_model_name_or_path="org/tiny")
    return tmp_path / "adapter"


def test_a_link_stands_for_where_it_leads_now(own, other_folder, tmp_path):
    second = shutil.copytree(other_folder, tmp_path / "second")
    link = tmp_path / "current"
    answers = []
    for folder in (own, second):
        link.unlink(missing_ok=True)
        link.symlink_to(folder)
        answers.append(answer(link))
        shutil.rmtree(folder)
    assert answer(link) == answers[1] != answers[0]
    link.unlink()
    with pytest.raises(GorgonError, match=r"several models.*final.*second"):
        answer(link)
    link.symlink_to(tmp_path / "unmounted")
    with pytest.raises(GorgonError, match="neither a folder"):
        answer(link)
    link.unlink()
    link.symlink_to(own)
    assert answer(link) == answers[0]
    models("rm", link)
    assert answer(second) == answers[1]


def test_a_linked_gguf_does_not_answer_for_the_file_that_it_was(tmp_path):
    metadata, tensors = gguf_models.llama()
    first, second = (gguf_models.write(tmp_path / name, metadata, tensors) for name in ("a.gguf", "b.gguf"))
    link = tmp_path / "current.gguf"
    for file in (first, second):
        link.unlink(missing_ok=True)
        link.symlink_to(file)
        Engine(link, threads=1).close()
    first.unlink()
    with pytest.raises(GorgonError, match="neither a folder"):
        Engine(first)
    Engine(second, threads=1).close()
    models("rm", link)
    assert link.is_file() and kinds() == ["library", "weights"]
    second.unlink()
    Engine(second, threads=1).close()


def test_an_edited_template_is_not_passed_over_when_the_base_is_gone(own, adapter):
    answer(own, adapter=adapter)
    shutil.rmtree(own)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(GorgonError, match=r"final is gone, and .*adapter has changed"):
        answer(own, adapter=adapter)


def test_update_keeps_the_merge_of_a_deleted_adapter(hub, adapter):
    merged = answer("org/tiny", adapter=adapter)
    plain = answer("org/tiny")
    shutil.rmtree(adapter)
    commit(hub, "org/tiny", hub.repos["org/other"])
    models("update")
    assert answer("org/tiny") != plain
    assert answer("org/tiny", adapter=adapter) == merged


def test_removing_an_adapter_leaves_its_base(adapter):
    answer(adapter)
    assert "`gorgon models rm org/tiny` removes it" in models("rm", adapter)
    assert find_source("org/tiny") and kinds() == []
    answer(adapter)
    models("rm", adapter, "org/tiny")
    assert find_source("org/tiny") is None


def test_a_model_that_keeps_its_source_keeps_its_drafter_s(own, tmp_path, monkeypatch):
    model = {"id": own.name, "shape": ["llama", 70, 7], "token": ["</s>", tiny.EOS], "drafters": ["maker/heads"]}
    listed = {"format_version": 1, "models": [model], "drafters": {"maker/heads": {"speculation": "eagle3"}}}
    monkeypatch.setattr(catalogue, "CATALOGUE_FILE", write_files(tmp_path, {"c.json": json.dumps(listed)}) / "c.json")
    answer(own)
    models("rm", "--source", own)
    assert cached_folder("maker/heads")


def test_a_path_does_not_remove_the_heads_of_a_namesake(own, other_folder, home, tmp_path):
    namesake = shutil.copytree(other_folder, tmp_path / "theirs" / own.name)
    config = {"eagle3/config.json": json.dumps({"gorgon": {"base_model": own.name}})}
    mine, theirs = (
        write_files(home / "heads" / Checkpoint.open(each).fingerprint(), config) for each in (own, namesake)
    )
    models("rm", own, "--heads")
    with pytest.raises(GorgonError, match="listed as final"):
        models("rm", own, "--heads")
    assert (mine.exists(), theirs.exists()) == (False, True)


@pytest.mark.parametrize("name", ["final", "org/tiny"])
def test_a_folder_does_not_remove_another_model_of_its_name(own, tmp_path, monkeypatch, name):
    answer(own)
    answer("org/tiny")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(own, name)
    with pytest.raises(GorgonError, match="nothing is on disk"):
        models("rm", name)


def test_clearing_the_cache_keeps_the_last_copy_unless_told(own, expected):
    answer(own)
    answer("org/other")
    shutil.rmtree(own)
    assert f"Kept {own}" in CliRunner().invoke(app, ["cache", "clear"]).output
    assert kinds() == ["library", "weights"]
    assert answer(own) == expected
    CliRunner().invoke(app, ["cache", "clear", "--all"])
    assert kinds() == []
