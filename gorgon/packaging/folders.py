"""Replaces an output folder whole or not at all, and never one that holds somebody else's files."""

import contextlib
import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from gorgon.errors import GorgonError
from gorgon.support.files import expand_home, one_line
from gorgon.support.full_disk import reporting_full_disk

_AT_FDCWD = -100  # Linux: paths are relative to the working folder
_EXCHANGE = 2  # Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP


@contextlib.contextmanager
def replacing(output: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `output` once it is complete.

    `check` raises if the existing folder may not be replaced.
    """
    output = expand_home(output).resolve()
    with reporting_full_disk(output, "point -o"), _staging(output, check) as fresh:
        yield fresh


@contextlib.contextmanager
def _staging(output: Path, check: Callable[[Path], None]) -> Iterator[Path]:
    import filelock  # slow to import, and loading a bundle does not need it

    prefix = f".{output.name}.gorgon-"
    try:
        check_output(output, check)
        output.parent.mkdir(parents=True, exist_ok=True)
        for scratch in output.parent.iterdir():  # what killed runs left behind
            if scratch.name.startswith(prefix) and (scratch / "new").exists():
                with contextlib.suppress(OSError), filelock.FileLock(scratch / "lock", timeout=0):
                    shutil.rmtree(scratch)
        with (
            tempfile.TemporaryDirectory(prefix=prefix, dir=output.parent) as name,
            filelock.FileLock(Path(name) / "lock"),
        ):
            fresh = Path(name) / "new"
            fresh.mkdir()
            yield fresh
            check_output(output, check)  # minutes may have passed
            _swap(fresh, output)
    except OSError as error:
        raise _unwritable(output, error) from error


def check_output(output: Path, check: Callable[[Path], None]) -> None:
    try:
        if output.is_dir():
            check(output)
        elif output.exists():
            raise GorgonError(f"{output} is a file; choose an empty folder")
    except OSError as error:
        raise _unwritable(output, error) from error


def _unwritable(output: Path, error: OSError) -> GorgonError:
    return GorgonError(f"cannot write {output}: {one_line(error)}; choose another folder")


def _swap(fresh: Path, output: Path) -> None:
    if not output.exists():
        fresh.rename(output)
    elif not _exchange(fresh, output):
        old = output.rename(fresh.with_name("old"))
        try:
            fresh.rename(output)
        except BaseException:
            old.rename(output)
            raise


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, where the system and the file system can."""
    one = os.fsencode(first)
    other = os.fsencode(second)
    with contextlib.suppress(AttributeError):
        if sys.platform == "linux":
            return bool(ctypes.CDLL(None).renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE) == 0)
        if sys.platform == "darwin":
            return bool(ctypes.CDLL(None).renamex_np(one, other, _EXCHANGE) == 0)
    return False
