"""The few calls of CUDA's driver that Gorgon makes, and the GPU that it finds through them."""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from gorgon.errors import GorgonError
from gorgon.runtime.backends.base import DeviceAbsent

DRIVER_LIBRARY = "libcuda.so.1"

_OUT_OF_MEMORY = 2
_CAPABILITY_ATTRIBUTES = (75, 76)
_OLDEST_CAPABILITY, _OLDEST_DRIVER = (8, 0), 12

# By name: the symbol's suffix, then the arguments. i is an int, u an unsigned, z a size or device address, p a pointer.
_CALLS = {
    "cuInit": ("", "u"),
    "cuDriverGetVersion": ("", "p"),
    "cuDeviceGet": ("", "pi"),
    "cuDeviceGetName": ("", "pii"),
    "cuDeviceGetAttribute": ("", "pii"),
    "cuDevicePrimaryCtxRetain": ("", "pi"),
    "cuCtxGetCurrent": ("", "p"),
    "cuCtxPushCurrent": ("_v2", "p"),
    "cuCtxPopCurrent": ("_v2", "p"),
    "cuMemGetInfo": ("_v2", "pp"),
    "cuMemAlloc": ("_v2", "pz"),
    "cuMemFree": ("_v2", "z"),
    "cuMemAllocHost": ("_v2", "pz"),
    "cuMemFreeHost": ("", "p"),
    "cuMemsetD8Async": ("", "zuzp"),
    "cuMemcpyHtoDAsync": ("_v2", "zpzp"),
    "cuMemcpyDtoHAsync": ("_v2", "pzzp"),
    "cuMemcpyDtoDAsync": ("_v2", "zzzp"),
    "cuStreamCreate": ("", "pu"),
    "cuStreamDestroy": ("_v2", "p"),
    "cuStreamSynchronize": ("", "p"),
    "cuModuleLoadData": ("", "pp"),
    "cuModuleUnload": ("", "p"),
    "cuModuleGetFunction": ("", "ppp"),
    "cuFuncSetAttribute": ("", "pii"),
    "cuGraphCreate": ("", "pu"),
    "cuGraphAddKernelNode": ("_v2", "pppzp"),
    "cuGraphAddEventRecordNode": ("", "pppzp"),
    "cuGraphAddDependencies": ("_v2", "ppppz"),
    "cuGraphInstantiateWithFlags": ("", "ppz"),
    "cuGraphLaunch": ("", "pp"),
    "cuGraphDestroy": ("", "p"),
    "cuGraphExecDestroy": ("", "p"),
    "cuEventCreate": ("", "pu"),
    "cuEventDestroy": ("_v2", "p"),
    "cuEventRecord": ("", "pp"),
    "cuEventSynchronize": ("", "p"),
    "cuEventElapsedTime": ("", "ppp"),
}
_TYPES: dict[str, Any] = {"i": c_int, "u": c_uint, "z": c_uint64, "p": c_void_p}


class CudaError(GorgonError):
    def __init__(self, message: str, out_of_memory: bool) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class Driver:
    """Its attributes are the calls, which raise `CudaError`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Callable[..., Any]:
        suffix, arguments = _CALLS[name]
        function = self._library[name + suffix]
        function.argtypes = [_TYPES[code] for code in arguments]
        function.errcheck = functools.partial(self._check, name)
        setattr(self, name, function)
        return function

    def create(self, name: str, *arguments: Any) -> int:
        """A call whose first argument receives a handle or an address."""
        handle = c_uint64()
        getattr(self, name)(byref(handle), *arguments)
        return handle.value

    def _check(self, name: str, status: Any, *_: Any) -> Any:
        if not status:
            return status
        text = c_char_p()
        self._library.cuGetErrorString(status, byref(text))
        cause = text.value.decode() if text.value else f"error {status}"
        cure = "free some GPU memory" if status == _OUT_OF_MEMORY else "check the GPU with nvidia-smi"
        raise CudaError(f"CUDA's {name} failed: {cause}; {cure}", status == _OUT_OF_MEMORY)


class Gpu:
    """The first GPU that CUDA_VISIBLE_DEVICES shows. It shares its context with other libraries, such as torch."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        driver.cuInit(0)
        self.driver_version = driver.create("cuDriverGetVersion")
        self.driver_major = self.driver_version // 1000
        self._device, name = driver.create("cuDeviceGet", 0), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), self._device)
        self.name = name.value.decode()
        self.capability = tuple(
            driver.create("cuDeviceGetAttribute", each, self._device) for each in _CAPABILITY_ATTRIBUTES
        )
        if self.capability < _OLDEST_CAPABILITY:
            found = ".".join(map(str, self.capability))
            raise GorgonError(f"{self.name} has compute capability {found} and Gorgon needs 8.0; use the CPU")
        if self.driver_major < _OLDEST_DRIVER:
            raise GorgonError(f"the NVIDIA driver is for CUDA {self.driver_major} and Gorgon needs 12; upgrade it")

    @functools.cached_property
    def _context(self) -> int:
        return self.driver.create("cuDevicePrimaryCtxRetain", self._device)

    def current(self) -> AbstractContextManager[None]:
        """All other calls need this. A thread that has no context keeps this one; another thread gets its own back."""
        found = self.driver.create("cuCtxGetCurrent")
        if not found:
            self.driver.cuCtxPushCurrent(self._context)
        return self._visiting() if found not in (0, self._context) else nullcontext()

    @contextmanager
    def _visiting(self) -> Iterator[None]:
        self.driver.cuCtxPushCurrent(self._context)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent(byref(c_void_p()))

    def free_memory(self) -> int:
        with self.current():
            return self.driver.create("cuMemGetInfo", byref(c_size_t()))

    def best_variant(self, names: Iterable[str]) -> str | None:
        """Machine code runs within its major version. sm_80 comes with PTX too, which serves any later GPU."""
        offered = set(names)
        if (wanted := os.environ.get("GORGON_ISA")) == "sm_80" and wanted in offered:
            return wanted
        return next((name for name in (f"sm_{self.capability[0]}0", "sm_80") if name in offered), None)


def find_gpu() -> Gpu:
    return open_gpu(DRIVER_LIBRARY)


@functools.cache
def open_gpu(name: str) -> Gpu:
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        raise DeviceAbsent("there is no NVIDIA driver on this machine; install one, or use the CPU") from error
    return Gpu(Driver(library))
