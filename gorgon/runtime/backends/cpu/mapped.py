"""Keeps a running model safe from writes into its files, such as those of `cp` over a bundle.

Weights are mapped, so a write changes them under the model, and reading past a file's new end raises SIGBUS.
"""

import ctypes
import hashlib
import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from gorgon.errors import FileOverwritten
from gorgon.runtime.tensors import map_file, tensors_in
from gorgon.support import bus_errors

_MAP_FIXED = 0x10  # on Linux and macOS; Python's mmap has no name for it


class MappedWeights:
    """One file of weights. It is known by its descriptor, so renaming another file into its place changes nothing."""

    def __init__(self, path: Path, digest: str | None) -> None:
        """`digest` is the SHA-256 that the file is known to have."""
        self._path = path
        self._digest = digest
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self._status = os.fstat(self._file.fileno())
        self._memory = map_file(self._file)
        self.tensors = tensors_in(path, self._memory)
        self.blanked = False
        bus_errors.watched.add(self)

    def check(self) -> None:
        """Raises unless the weights are still the same. A file that was touched, or copied over itself, passes."""
        if not self.blanked:
            status = os.fstat(self._file.fileno())
            if not self._differs(status):
                return
            if status.st_size == self._status.st_size and self._has_its_digest():
                self._status = status
                return
        raise FileOverwritten(
            f"{self._path} was overwritten while the model was running; "
            "load it again, and next time move new files into place with `mv` instead of copying over the old ones"
        )

    def blank_if_changed(self) -> bool:
        """Puts zeros in the place of a file that has changed, so that a kernel which is reading it can finish."""
        if self._differs(os.fstat(self._file.fileno())):
            self.blanked = True
            address = ctypes.c_void_p(np.frombuffer(self._memory, np.uint8).ctypes.data)
            size = ctypes.c_size_t(len(self._memory))
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
            ctypes.CDLL(None).mmap(address, size, mmap.PROT_READ, flags, -1, ctypes.c_int64(0))
        return self.blanked

    def _differs(self, status: os.stat_result) -> bool:
        return (status.st_size, status.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns)

    def _has_its_digest(self) -> bool:
        if self._digest is None:  # the JIT cache's files are never written twice
            return True
        self._file.seek(0)
        return hashlib.file_digest(self._file, "sha256").hexdigest() == self._digest
