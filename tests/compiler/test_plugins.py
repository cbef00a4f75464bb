"""Families and passes from another installed package, and what a failure of the compiler leaves behind."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import tiny
from tests.support.families.case import SIZES, Case
from tests.support.numerics import assert_close

TOKENS = tiny.prompt(70)
FAMILY = "[gorgon.families]\ntanh_gate = tanh_gate.family:build\n"
LOGITS = f"""
import sys, numpy, gorgon
with gorgon.Engine(sys.argv[1], "f32", speculation="off") as engine:
    numpy.save(sys.argv[2], engine.logits({TOKENS}))
"""


def llama_with(activation):
    return Case("llama", {**SIZES, "num_hidden_layers": 2, "hidden_act": activation}).make()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tiny.save(llama_with("tanh"), tmp_path_factory.mktemp("tanh_gate"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "model_type": "tanh_gate"}))
    return folder


class Installation:
    """The package as pip would install it, on the path of the processes that `run` starts."""

    def __init__(self, folder):
        self.site = shutil.copytree(Path(__file__).parent / "plugin", folder / "site")
        self.home = folder / "home"
        self._metadata = self.site / "tanh_gate-1.0.dist-info"
        self._metadata.mkdir()
        (self._metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: tanh-gate\nVersion: 1.0\n")

    def register(self, entry_points):
        (self._metadata / "entry_points.txt").write_text(entry_points)

    def run(self, *arguments, **variables):
        path = os.pathsep.join([str(self.site), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = {**os.environ, "PYTHONPATH": path, "GORGON_HOME": str(self.home), **variables}
        return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)

    def logits(self, checkpoint):
        path = self.site / "logits.npy"
        result = self.run("-c", LOGITS, checkpoint, path)
        assert result.returncode == 0, result.stderr
        return np.load(path)

    def compile_error(self, checkpoint):
        result = self.run("-m", "gorgon", "compile", checkpoint, "-o", self.site / "bundle")
        assert result.returncode == 1
        assert "Traceback" not in result.stderr
        return result.stderr.splitlines()[-1]


@pytest.fixture
def installed(tmp_path):
    return Installation(tmp_path)


def test_a_family_and_a_pass_from_outside_match_torch_and_are_part_of_the_cache_key(installed, checkpoint):
    installed.register(FAMILY)
    assert_close(installed.logits(checkpoint), tiny.reference_logits(llama_with("tanh"), TOKENS), 1e-4)

    installed.register(f"{FAMILY}[gorgon.passes]\nTanhToSigmoid = tanh_gate.passes:tanh_to_sigmoid\n")
    assert_close(installed.logits(checkpoint), tiny.reference_logits(llama_with("sigmoid"), TOKENS), 1e-4)

    arguments = ("-c", LOGITS, checkpoint, installed.site / "logits.npy")
    assert installed.run(*arguments, GORGON_JIT_POLICY="READONLY").returncode == 0
    with (installed.site / "tanh_gate" / "family.py").open("a") as source:
        source.write("# An edit.\n")
    assert "READONLY" in installed.run(*arguments, GORGON_JIT_POLICY="READONLY").stderr


@pytest.mark.parametrize(
    ("entry_points", "message"),
    [
        ("", "unknown architecture 'tanh_gate'"),
        (
            "[gorgon.families]\ntanh_gate = tanh_gate.gone:build",
            "tanh_gate.gone:build, registered as .* cannot be loaded",
        ),
    ],
)
def test_a_family_that_is_missing_or_broken_is_named(installed, checkpoint, entry_points, message):
    installed.register(entry_points)
    assert re.search(message, installed.compile_error(checkpoint))


@pytest.mark.parametrize(("name", "function"), [("raising", "divide_by_zero"), ("crashing", "read_address_zero")])
def test_a_failure_names_a_log_with_its_traceback(installed, checkpoint, name, function):
    installed.register(f"{FAMILY}[gorgon.passes]\nBroken = tanh_gate.passes:{name}\n")
    error = installed.compile_error(checkpoint)
    [log] = (installed.home / "logs").iterdir()
    assert error.endswith(f"with the traceback in {log}")
    assert re.search(rf'passes.py", line \d+,? in {function}', log.read_text())
    assert '"model_type": "tanh_gate"' in log.read_text()
