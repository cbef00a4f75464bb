"""Replacing an output folder."""

import errno
import subprocess
import sys
from pathlib import Path

import pytest

from gorgon import GorgonError
from gorgon.packaging import folders
from gorgon.packaging.folders import replacing
from tests.support.folders import snapshot


@pytest.fixture
def output(tmp_path):
    (tmp_path / "dist").mkdir()
    (tmp_path / "dist" / "old").write_text("old")
    return tmp_path / "dist"


def write_new(output, check=lambda folder: None):
    with replacing(output, check) as folder:
        (folder / "new").write_text("new")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_only_the_new_folder_is_left(output, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda *paths: False)
    write_new(output)
    assert snapshot(output.parent) == {"dist/new": b"new"}


def test_a_full_disk_or_a_failed_rename_keeps_the_old_folder(output, monkeypatch):
    with pytest.raises(GorgonError, match="No space left"), replacing(output, lambda folder: None) as folder:
        (folder / "half").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    rename = Path.rename

    def refuse_new(path, target):
        if path.name == "new":
            raise PermissionError("in use")
        return rename(path, target)

    monkeypatch.setattr(folders, "_exchange", lambda *paths: False)
    monkeypatch.setattr(Path, "rename", refuse_new)
    with pytest.raises(GorgonError, match="in use"):
        write_new(output)
    assert snapshot(output.parent) == {"dist/old": b"old"}


def test_a_killed_run_keeps_the_old_folder_and_the_next_run_tidies_up(output):
    script = (
        "import os, sys; from gorgon.packaging.folders import replacing\n"
        "with replacing(sys.argv[1], print) as folder: (folder / 'half').touch(); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, output], check=False).returncode == 9
    assert snapshot(output) == {"old": b"old"} and len(list(output.parent.iterdir())) == 2
    write_new(output)
    assert list(output.parent.iterdir()) == [output]


def test_two_runs_at_once_both_succeed(output):
    with replacing(output, lambda folder: None) as folder:
        (folder / "slower").write_text("slower")
        write_new(output)
    assert snapshot(output.parent) == {"dist/slower": b"slower"}


def test_a_file_added_during_the_run_is_not_lost(output):
    def check(folder):
        if (folder / "notes").exists():
            raise GorgonError("notes")

    with pytest.raises(GorgonError, match="notes"), replacing(output, check):
        (output / "notes").write_text("notes")
    assert snapshot(output) == {"old": b"old", "notes": b"notes"}
