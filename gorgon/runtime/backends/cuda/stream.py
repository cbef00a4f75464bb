"""A CUDA stream, which owns all the memory and the handles that were created for it."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from gorgon.runtime.backends.cuda.driver import CudaError, GpuContext
from gorgon.runtime.backends.cuda.graphs import CudaGraph, GraphCache

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: it does not wait for other libraries' work on the default stream
_UNTIMED = 2  # CU_EVENT_DISABLE_TIMING
_LARGEST_QUICK_UPLOAD = 64 * 1024  # bytes; CUDA lets a larger copy from pageable memory wait for the stream


class CudaStream:
    """The GPU's context must be current for every method."""

    def __init__(self, gpu: GpuContext) -> None:
        self.gpu = gpu
        self.driver = gpu.driver
        self._quick_driver = gpu.quick_driver
        self.graphs = GraphCache(self.driver)
        self._owned: list[tuple[str, int]] = []  # each handle after the name of the call that destroys it
        self.handle = self.own("cuStreamCreate", "cuStreamDestroy", _NON_BLOCKING)

    def own(self, create: str, destroy: str, *arguments: Any) -> int:
        """Returns the handle that the call `create` makes. `close` will pass it to the call `destroy`."""
        handle = self.driver.create(create, *arguments)
        self._owned.append((destroy, handle))
        return handle

    def allocate(self, size: int, zeroed: bool = True) -> int:
        """Returns the address of that many bytes on the GPU."""
        address = self.own("cuMemAlloc", "cuMemFree", max(size, 1))
        if zeroed:
            self.driver.cuMemsetD8Async(address, 0, size, self.handle)
        return address

    def pinned(self, size: int) -> np.ndarray:
        """Returns page-locked bytes of the host, which the GPU writes directly. They are gone after `close`."""
        address = self.own("cuMemAllocHost", "cuMemFreeHost", size)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def upload(self, address: int, values: np.ndarray) -> None:
        """Queues a copy to the GPU from pageable memory, which may change on return, since the driver stages it."""
        self.upload_from(address, values.ctypes.data, values.nbytes)

    def upload_from(self, address: int, host_address: int, size: int) -> None:
        driver = self._quick_driver if size <= _LARGEST_QUICK_UPLOAD else self.driver
        driver.cuMemcpyHtoDAsync(address, host_address, size, self.handle)

    def download(self, values: np.ndarray, address: int) -> None:
        """Waits for the queued work, and fills `values` from the GPU."""
        self.driver.cuMemcpyDtoHAsync(values.ctypes.data, address, values.nbytes, self.handle)
        self.wait()

    def queue_download(self, pinned_address: int, address: int, size: int) -> None:
        """Queues a copy to the host's pinned memory, which must be left alone until a later event has passed."""
        self._quick_driver.cuMemcpyDtoHAsync(pinned_address, address, size, self.handle)

    def launch(self, graph: CudaGraph) -> None:
        self._quick_driver.cuGraphLaunch(graph.handle, self.handle)

    def copy(self, target: int, source: int, size: int) -> None:
        """Queues a copy within the GPU."""
        self.driver.cuMemcpyDtoDAsync(target, source, size, self.handle)

    def wait(self) -> None:
        self.driver.cuStreamSynchronize(self.handle)

    def event(self, timed: bool = True) -> int:
        return self.own("cuEventCreate", "cuEventDestroy", 0 if timed else _UNTIMED)

    def record(self, event: int) -> None:
        self._quick_driver.cuEventRecord(event, self.handle)

    def seconds(self, start: int, end: int) -> float:
        """Waits for the second event, and returns the time between the two."""
        milliseconds = ctypes.c_float()
        self.driver.cuEventSynchronize(end)
        self.driver.cuEventElapsedTime(ctypes.byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def close(self) -> None:
        """Frees everything. Errors are ignored: after a fault on the GPU every call fails, and nothing is left."""
        if not self._owned:
            return
        with contextlib.suppress(CudaError):
            self.graphs.clear()
        with contextlib.suppress(CudaError):
            self.wait()
        while self._owned:
            destroy, handle = self._owned.pop()
            with contextlib.suppress(CudaError):
                getattr(self.driver, destroy)(handle)
