"""The few calls of CUDA's driver API that Gorgon makes, and the GPU that it finds through them.

They are bound with ctypes, not through NVIDIA's cuda-bindings. That is a compiled package with a release for each
major version of CUDA, whereas with ctypes a GPU's bundle runs from the pure Python runtime wheel and needs only the
driver. Opening the library by name also lets the tests put an emulated driver in its place.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from gorgon.errors import GorgonError
from gorgon.formats.backends import Card
from gorgon.runtime.backends.base import DeviceAbsent
from gorgon.support.host import available_memory

DRIVER_LIBRARY = "libcuda.so.1"
PCI_DEVICES = Path("/sys/bus/pci/devices")

_PCI_VENDOR = "0x10de"  # NVIDIA
_PCI_DISPLAY_CLASS = "0x03"  # which compute cards have too, unlike NVIDIA's bridges and sound devices
_NO_DEVICE = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE: a toolkit or a driver, but no card to use
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_MULTIPROCESSORS = 16  # CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED
_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
_CAPABILITY_MINOR = 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
_SHARED_BYTES_PER_MULTIPROCESSOR = 81  # CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
_SHARED_BYTES_PER_BLOCK = 97  # CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
_OLDEST_CAPABILITY = (8, 0)
_OLDEST_DRIVER = 12
PORTABLE_VARIANT = "sm_80"  # it comes with PTX, which serves any later GPU
_NAME_BYTES = 256
_NOTHING_TO_UNDO = nullcontext()

_Out = c_void_p  # points to where the driver writes a result
_Handle = c_void_p  # of a context, a stream, a module, a function, a graph, a node or an event
_HostPointer = c_void_p
_DevicePointer = c_uint64

# Each symbol with its parameters. All return a CUresult.
_SIGNATURES: dict[str, dict[str, Any]] = {
    "cuInit": {"flags": c_uint},
    "cuDriverGetVersion": {"version": _Out},
    "cuDeviceGet": {"device": _Out, "ordinal": c_int},
    "cuDeviceGetName": {"name": _Out, "length": c_int, "device": c_int},
    "cuDeviceGetAttribute": {"value": _Out, "attribute": c_int, "device": c_int},
    "cuDevicePrimaryCtxRetain": {"context": _Out, "device": c_int},
    "cuCtxGetCurrent": {"context": _Out},
    "cuCtxPushCurrent_v2": {"context": _Handle},
    "cuCtxPopCurrent_v2": {"context": _Out},
    "cuMemGetInfo_v2": {"free": _Out, "total": _Out},
    "cuMemAlloc_v2": {"address": _Out, "size": c_size_t},
    "cuMemFree_v2": {"address": _DevicePointer},
    "cuMemAllocHost_v2": {"address": _Out, "size": c_size_t},
    "cuMemFreeHost": {"address": _HostPointer},
    "cuMemsetD8Async": {"address": _DevicePointer, "value": c_uint, "size": c_size_t, "stream": _Handle},
    "cuMemcpyHtoDAsync_v2": {"target": _DevicePointer, "source": _HostPointer, "size": c_size_t, "stream": _Handle},
    "cuMemcpyDtoHAsync_v2": {"target": _HostPointer, "source": _DevicePointer, "size": c_size_t, "stream": _Handle},
    "cuMemcpyDtoDAsync_v2": {"target": _DevicePointer, "source": _DevicePointer, "size": c_size_t, "stream": _Handle},
    "cuStreamCreate": {"stream": _Out, "flags": c_uint},
    "cuStreamDestroy_v2": {"stream": _Handle},
    "cuStreamSynchronize": {"stream": _Handle},
    "cuModuleLoadData": {"module": _Out, "image": _HostPointer},
    "cuModuleUnload": {"module": _Handle},
    "cuModuleGetFunction": {"function": _Out, "module": _Handle, "name": _HostPointer},
    "cuFuncSetAttribute": {"function": _Handle, "attribute": c_int, "value": c_int},
    "cuGraphCreate": {"graph": _Out, "flags": c_uint},
    "cuGraphAddKernelNode_v2": {
        "node": _Out,
        "graph": _Handle,
        "dependencies": _HostPointer,
        "dependency_count": c_size_t,
        "parameters": _HostPointer,
    },
    "cuGraphAddEventRecordNode": {
        "node": _Out,
        "graph": _Handle,
        "dependencies": _HostPointer,
        "dependency_count": c_size_t,
        "event": _Handle,
    },
    "cuGraphAddDependencies_v2": {
        "graph": _Handle,
        "from_nodes": _HostPointer,
        "to_nodes": _HostPointer,
        "edge_data": _HostPointer,
        "count": c_size_t,
    },
    "cuGraphInstantiateWithFlags": {"executable": _Out, "graph": _Handle, "flags": c_uint64},
    "cuGraphUpload": {"executable": _Handle, "stream": _Handle},
    "cuGraphLaunch": {"executable": _Handle, "stream": _Handle},
    "cuGraphDestroy": {"graph": _Handle},
    "cuGraphExecDestroy": {"executable": _Handle},
    "cuEventCreate": {"event": _Out, "flags": c_uint},
    "cuEventDestroy_v2": {"event": _Handle},
    "cuEventRecord": {"event": _Handle, "stream": _Handle},
    "cuEventSynchronize": {"event": _Handle},
    "cuEventElapsedTime": {"milliseconds": _Out, "start": _Handle, "end": _Handle},
}
_SYMBOLS = {symbol.removesuffix("_v2"): symbol for symbol in _SIGNATURES}  # by the name that the manual uses


class CudaError(GorgonError):
    def __init__(self, message: str, out_of_memory: bool) -> None:
        super().__init__(message)
        self.out_of_memory = out_of_memory


class Driver:
    """Its attributes are the driver's calls, which raise `CudaError` when they fail.

    Each is bound on first use, since an older driver lacks some that only a newer one is asked for.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Callable[..., None]:
        symbol = _SYMBOLS[name]
        function = self._library[symbol]
        function.argtypes = list(_SIGNATURES[symbol].values())

        def checked(*arguments: Any) -> None:
            if status := function(*arguments):
                raise self._error(name, status)

        setattr(self, name, checked)
        return checked

    def has(self, name: str) -> bool:
        return hasattr(self._library, _SYMBOLS[name])

    def create(self, name: str, *arguments: Any) -> int:
        """Makes a call whose first parameter receives a handle, an address or a number, and returns that."""
        result = c_uint64()
        getattr(self, name)(byref(result), *arguments)
        return result.value

    def _error(self, name: str, status: int) -> CudaError:
        text = c_char_p()
        self._library.cuGetErrorString(status, byref(text))
        cause = text.value.decode() if text.value else f"error {status}"
        out_of_memory = status == _OUT_OF_MEMORY
        cure = "free some GPU memory" if out_of_memory else "check the GPU with nvidia-smi"
        return CudaError(f"CUDA's {name} failed: {cause}; {cure}", out_of_memory)


class GpuContext:
    """The first GPU that CUDA_VISIBLE_DEVICES shows, and its primary context, which libraries such as torch share."""

    def __init__(self, driver: Driver, quick_driver: Driver) -> None:
        self.driver = driver
        # For calls that never wait. They keep the GIL, which a busy thread would give back only after milliseconds.
        self.quick_driver = quick_driver
        driver.cuInit(0)
        self.driver_version = driver.create("cuDriverGetVersion")  # 1000 * major + 10 * minor
        self.driver_major = self.driver_version // 1000
        self._device = driver.create("cuDeviceGet", 0)
        name = ctypes.create_string_buffer(_NAME_BYTES)
        driver.cuDeviceGetName(name, len(name), self._device)
        self.name = name.value.decode()
        major = self._attribute(_CAPABILITY_MAJOR)
        minor = self._attribute(_CAPABILITY_MINOR)
        self.capability = (major, minor)
        self.own_variant = f"sm_{major}{minor}"
        if self.capability < _OLDEST_CAPABILITY:
            raise GorgonError(f"{self.name} has compute capability {major}.{minor} and Gorgon needs 8.0; use the CPU")
        if self.driver_major < _OLDEST_DRIVER:
            raise GorgonError(
                f"the NVIDIA driver is for CUDA {self.driver_major} and Gorgon needs {_OLDEST_DRIVER}; upgrade it"
            )

    def current(self) -> AbstractContextManager[None]:
        """Makes the context current, as all other calls need.

        A thread that had no context keeps this one, which saves two calls next time. Any other gets its own back.
        """
        found = c_void_p()
        self.quick_driver.cuCtxGetCurrent(byref(found))
        if not found:
            self.driver.cuCtxPushCurrent(self._context)
        elif found.value != self._context:
            return self._pushed()
        return _NOTHING_TO_UNDO

    @property
    def card(self) -> Card:
        return Card(
            multiprocessors=self._attribute(_MULTIPROCESSORS),
            shared_bytes=self._attribute(_SHARED_BYTES_PER_BLOCK),
            shared_bytes_per_multiprocessor=self._attribute(_SHARED_BYTES_PER_MULTIPROCESSOR),
        )

    @property
    def integrated(self) -> bool:
        """Whether its memory is the system's, as in a Jetson or a DGX Spark. A driver that cannot say means no."""
        try:
            return bool(self._attribute(_INTEGRATED))
        except CudaError:
            return False

    def free_memory(self) -> int:
        """For an integrated GPU, the driver counts the page cache as used, though it gives way to any allocation."""
        if self.integrated:
            return available_memory()
        total = c_size_t()
        with self.current():
            return self.driver.create("cuMemGetInfo", byref(total))

    def runnable_variants(self, names: Iterable[str]) -> list[str]:
        """Returns those that may run here, best first: this GPU's own, its generation's, and the portable one.

        Machine code runs within its major version, but for integrated GPUs that is not promised.
        """
        preferred = [self.own_variant, f"sm_{self.capability[0]}0", PORTABLE_VARIANT]
        if wants_portable_variant():
            preferred.reverse()
        offered = set(names)
        return [name for name in dict.fromkeys(preferred) if name in offered]

    def best_variant(self, names: Iterable[str]) -> str | None:
        return next(iter(self.runnable_variants(names)), None)

    def _attribute(self, attribute: int) -> int:
        return self.driver.create("cuDeviceGetAttribute", attribute, self._device)

    @functools.cached_property
    def _context(self) -> int:
        return self.driver.create("cuDevicePrimaryCtxRetain", self._device)

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        self.driver.cuCtxPushCurrent(self._context)
        try:
            yield
        finally:
            self.driver.cuCtxPopCurrent(byref(c_void_p()))


def wants_portable_variant() -> bool:
    return os.environ.get("GORGON_ISA") == PORTABLE_VARIANT


def find_gpu() -> GpuContext:
    return open_gpu(DRIVER_LIBRARY)


def has_gpu() -> bool:
    """Returns whether the machine has a card or its driver. A Jetson's GPU, or one under WSL, is on no PCI bus."""
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return _has_card()
    return True


def _has_card() -> bool:
    """Asks the PCI bus, which needs no driver."""
    with suppress(OSError):
        for device in PCI_DEVICES.iterdir():
            is_nvidias = (device / "vendor").read_text().strip() == _PCI_VENDOR
            if is_nvidias and (device / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
                return True
    return False


@functools.cache
def open_gpu(name: str) -> GpuContext:
    """Opens the driver library of that name, once for each process."""
    try:
        library = ctypes.CDLL(name)
    except OSError as error:
        kind = GorgonError if _has_card() else DeviceAbsent
        raise kind("there is no NVIDIA driver on this machine; install one, or use the CPU") from error
    if library.cuInit(0) in _NO_DEVICE and not _has_card():
        raise DeviceAbsent("the NVIDIA driver finds no GPU on this machine; use the CPU")
    return GpuContext(Driver(library), Driver(ctypes.PyDLL(name)))
