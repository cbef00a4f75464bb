"""`cp` over a bundle that is running."""

import os
import shutil
import signal
import subprocess
import sys

import openai
import pytest

from gorgon import Engine, GorgonError
from tests.runtime.native.support import GREEDY, make_bundle
from tests.support.server import serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

WEIGHTS = "weights.safetensors"
OVERWRITTEN = "weights.safetensors was overwritten while the model was running"


@pytest.fixture(scope="module")
def original(roomy_folder, tmp_path_factory):
    return make_bundle(roomy_folder, tmp_path_factory.mktemp("original"), "lookup")


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


def python(program, *arguments):
    command = [sys.executable, "-c", f"if True:{program}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.parametrize("size", [0, 1000, None], ids=["emptied", "cut", "same size"])
def test_other_weights_stop_the_engine_by_name(bundle, size):
    with Engine(bundle, threads=1) as engine:
        engine.generate("Hi", **GREEDY)
        (bundle / WEIGHTS).write_bytes((bundle / WEIGHTS).read_bytes()[::-1][:size])
        with pytest.raises(GorgonError, match=OVERWRITTEN):
            engine.generate("Hi", **GREEDY)


def test_what_leaves_the_weights_as_they_were_does_no_harm(original, bundle):
    with Engine(bundle, threads=1) as engine:
        expected = engine.generate("Hi", **GREEDY).token_ids
        shutil.copytree(original, bundle, copy_function=shutil.copyfile, dirs_exist_ok=True)
        assert engine.generate("Hi", **GREEDY).token_ids == expected
        os.truncate(bundle / "model.so", 0)
        (bundle / "other").write_text("other weights")
        (bundle / "other").replace(bundle / WEIGHTS)
        assert engine.generate("Hi", **GREEDY).token_ids == expected


@pytest.mark.parametrize("invited", [True, False])
def test_a_write_within_a_step_is_caught_only_for_a_program_that_asks(bundle, invited):
    program = f"""
        import contextlib, os, sys
        from gorgon import Engine, GorgonError
        from gorgon.support.bus_errors import catch_bus_errors

        @contextlib.contextmanager
        def cutting():
            os.truncate(sys.argv[1] + "/{WEIGHTS}", 0)
            yield

        if {invited}:
            catch_bus_errors()
        with Engine(sys.argv[1], threads=3) as engine:
            engine.internals.library.turn = cutting()
            try:
                engine.generate("Hi" * 100)
            except GorgonError as error:
                print(error)
    """
    result = python(program, bundle)
    assert (result.returncode, OVERWRITTEN in result.stdout) == ((0, True) if invited else (-signal.SIGBUS, False))


def test_any_other_bus_error_ends_the_process_with_a_message(tmp_path):
    (tmp_path / "file").write_bytes(bytes(100))
    program = """
        import mmap, sys
        from gorgon.support.bus_errors import catch_bus_errors
        catch_bus_errors()
        with open(sys.argv[1], "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            memory[0]
    """
    result = python(program, tmp_path / "file")
    assert result.returncode == -signal.SIGBUS and "a mapped file could not be read" in result.stderr


def test_a_server_names_the_cause_and_loads_the_bundle_again(original, bundle):
    with serving(bundle, "--threads", 2) as server:
        body = {"model": "m", "prompt": "Hi", "temperature": 0}
        expected = server.http.post("/v1/completions", json=body | GREEDY).json()["choices"]
        endless = server.client.completions.create(**body, n=8, stream=True, extra_body={"ignore_eos": True})
        next(endless)
        for name in ("model.so", WEIGHTS):
            os.truncate(bundle / name, 0)
        with pytest.raises(openai.APIError, match=OVERWRITTEN):
            list(endless)
        assert server.http.get("/health").status_code == 503
        assert "missing or damaged" in server.http.post("/v1/completions", json=body | GREEDY).text
        shutil.copytree(original, bundle, dirs_exist_ok=True)
        assert server.http.post("/v1/completions", json=body | GREEDY).json()["choices"] == expected
        assert server.http.get("/health").status_code == 200 and OVERWRITTEN in server.log.read_text()


def test_a_client_that_does_not_read_cannot_keep_a_stopped_engine_from_loading_again(original, bundle):
    unread = {"prompt": "Hi", "ignore_eos": True, "stream": True, "logprobs": 20, "n": 8}
    body = {"prompt": "Hi"} | GREEDY
    with serving(bundle, "--threads", 1, program=("tests.server.impatient",)) as server, server.open_request(unread):
        server.wait_until_paused()
        os.truncate(bundle / WEIGHTS, 0)
        assert OVERWRITTEN in server.http.post("/v1/completions", json=body).text
        shutil.copy(original / WEIGHTS, bundle)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.http.post("/v1/completions", json=body).status_code == 200


TEMPORARY_FOLDERS = {
    "usable": "",
    "unwritable": "tempfile.tempdir += '/absent'",  # permissions would not stop root
    "full": "resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))",
    "refused by the loader": "shutil.copy = lambda file, folder: shutil.copyfile(os.devnull, folder + '/model.so')",
}


@pytest.mark.parametrize("kind", TEMPORARY_FOLDERS)
def test_a_bundle_runs_whatever_the_temporary_folder_and_leaves_nothing_there(original, tmp_path, kind):
    program = f"""
        import os, resource, shutil, sys, tempfile
        from gorgon import Engine
        tempfile.tempdir = sys.argv[2]
        {TEMPORARY_FOLDERS[kind]}
        with Engine(sys.argv[1], threads=1) as engine:
            print(len(engine.generate("Hi", max_tokens=2, ignore_eos=True).token_ids), os.listdir(sys.argv[2]))
            print(sys.argv[1] + "/model.so" in open("/proc/self/maps").read())
    """
    result = python(program, original, tmp_path)
    assert result.stdout == f"2 []\n{kind != 'usable'}\n", result.stderr
