"""Builds a wheel with just enough of Gorgon to run bundles, for Python apps."""

import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from gorgon import __version__
from gorgon.errors import GorgonError
from gorgon.support.files import one_line
from gorgon.support.full_disk import check_tool_output, temporary_folder
from gorgon.support.sources import PACKAGE_FOLDER

# An import-linter contract keeps these from needing the rest of Gorgon.
_FILES = ("__init__.py", "async_engine.py", "engine.py", "errors.py", "py.typed")
_PACKAGES = ("formats", "protocol", "runtime", "support")
_DEPENDENCIES = ("jinja2", "llguidance", "numpy", "pydantic", "tokenizers")  # their bounds are Gorgon's own

_BUILD = "import sys; from flit_core.buildapi import build_wheel; print(build_wheel(sys.argv[1]))"
_ZIP_EPOCH = "315532800"  # 1980, the date of every file, so that the same sources give the same wheel


def write_runtime_wheel(folder: Path) -> Path:
    """Builds the wheel with flit_core, which needs no network, and returns its path."""
    folder.mkdir(parents=True, exist_ok=True)
    with temporary_folder("gorgon-wheel-") as project:
        _copy_sources(Path(project, "gorgon"))
        Path(project, "pyproject.toml").write_text(_pyproject(), encoding="utf-8")
        # A build back end reads the project in its working folder, so it gets a process of its own.
        result = subprocess.run(
            [sys.executable, "-P", "-c", _BUILD, folder.absolute()],
            cwd=project,
            env={**os.environ, "SOURCE_DATE_EPOCH": _ZIP_EPOCH},
            capture_output=True,
            text=True,
        )
    if result.returncode:
        check_tool_output(result.stderr, folder)
        cause = one_line(result.stderr.strip().rpartition("\n")[2])
        raise GorgonError(f"cannot build the runtime wheel: {cause}; install Gorgon again")
    return folder / result.stdout.strip()


def _copy_sources(target: Path) -> None:
    sources = [PACKAGE_FOLDER / name for name in _FILES]
    for package in _PACKAGES:
        sources += (PACKAGE_FOLDER / package).rglob("*.py")
    for source in sources:
        copy = target / source.relative_to(PACKAGE_FOLDER)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)


def _pyproject() -> str:
    metadata = importlib.metadata.metadata("gorgon")
    requirements = []
    for requirement in metadata.get_all("Requires-Dist", []):
        name = re.split(r"[^\w.-]", requirement)[0]
        if name in _DEPENDENCIES:
            requirements.append(requirement)
    project = {
        "name": "gorgon-runtime",
        "version": __version__,
        "description": "Runs Gorgon bundles, without the compiler",
        "license": metadata["License-Expression"],
        "requires-python": metadata["Requires-Python"],
        "dependencies": requirements,
    }
    # A string, or a list of strings, is written alike in JSON and in TOML.
    fields = [f"{key} = {json.dumps(value)}" for key, value in project.items()]
    return "\n".join(["[project]", *fields, "[tool.flit.module]", 'name = "gorgon"', ""])
