"""Ends a command in one line if its output, or anything else that it writes, finds the disk full."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gorgon.errors import DiskFull, GorgonError
from gorgon.support.full_disk import reporting_full_disk, says_disk_is_full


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
