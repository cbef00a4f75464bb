"""No test that was meant to run is skipped in silence. Each case runs pytest with this project's settings."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SKIPS = {
    "in the test": "def test_it():\n    pytest.skip('no widget')",
    "by a marker": "@pytest.mark.skipif(True, reason='no widget')\ndef test_it(): pass",
    "in a fixture": "@pytest.fixture\ndef widget():\n    pytest.skip('no widget')\ndef test_it(widget): pass",
    "of a module": "pytest.importorskip('no_such_module', reason='no widget')",
}


def run_pytest(folder, source, *flags):
    (folder / "test_sample.py").write_text(f"import pytest\n{source}\ndef test_other(): pass\n")
    settings = ["-c", ROOT / "pyproject.toml", "--rootdir", folder, "--confcutdir", folder, "-p", "tests.support.skips"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""}
    command = [sys.executable, "-m", "pytest", *settings, *flags, "test_sample.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("kind", SKIPS)
def test_a_skip_passes_unless_it_is_forbidden(kind, tmp_path):
    assert "1 skipped" in run_pytest(tmp_path, SKIPS[kind]).stdout
    result = run_pytest(tmp_path, SKIPS[kind], "--forbid-skips")
    name = "test_sample.py" if kind == "of a module" else "test_sample.py::test_it"
    assert result.returncode in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.INTERRUPTED)
    assert f"{name} must not be skipped: no widget" in result.stdout


def test_a_skip_in_a_parallel_worker_fails_the_run(tmp_path):
    result = run_pytest(tmp_path, SKIPS["in the test"], "--forbid-skips", "--numprocesses", "1")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "test_it must not be skipped: no widget" in result.stdout


def test_an_expected_failure_is_no_skip(tmp_path):
    result = run_pytest(tmp_path, "@pytest.mark.xfail\ndef test_it(): assert False", "--forbid-skips")
    assert result.returncode == pytest.ExitCode.OK


def test_a_gpu_test_is_deselected_by_default_and_cannot_skip_when_asked_for(tmp_path):
    source = "@pytest.mark.gpu\n" + SKIPS["in the test"]
    assert "1 passed, 1 deselected" in run_pytest(tmp_path, source, "--forbid-skips").stdout
    result = run_pytest(tmp_path, source, "-m", "gpu")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "test_it must not be skipped: no widget" in result.stdout


def test_asking_for_slow_tests_does_not_ask_for_a_gpu(tmp_path):
    source = "@pytest.mark.slow\n@pytest.mark.gpu\ndef test_card(): assert 0\n@pytest.mark.slow\ndef test_long(): pass"
    assert "1 passed, 2 deselected" in run_pytest(tmp_path, source, "-m", "slow").stdout
    assert "1 failed, 2 deselected" in run_pytest(tmp_path, source, "-m", "gpu").stdout
