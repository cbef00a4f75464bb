"""What the runtime wheel holds and asks for. test_desktop.py installs it and runs a bundle."""

import importlib.metadata
import os
import sys
import tomllib
import zipfile
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement

import gorgon
from gorgon import GorgonError
from gorgon.packaging.apps.wheel import write_runtime_wheel

ROOT = Path(gorgon.__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return write_runtime_wheel(tmp_path_factory.mktemp("roué") / "python")


@pytest.fixture(scope="module")
def distribution(wheel):
    [found] = importlib.metadata.distributions(path=[str(wheel)])
    return found


def test_it_holds_whole_packages_of_python_alone(wheel):
    assert wheel.name == f"gorgon_runtime-{gorgon.__version__}-py3-none-any.whl"
    expected = {f"gorgon/{name}" for name in ("__init__.py", "engine.py", "async_engine.py", "errors.py", "py.typed")}
    for package in ("formats", "support", "runtime", "protocol"):
        expected |= {path.relative_to(ROOT).as_posix() for path in ROOT.glob(f"gorgon/{package}/**/*.py")}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if name.startswith("gorgon/")} == expected
        assert all(archive.read(name) == (ROOT / name).read_bytes() for name in expected)


def test_it_asks_for_what_its_modules_import(distribution):
    graph = grimp.build_graph("gorgon", include_external_packages=True, cache_dir=None)
    imported = set()
    for path in distribution.files:
        if path.suffix == ".py":
            module = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
            imported |= {name.partition(".")[0] for name in graph.find_modules_directly_imported_by(module)}
    # No bundle has a dtype for which ml_dtypes would be imported, and pydantic pins its own core.
    # An image without Pillow is refused with the command that installs it.
    needed = imported - sys.stdlib_module_names - {"gorgon", "ml_dtypes", "pydantic_core", "PIL"}
    assert {Requirement(text).name for text in distribution.requires} == needed


def test_it_asks_for_the_versions_that_gorgon_does(distribution):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = set(map(Requirement, project["dependencies"]))
    assert set(map(Requirement, distribution.requires)) < ours, "reinstall Gorgon if pyproject.toml has changed"
    assert distribution.metadata["Requires-Python"] == project["requires-python"]
    assert distribution.metadata["License-Expression"] == project["license"]


def test_the_same_sources_give_the_same_bytes(wheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TZ", "Pacific/Auckland")
    mask = os.umask(0o077)
    try:
        again = write_runtime_wheel(Path("relative"))
    finally:
        os.umask(mask)
    assert again.read_bytes() == wheel.read_bytes()


def test_a_failed_build_is_one_line(wheel, tmp_path):
    (tmp_path / wheel.name / "in the way").mkdir(parents=True)
    with pytest.raises(GorgonError, match=r"^cannot build the runtime wheel: IsADirectoryError[^\n]*$"):
        write_runtime_wheel(tmp_path)
