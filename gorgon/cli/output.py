"""Guards a command's output: a terminal gets no control sequences, and a full disk ends the command in one line."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from gorgon.errors import DiskFull, GorgonError
from gorgon.support.full_disk import reporting_full_disk, says_disk_is_full

# Every control sequence starts with one of these, so escaping them works however a stream is cut into pieces.
_CONTROLS = (*range(0x20), *range(0x7F, 0xA0))
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\n\t"} | {ord("\r"): ""}


def write(text: str, stream: TextIO) -> None:
    """Writes text that a model or a file may have chosen. A pipe or a file gets it unchanged."""
    print(text.translate(_ESCAPES) if stream and stream.isatty() else text, end="", file=stream, flush=True)


def tell(*lines: str) -> None:
    """Writes lines to stderr, which gets all that is not a command's result."""
    write("".join(f"{line}\n" for line in lines), sys.stderr)


@contextmanager
def guarding_output() -> Iterator[None]:
    with reporting_full_disk("the command's output", "redirect it"):
        try:
            yield
        except DiskFull:
            raise
        except (GorgonError, OSError) as error:
            # These name the place themselves. Only a failed write to a stream does not.
            if says_disk_is_full(error) and getattr(error, "filename", True):
                raise DiskFull(f"the disk is full: {error}") from error
            raise
        finally:
            _flush()


def _flush() -> None:
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        # Python would try again as it exits, and print the exception.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader may stop early, as `head` does
            raise
