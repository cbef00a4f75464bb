"""One queue of work on a GPU, and all that was created for it."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from gorgon.runtime.backends.cuda.driver import CudaError, Gpu
from gorgon.runtime.backends.cuda.graphs import Graphs

_NON_BLOCKING = 1


class Stream:
    """The GPU must be current."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.driver = gpu, gpu.driver
        self.graphs = Graphs(self.driver)
        self._owned: list[tuple[str, int]] = []
        self.handle = self.own("cuStreamCreate", "cuStreamDestroy", _NON_BLOCKING)

    def own(self, create: str, destroy: str, *arguments: Any) -> int:
        handle = self.driver.create(create, *arguments)
        self._owned.append((destroy, handle))
        return handle

    def allocate(self, size: int, zeroed: bool = True) -> int:
        address = self.own("cuMemAlloc", "cuMemFree", max(size, 1))
        if zeroed:
            self.driver.cuMemsetD8Async(address, 0, size, self.handle)
        return address

    def pinned(self, size: int) -> np.ndarray:
        """Bytes of the host that the GPU writes directly. They are gone after `close`."""
        address = self.own("cuMemAllocHost", "cuMemFreeHost", size)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def upload(self, address: int, values: np.ndarray) -> None:
        """The driver has taken its copy of them on return."""
        self.driver.cuMemcpyHtoDAsync(address, values.ctypes.data, values.nbytes, self.handle)

    def download(self, values: np.ndarray, address: int) -> None:
        self.driver.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, self.handle)
        self.wait()

    def wait(self) -> None:
        self.driver.cuStreamSynchronize(self.handle)

    def event(self) -> int:
        return self.own("cuEventCreate", "cuEventDestroy", 0)

    def record(self, event: int) -> None:
        self.driver.cuEventRecord(event, self.handle)

    def seconds(self, start: int, end: int) -> float:
        milliseconds = ctypes.c_float()
        self.driver.cuEventSynchronize(end)
        self.driver.cuEventElapsedTime(ctypes.byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def close(self) -> None:
        """After a fault on the GPU every call fails, and there is nothing left to free."""
        owned, self._owned = self._owned, []
        with contextlib.suppress(CudaError):
            self.graphs.drop(keep=0)
        for call, handle in [("cuStreamSynchronize", self.handle), *reversed(owned)] if owned else []:
            with contextlib.suppress(CudaError):
                getattr(self.driver, call)(handle)
