"""Handles the SIGBUS that comes of reading a mapped file which has shrunk."""

import contextlib
import ctypes
import os
import signal
import weakref
from typing import Protocol

_UNEXPLAINED = b"error: a mapped file could not be read (SIGBUS); check the disk, and that nothing rewrote the model\n"
_STDERR = 2


class Mapped(Protocol):
    def blank_if_changed(self) -> bool:
        """If the file has changed, makes its whole mapping readable again and returns True."""


watched: weakref.WeakSet[Mapped] = weakref.WeakSet()


def catch_bus_errors() -> None:
    """Lets the process survive a fault in a `watched` mapping, and say why it dies of any other.

    Signals belong to the program, so only Gorgon's own commands call this. A handler set with Python's `signal` would
    never run, since it waits for the faulting instruction to finish.
    """
    if os.name == "posix":
        ctypes.CDLL(None).signal(signal.SIGBUS, _on_bus_error)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _on_bus_error(number: int) -> None:
    """Runs on the thread that read the file. A kernel holds no lock there, so Python may run on it."""
    blanked = [mapped for mapped in list(watched) if mapped.blank_if_changed()]
    if not blanked:
        with contextlib.suppress(OSError):
            os.write(_STDERR, _UNEXPLAINED)
        ctypes.CDLL(None).signal(number, None)  # the default action
        signal.raise_signal(number)
