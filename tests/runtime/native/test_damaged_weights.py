"""Damaged weights are refused by both runtimes, which hash sound ones only once and share what they remember."""

import hashlib
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gorgon import Engine, GorgonError
from gorgon.formats.manifest import Manifest
from tests.runtime.native.binding import NativeError
from tests.runtime.native.support import make_bundle, seal

WEIGHTS = "weights.safetensors"
LARGE = 5 * 2**20  # a smaller file is hashed on every load


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        [byte] = file.read(1)
        file.seek(-1000, os.SEEK_END)
        file.write(bytes([byte ^ 1]))


def zero_from_halfway(path):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    os.truncate(path, size)


def flip_and_restore_the_time(path):
    before = path.stat()
    flip_a_bit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(scope="module")
def large_bundle(tiny_folder, tmp_path_factory):
    """Its weights hold one more tensor, which nothing reads."""
    folder = make_bundle(tiny_folder, tmp_path_factory.mktemp("large"))
    save_file({**load_file(folder / WEIGHTS), "zzz": np.ones(LARGE // 4, np.int32)}, folder / WEIGHTS)
    seal(folder)
    return folder


@pytest.fixture
def large(large_bundle, tmp_path):
    return shutil.copytree(large_bundle, tmp_path / "large")


@pytest.fixture(autouse=True)
def home(large_bundle, drafting_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "new" / "home"))
    return tmp_path / "new" / "home"


@pytest.fixture
def loaders(runtime):
    return {
        "python": lambda folder: Engine(folder, threads=1).close(),
        "c": lambda folder: runtime.open(folder).close(),
    }


@pytest.fixture(params=["python", "c"])
def load(request, loaders):
    return loaders[request.param]


def refuses(load, folder, name=WEIGHTS):
    with pytest.raises((GorgonError, NativeError), match=f"{name} is (missing or )?damaged"):
        load(folder)


def forge_record(record, folder):
    """Makes the record vouch for the weights as they now are, as if a failing disk had changed them."""
    status = (folder / WEIGHTS).stat()
    kept = record.read_text().split()[:3]
    fields = [*kept, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    record.write_text(" ".join(map(str, fields)) + "\n")


def verify(folder):
    return subprocess.run([sys.executable, "-m", "gorgon", "verify", folder], capture_output=True, text=True)


@pytest.mark.parametrize("damage", [flip_a_bit, zero_from_halfway])
@pytest.mark.parametrize("name", [WEIGHTS, "draft.safetensors"])
def test_damage_is_refused_by_name(load, drafting_bundle, tmp_path, name, damage):
    folder = shutil.copytree(drafting_bundle, tmp_path / "copy")
    damage(folder / name)
    refuses(load, folder, name)
    load(drafting_bundle)


@pytest.mark.parametrize("damage", [flip_a_bit, zero_from_halfway, flip_and_restore_the_time])
def test_damage_after_a_good_load_is_refused_too(load, large, damage):
    load(large)
    damage(large / WEIGHTS)
    refuses(load, large)
    refuses(load, large)


@pytest.mark.parametrize("first", ["python", "c"])
def test_a_later_load_trusts_the_record_of_either_runtime(loaders, first, load, large, home):
    names = sorted(large.iterdir())
    loaders[first](large)
    assert sorted(large.iterdir()) == names
    [record] = (home / "verified").iterdir()
    digest = hashlib.sha256((large / WEIGHTS).read_bytes()).hexdigest()
    written = record.read_text()
    assert written.startswith(f"gorgon-verified 1 {digest} ")
    forge_record(record, large)
    assert record.read_text() == written
    flip_a_bit(large / WEIGHTS)
    forge_record(record, large)
    load(large)  # which shows that nothing was hashed


@pytest.mark.parametrize(
    "change", [lambda text: text.replace(" 1 ", " 2 ", 1), lambda text: text[:-1], lambda text: ""]
)
def test_a_record_of_another_version_or_a_damaged_one_counts_for_nothing(load, large, home, change):
    load(large)
    [record] = (home / "verified").iterdir()
    sound = record.read_text()
    record.write_text(change(sound))
    load(large)
    assert record.read_text() == sound


def test_a_record_does_not_serve_another_manifest(load, large):
    load(large)
    manifest = Manifest.read(large)
    manifest.files[WEIGHTS] = "0" * 64
    manifest.write(large)
    refuses(load, large)


def test_without_a_writable_home_the_bundle_keeps_the_record(load, large, home):
    home.parent.write_text("a file, which not even root can make a folder in")
    load(large)
    flip_a_bit(large / WEIGHTS)
    forge_record(large / f".{WEIGHTS}.verified", large)
    load(large)


def test_with_nowhere_to_write_each_load_hashes(load, large, home):
    home.parent.write_text("")
    (large / f".{WEIGHTS}.verified").mkdir()
    load(large)
    flip_a_bit(large / WEIGHTS)
    refuses(load, large)


def test_verify_hashes_whatever_is_remembered_and_names_every_fault(loaders, large, home):
    sound = verify(large)
    assert (sound.returncode, sound.stderr) == (0, "")
    assert f"All {len(list(large.iterdir()))} files" in sound.stdout

    flip_a_bit(large / WEIGHTS)
    forge_record(next((home / "verified").iterdir()), large)
    tokenizer = (large / "tokenizer.json").rename(large.parent / "tokenizer.json")
    (large / "SHA256SUMS").write_text("")
    faulty = verify(large)
    assert (faulty.returncode, faulty.stdout, faulty.stderr.count("\n")) == (1, "", 1)
    assert f"tokenizer.json is missing, {WEIGHTS} is damaged, SHA256SUMS is damaged" in faulty.stderr

    tokenizer.rename(large / "tokenizer.json")
    for load in loaders.values():
        refuses(load, large)


def test_verify_refuses_a_folder_that_is_no_bundle(tiny_folder):
    result = verify(tiny_folder)
    assert result.returncode == 1 and "manifest.json is missing" in result.stderr
