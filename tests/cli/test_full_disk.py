"""A full disk ends any command with one line that says so. /dev/full stands for the disk, and fails as one does."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from gorgon.cache import Cache
from gorgon.errors import DiskFull, GorgonError
from gorgon.formats.tensor_file import write_tensor_file
from gorgon.packaging.apps.cmake import run_tool
from gorgon.packaging.folders import replacing
from gorgon.support.full_disk import temporary_folder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")

FILL = "echo 'int x;' | cc -E - > /dev/full"  # the C compiler's own words for it


def gorgon(*arguments, stdout=subprocess.DEVNULL, **variables):
    command = [sys.executable, "-m", "gorgon", *map(str, arguments)]
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(command, input="Hi\n", stdout=stdout, stderr=subprocess.PIPE, text=True, env=environment)


def check_one_line(result, place):
    *before, last = result.stderr.splitlines()
    assert result.returncode == 1, result.stderr
    assert last.startswith("error: the disk is full") and str(place) in last, result.stderr
    assert not any(word in line for line in before for word in ("Traceback", "Exception", "report")), result.stderr


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", [["--help"], ["cache", "list"]], ids=" ".join)
def test_on_stdout(arguments, unbuffered):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        check_one_line(gorgon(*arguments, stdout=full, PYTHONUNBUFFERED=unbuffered), "output")


@pytest.mark.slow
def test_on_stdout_in_a_chat(tiny_folder):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        check_one_line(gorgon("chat", tiny_folder, "--max-tokens", 8, stdout=full), "output")


@pytest.mark.parametrize("failure", [FILL, "echo 'ld: final link failed: Disk quota exceeded' >&2; exit 1"])
def test_in_the_c_compilers_temporary_folder(tiny_folder, tmp_path, failure):
    compiler = script(tmp_path / "cc", failure)
    result = gorgon("chat", tiny_folder, CC=compiler, GORGON_HOME=tmp_path / "home", TMPDIR=tmp_path)
    check_one_line(result, f"the temporary folder {tmp_path}")


@pytest.mark.slow
def test_in_the_linker_that_the_compilers_process_runs(tiny_folder, tmp_path):
    compiler = script(tmp_path / "cc", f'case "$*" in *thread_pool*) {FILL};; *) exec cc "$@";; esac')
    check_one_line(gorgon("compile", tiny_folder, "-o", tmp_path / "bundle", CC=compiler), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["cc"]


def test_in_the_compilers_process_itself(tiny_folder, tmp_path):
    """Only that process imports TVM, which this one stands in for."""
    (tmp_path / "tvm.py").write_text("open('/dev/full', 'wb', buffering=0).write(b'x')")
    path = os.pathsep.join([str(tmp_path), *filter(None, sys.path)])
    result = gorgon("chat", tiny_folder, PYTHONPATH=path, GORGON_HOME=tmp_path / "home")
    check_one_line(result, tmp_path / "home")
    assert not (tmp_path / "home" / "logs").exists()


def test_in_a_build_tool_of_a_package():
    with pytest.raises(DiskFull, match="the disk is full"):
        run_tool("sh", "-c", f"echo error: something else first; seq 1000; {FILL}")


def test_in_training(tiny_folder, tmp_path):
    from gorgon.training.options import TrainingOptions
    from gorgon.training.run import train_heads

    (tmp_path / ".training").mkdir()
    (tmp_path / ".training" / "settings.partial").symlink_to("/dev/full")
    with pytest.raises(DiskFull, match=f"the disk is full .* at {tmp_path}"):
        train_heads(TrainingOptions(model=str(tiny_folder), output=tmp_path, context=128))


def write_plainly(folder):
    shutil.copyfile(__file__, "/dev/full")


def write_weights(folder):
    def chunks():
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        yield

    write_tensor_file(folder / "weights.safetensors", [("x", "float32", (1,))], chunks(), {})


@pytest.mark.parametrize("write", [write_plainly, write_weights])
def test_in_the_cache_an_output_or_a_temporary_folder_and_nothing_is_lost(tmp_path, write):
    cache = Cache(tmp_path / "home")
    with pytest.raises(DiskFull, match=f"at {cache.folder}; free some space, or set GORGON_HOME"):
        cache.obtain("weights", {}, "a model", write)
    assert cache.entries() == []

    output = tmp_path / "output"
    output.mkdir()
    (output / "earlier").touch()
    with pytest.raises(DiskFull, match=f"at {output}; free"), replacing(output, lambda folder: None) as fresh:
        write(fresh)
    assert [path.name for path in output.iterdir()] == ["earlier"]

    with pytest.raises(DiskFull, match="set TMPDIR"), replacing(output, lambda folder: None), temporary_folder():
        write(tmp_path)


def test_other_faults_are_not_blamed_on_the_disk(tmp_path):
    with pytest.raises(GorgonError, match="No such file") as raised:
        Cache(tmp_path).obtain("weights", {}, "a model", lambda folder: (folder / "a" / "b").write_text(""))
    assert not isinstance(raised.value, DiskFull)
