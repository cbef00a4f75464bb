"""What the loop asks of a loaded library, on a CPU or a GPU."""

from collections.abc import Callable
from typing import Any, Protocol

from gorgon.formats.manifest import Manifest
from gorgon.runtime.backends.cpu.library import KernelTime


class Backend(Protocol):
    manifest: Manifest
    device: str
    isa: str

    def __getitem__(self, name: str) -> Any:
        """One of the loop's tensors. Index it at once, to read or to write one run of its memory."""

    def call(self, entry: str, sequences: int, level: int = 0) -> Callable[[], float] | None:
        """Runs an entry point. A GPU only starts it, and returns a function that waits and gives its seconds."""

    def time_kernels(self, on: bool) -> list[KernelTime]: ...

    def copy_state(self, source: int, target: int) -> None: ...

    def close(self) -> None: ...
