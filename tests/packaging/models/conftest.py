"""A home and a hub of each test's own, since these tests delete things."""

import shutil

import pytest
from typer.testing import CliRunner

from gorgon import Engine
from gorgon.cache import Cache
from gorgon.cli.main import app
from gorgon.packaging.jit import build
from tests.support import tiny
from tests.support.folders import snapshot
from tests.support.hub import mock_hub

PROMPT = tiny.prompt(10)


def answer(model, **options):
    with Engine(model, threads=1, **{"quantization": "f32", **options}) as engine:
        return engine.generate(PROMPT, max_tokens=8, temperature=0).token_ids


def kinds():
    """Returns the kinds of the large entries in the JIT cache."""
    return sorted(entry.kind for entry in Cache().entries() if entry.kind in ("library", "weights"))


def models(*arguments, status=0):
    result = CliRunner().invoke(app, ["models", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture(autouse=True)
def home(gorgon_home, tmp_path, monkeypatch):
    """Libraries are copied from the cache that all tests share, so that none is compiled twice."""
    compile_library = build.compile_library

    def copy_library(request, folder, report):
        shared = Cache(gorgon_home)
        entry = shared.obtain("library", request.cache_key(), "tiny", lambda new: compile_library(request, new, report))
        shutil.copytree(entry, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)

    monkeypatch.setattr(build, "compile_library", copy_library)
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def other_folder(tmp_path_factory):
    """The tiny model with other weights, which needs the same library."""
    return tiny.save(tiny.make_model(1), tmp_path_factory.mktemp("other"))


@pytest.fixture(autouse=True)
def hub(tiny_folder, other_folder, drafters, tmp_path, monkeypatch):
    folders = {"org/tiny": tiny_folder, "org/other": other_folder, "maker/heads": drafters("eagle3-original")[0]}
    repos = {repo: snapshot(folder) for repo, folder in folders.items()}
    with mock_hub(repos, tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.fixture
def own(tiny_folder, tmp_path):
    """A user's own copy of the tiny model."""
    return shutil.copytree(tiny_folder, tmp_path / "mine" / "final")


@pytest.fixture
def expected(plain):
    return plain.generate(PROMPT, max_tokens=8, temperature=0).token_ids
