"""A library's tensors in a GPU's memory, and how the host reads and writes the loop's state there.

The many small settings go up in one copy before a call, and the few reports that every step needs come down in one
copy after it. Anything else moves only when, and only as far as, it is indexed.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gorgon.formats.manifest import POOLED, Role, TensorSpec
from gorgon.formats.state import SCHEMA
from gorgon.runtime.backends.cuda.stream import CudaStream
from gorgon.runtime.host_array import HostArray
from gorgon.runtime.tensors import checked_weight, tensor_bytes

_REPORTED = frozenset(tensor.name for tensor in SCHEMA if tensor.reported)
_LARGEST_SETTING = 10_000  # bytes; a larger tensor would slow the copy that precedes most calls
_ALIGNMENT = 128  # a cache line of the GPU


class _Group:
    """Tensors that lie together on the GPU and on the host, so that one copy moves them all."""

    def __init__(self, stream: CudaStream, specs: Sequence[TensorSpec], pinned: bool) -> None:
        offsets = {}
        size = 0
        for spec in specs:
            offsets[spec.name] = size
            size += -(-tensor_bytes(spec) // _ALIGNMENT) * _ALIGNMENT
        self._stream = stream
        self._memory = stream.pinned(size) if pinned else np.zeros(size, np.uint8)
        self._address = stream.allocate(size)
        self.addresses = {name: self._address + offset for name, offset in offsets.items()}
        self.arrays = {
            spec.name: np.ndarray(spec.shape, spec.dtype, self._memory, offsets[spec.name]) for spec in specs
        }
        self.outdated: set[str] = set()  # the tensors whose two copies differ

    def upload(self) -> None:
        self._stream.upload(self._address, self._memory)
        self.outdated.clear()

    def download(self) -> None:
        with self._stream.gpu.current():
            self._stream.download(self._memory, self._address)
        self.outdated.clear()


class _Setting:
    """A small tensor that only the host writes. A write reaches the GPU with the next call."""

    def __init__(self, group: _Group, name: str) -> None:
        self._outdated = group.outdated
        self._name = name
        self._array = group.arrays[name]
        self.shape = self._array.shape

    def __getitem__(self, index: Any) -> Any:
        return self._array[index].copy()

    def __setitem__(self, index: Any, values: Any) -> None:
        self._array[index] = values
        self._outdated.add(self._name)


class _Report:
    """A small tensor that only the library writes. The first read after a call that wrote it waits for the GPU."""

    def __init__(self, group: _Group, name: str) -> None:
        self._group = group
        self._name = name
        self._array = group.arrays[name]
        self.shape = self._array.shape

    def __getitem__(self, index: Any) -> Any:
        if self._name in self._group.outdated:
            self._group.download()
        values = self._array[index]
        return values.copy() if values.ndim else values  # the next download would change a view

    def __setitem__(self, index: Any, values: Any) -> None:
        raise TypeError(f"only the library writes {self._name}")


class _DeviceArray:
    """Any other tensor of the state. Each access copies the run of memory that its index selects."""

    def __init__(self, stream: CudaStream, address: int, spec: TensorSpec, library_writes: bool) -> None:
        self.shape = spec.shape
        self._stream = stream
        self._library_writes = library_writes
        self._copy = np.zeros(spec.shape, spec.dtype)  # takes memory only where it is touched
        self._displacement = address - self._copy.ctypes.data

    def __getitem__(self, index: Any) -> Any:
        run = self._run(index)
        if self._library_writes and run.size:
            with self._stream.gpu.current():
                self._stream.download(run, run.ctypes.data + self._displacement)
        return run.copy()[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        run = self._run(index)
        before = None if self._library_writes else run.tobytes()
        run[...] = values
        if run.size and before != run.tobytes():
            with self._stream.gpu.current():
                self._stream.upload(run.ctypes.data + self._displacement, run)

    def _run(self, index: Any) -> np.ndarray:
        indices = index if isinstance(index, tuple) else (index,)
        run = self._copy[(*indices, ...)]  # the ellipsis makes even one element a view
        if not run.flags.c_contiguous:
            raise IndexError(f"{index} does not select one run of a GPU's tensor")
        return run


class DeviceTensors:
    """Allocates all of a library's tensors. `addresses` has each one's, and `arrays` the host's view of the state."""

    def __init__(
        self,
        stream: CudaStream,
        specs: Sequence[TensorSpec],
        weights: Mapping[str, np.ndarray],
        blocks: Mapping[Role, int],
        written: Collection[str],
    ) -> None:
        """`blocks` sizes the pooled tensors, and `written` names the tensors that any entry point writes."""
        state = [spec for spec in specs if spec.role == "state"]
        settings = [spec for spec in state if spec.name not in written and tensor_bytes(spec) <= _LARGEST_SETTING]
        reports = [spec for spec in state if spec.name in written and spec.name in _REPORTED]
        self._settings = _Group(stream, settings, pinned=False)
        self._reports = _Group(stream, reports, pinned=True)
        self._reports.outdated |= _REPORTED
        self.addresses = self._settings.addresses | self._reports.addresses
        self.arrays: dict[str, HostArray] = {}
        self.arrays |= {spec.name: _Setting(self._settings, spec.name) for spec in settings}
        self.arrays |= {spec.name: _Report(self._reports, spec.name) for spec in reports}

        for spec in [spec for spec in specs if spec.name not in self.addresses]:
            count = blocks.get(spec.role, 1) if spec.role in POOLED else 1
            address = stream.allocate(count * tensor_bytes(spec), zeroed=spec.role != "weight")
            self.addresses[spec.name] = address
            if spec.role == "weight":
                stream.upload(address, checked_weight(spec, weights))
            elif spec.role == "state":
                self.arrays[spec.name] = _DeviceArray(stream, address, spec, spec.name in written)

    def prepare_call(self, writes: frozenset[str]) -> None:
        """Sends the settings if any has changed, and notes which reports the call will write."""
        if self._settings.outdated:
            self._settings.upload()
        self._reports.outdated |= writes & _REPORTED
