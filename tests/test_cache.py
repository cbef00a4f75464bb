"""The JIT cache store, with real processes for races and kills."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from gorgon.cache import RECORD_NAME, Cache, JitPolicy, records
from gorgon.errors import GorgonError
from gorgon.home import gorgon_home
from gorgon.support.files import file_sha256

KEY = {"a": 1, "b": [2, 3]}
# Its build announces itself, then lasts until stdin closes.
WORKER = """
import sys
from gorgon.cache import Cache, JitPolicy

def build(folder):
    (folder / "lib").write_text("half")
    print("building", flush=True)
    sys.stdin.read()
    (folder / "lib").write_text("whole")

print("started", flush=True)
print((Cache(sys.argv[1], JitPolicy.ON).obtain("library", {"a": 1, "b": [2, 3]}, "tiny", build) / "lib").read_text())
"""


class Builder:
    count = 0

    def __call__(self, folder):
        assert not list(folder.iterdir())
        self.count += 1
        (folder / "lib").write_text("whole")
        (folder / "data").mkdir()
        (folder / "data/weights").write_bytes(bytes(1000))


@pytest.fixture
def build():
    return Builder()


@pytest.fixture
def start_worker(tmp_path):
    workers = []

    def start():
        command = [sys.executable, "-c", WORKER, tmp_path]
        workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert workers[-1].stdout.readline() == "started\n"
        return workers[-1]

    yield start
    for worker in workers:
        with worker:
            worker.kill()


def obtain(root, build, policy="ON", key=KEY):
    return Cache(root, JitPolicy[policy]).obtain("library", key, "tiny", build)


def refusal(action):
    with pytest.raises(GorgonError) as caught:
        action()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def leftovers(root):
    return list(root.glob("jit/.*.tmp"))


def disk_state(root):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in [root, *root.rglob("*")]}


def test_environment(tmp_path, monkeypatch):
    for name in ("GORGON_HOME", "GORGON_JIT_POLICY", "MLC_JIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    assert "gorgon" in gorgon_home().parts and JitPolicy.from_environment() is JitPolicy.ON
    monkeypatch.setenv("GORGON_HOME", str(tmp_path))
    monkeypatch.setenv("MLC_JIT_POLICY", "REDO")
    assert (Cache().folder, Cache().policy) == (tmp_path / "jit", JitPolicy.REDO)
    monkeypatch.setenv("GORGON_JIT_POLICY", "readonly")
    assert JitPolicy.from_environment() is JitPolicy.READONLY
    monkeypatch.setenv("GORGON_JIT_POLICY", "maybe")
    assert "GORGON_JIT_POLICY is 'maybe'" in refusal(JitPolicy.from_environment)


def test_builds_once_per_key(tmp_path, build):
    entry = obtain(tmp_path, build)
    assert obtain(tmp_path, build, key={"b": (2, 3), "a": 1}) == entry and build.count == 1
    assert obtain(tmp_path, build, key={"a": 2}) != entry and build.count == 2
    assert file_sha256(entry / "lib") == hashlib.sha256(b"whole").hexdigest()


def test_policies(tmp_path, build):
    assert "missing" in refusal(lambda: obtain(tmp_path, build, "READONLY"))
    assert not list(tmp_path.iterdir())
    entry = obtain(tmp_path, build)
    assert "gorgon compile" in refusal(lambda: obtain(tmp_path, build, "OFF"))
    assert obtain(tmp_path, build, "READONLY") == entry and build.count == 1
    assert obtain(tmp_path, build, "REDO") == entry and build.count == 2
    assert not leftovers(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: (entry / "lib").write_text("wrong"),
        lambda entry: (entry / "data/weights").write_bytes(b""),
        lambda entry: shutil.rmtree(entry / "data"),
        lambda entry: (entry / RECORD_NAME).unlink(),
        lambda entry: (entry / RECORD_NAME).write_text("[]"),
        lambda entry: (entry / RECORD_NAME).write_text("{"),
        lambda entry: (entry / RECORD_NAME).write_text(
            json.dumps(json.loads((entry / RECORD_NAME).read_text()) | {"version": 0})
        ),
        lambda entry: (shutil.rmtree(entry), entry.touch()),
    ],
)
def test_damaged_entry_is_rebuilt(tmp_path, build, damage):
    damage(obtain(tmp_path, build))
    assert len(Cache(tmp_path).entries()) == 1
    assert "damaged" in refusal(lambda: obtain(tmp_path, build, "READONLY"))
    assert (obtain(tmp_path, build) / "lib").read_text() == "whole" and build.count == 2
    assert not leftovers(tmp_path)


def test_large_files_are_hashed_only_when_touched(tmp_path, build, monkeypatch):
    monkeypatch.setattr(records, "_ALWAYS_HASH_BYTES", 100)
    weights = obtain(tmp_path, build) / "data/weights"

    def hashed(policy="ON"):
        names = []
        monkeypatch.setattr(records, "file_sha256", lambda path: names.append(path.name) or file_sha256(path))
        obtain(tmp_path, build, policy)
        return set(names)

    assert hashed() == {"lib"}
    os.utime(weights, (1, 1))
    before = disk_state(tmp_path)
    assert hashed("READONLY") == {"lib", "weights"} and disk_state(tmp_path) == before
    assert hashed() == {"lib", "weights"}
    assert hashed() == {"lib"} and build.count == 1
    while weights.stat().st_ctime_ns == before[weights][1]:  # the file system's clock is coarse
        weights.write_bytes(b"x" * 1000)
        os.utime(weights, (1, 1))
    hashed()
    assert build.count == 2


@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError(errno.ENOSPC, "No space left on device"), GorgonError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failed_build_leaves_the_cache_sound(tmp_path, build, error, raised):
    def fail(folder):
        (folder / "lib").write_text("half")
        raise error

    for policy in ("ON", "REDO"):
        with pytest.raises(raised):
            obtain(tmp_path, fail, policy)
        assert not leftovers(tmp_path)
        assert (obtain(tmp_path, build) / "lib").read_text() == "whole" and build.count == 1


def test_unwritable_home(tmp_path, build):
    (tmp_path / "file").touch()
    assert "GORGON_HOME" in refusal(lambda: obtain(tmp_path / "file", build))


def test_a_build_may_obtain_another_entry(tmp_path, build):
    outer = obtain(tmp_path, lambda folder: shutil.copy(obtain(tmp_path, build, key={}) / "lib", folder))
    assert (outer / "lib").read_text() == "whole"


def test_two_processes_build_once(tmp_path, start_worker):
    first = start_worker()
    assert first.stdout.readline() == "building\n"
    second = start_worker()
    with pytest.raises(subprocess.TimeoutExpired):
        second.wait(0.3)
    assert Cache(tmp_path).clear() == 0 and Cache(tmp_path).entries() == []
    assert [worker.communicate(timeout=30)[0] for worker in (first, second)] == ["whole\n", "whole\n"]


@pytest.mark.parametrize("next_key", [KEY, {}])
def test_killed_build_is_swept(tmp_path, build, start_worker, next_key):
    worker = start_worker()
    assert worker.stdout.readline() == "building\n"
    worker.kill()
    worker.wait()
    assert leftovers(tmp_path)
    assert (obtain(tmp_path, build, key=next_key) / "lib").read_text() == "whole"
    assert not leftovers(tmp_path)


def test_list_and_clear(tmp_path, build):
    cache = Cache(tmp_path, JitPolicy.ON)
    assert cache.entries() == [] and cache.clear() == 0
    path = obtain(tmp_path, build)
    kept = [tmp_path / "heads/mine/heads.safetensors", tmp_path / "jit/notes/todo.txt"]
    for file in kept:
        file.parent.mkdir(parents=True)
        file.touch()
    (path / "link").symlink_to(tmp_path / "heads")
    (entry,) = cache.entries()
    assert (entry.kind, entry.label, entry.path) == ("library", "tiny", path)
    assert cache.clear() == entry.size_bytes > 1005
    assert cache.entries() == [] and all(file.exists() for file in kept)
