"""Recognises a full disk or a spent quota, whichever library or tool ran into it, and words the error."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from gorgon.errors import DiskFull

_CODES = (errno.ENOSPC, errno.EDQUOT)
# What tools, and libraries with exceptions of their own, say. The last two are Zig's.
_PHRASES = (*map(os.strerror, _CODES), "NoSpaceLeft", "DiskQuota")
_NO_TEMPORARY_FOLDER = "No usable temporary directory"  # tempfile's words, once it could write in none


def tool_environment() -> dict[str, str]:
    """Returns this process's environment, but for the language: a tool's messages must stay in English."""
    return {**os.environ, "LANGUAGE": "en", "LC_MESSAGES": "C"}


def check_tool_output(output: str, folder: object = None) -> None:
    """Raises if a tool that failed says that it had no room. It wrote temporary files, and perhaps in `folder`."""
    if reason := _reason_in(output):
        temporary = f"the temporary folder {tempfile.gettempdir()}"
        if folder:
            raise _disk_full(reason, f"{folder} or {temporary}", "move the one that is full")
        raise _disk_full(reason, temporary, "set TMPDIR")


def raise_if_full(output: str) -> None:
    """Raises if another process says that it had no room. The caller's `reporting_full_disk` knows where it wrote."""
    if reason := _reason_in(output):
        raise OSError(errno.ENOSPC, reason)


@contextmanager
def reporting_full_disk(place: object, cure: str) -> Iterator[None]:
    """Turns whatever a full disk causes into `DiskFull`. `cure` says how to write elsewhere."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        for cause in _causes(error):
            if isinstance(cause, DiskFull):
                raise DiskFull(str(cause)) from error
            if _NO_TEMPORARY_FOLDER in str(cause):
                raise DiskFull("the disk is full, or no temporary folder is writable; free some space") from error
            if reason := _reason_in(str(cause)):
                raise _disk_full(reason, place, cure) from error
        raise


def says_disk_is_full(error: BaseException) -> bool:
    return _reason_in(str(error)) is not None


@contextmanager
def temporary_folder(prefix: str = "gorgon-") -> Iterator[str]:
    """A temporary folder, which often lies on a smaller disk than the output does."""
    with (
        reporting_full_disk("the temporary folder", "set TMPDIR"),
        tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as folder,
    ):
        yield folder


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Follows contexts too, since torch answers a failed write with an error about its position in the file."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _reason_in(text: str) -> str | None:
    return next((phrase for phrase in _PHRASES if phrase in text), None)


def _disk_full(reason: str, place: object, cure: str) -> DiskFull:
    return DiskFull(f"the disk is full ({reason}) at {place}; free some space, or {cure} to another disk")
