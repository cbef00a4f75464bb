"""A library's tensors in a GPU's memory, and how the host reads and writes the loop's state there.

The many small settings go up in one copy before a call, and the few reports that every step needs come down in one
copy after it. Anything else moves only when, and only as far as, it is indexed.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gorgon.formats.manifest import POOLED, SIZES, Role, TensorSpec
from gorgon.formats.state import SCHEMA, SLOTS
from gorgon.runtime.backends.cuda.stream import CudaStream
from gorgon.runtime.backends.cuda.transfers import EntryDownloads, Reports, Settings
from gorgon.runtime.host_array import HostArray
from gorgon.runtime.state_view import StateView
from gorgon.runtime.tensors import checked_weight, tensor_bytes

REPORTED = frozenset(tensor.name for tensor in SCHEMA if tensor.reported)
_PER_SLOT = frozenset(tensor.name for tensor in SCHEMA if tensor.shape[0] == SLOTS)
_TOKEN_RESULTS = ("accepted_count", "accepted_tokens", "accepted_sources")
_LOGPROB_RESULTS = ("accepted_logprobs", "top_tokens", "top_logprobs")
_LARGEST_SETTING = 10_000  # bytes; a larger tensor would slow the copy that precedes most calls
_SIZES = TensorSpec("sizes of the call", "state", "int32", (len(SIZES),))  # they travel with the settings


class _Report:
    """A small tensor that only the library writes. The first read after a call that wrote it waits for the GPU."""

    def __init__(self, reports: Reports, spec: TensorSpec) -> None:
        self.shape = spec.shape
        self._reports = reports
        self._name = spec.name

    def __getitem__(self, index: Any) -> Any:
        return self._reports.read(self._name)[index]

    def __setitem__(self, index: Any, values: Any) -> None:
        raise TypeError(f"only the library writes {self._name}")


class _DeviceArray:
    """Any other tensor of the state. Each access copies the run of memory that its index selects."""

    def __init__(
        self, stream: CudaStream, flush: Callable[[], None], address: int, spec: TensorSpec, library_writes: bool
    ) -> None:
        self.shape = spec.shape
        self._stream = stream
        self._flush = flush
        self._library_writes = library_writes
        self._copy = np.zeros(spec.shape, spec.dtype)  # takes memory only where it is touched
        self._displacement = address - self._copy.ctypes.data

    def __getitem__(self, index: Any) -> Any:
        run = self._run(index)
        if self._library_writes and run.size:
            self._flush()
            with self._stream.gpu.current():
                self._stream.download(run, run.ctypes.data + self._displacement)
        return run.copy()[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        run = self._run(index)
        before = None if self._library_writes else run.tobytes()
        run[...] = values
        if run.size and before != run.tobytes():
            self._flush()
            with self._stream.gpu.current():
                self._stream.upload(run.ctypes.data + self._displacement, run)

    def _run(self, index: Any) -> np.ndarray:
        indices = index if isinstance(index, tuple) else (index,)
        run = self._copy[(*indices, ...)]  # the ellipsis makes even one element a view
        if not run.flags.c_contiguous:
            raise IndexError(f"{index} does not select one run of a GPU's tensor")
        return run


class DeviceTensors:
    """Allocates all of a library's tensors.

    `addresses` has the address of each, and of each of the call's `sizes`. `arrays` is the host's view of the state.
    """

    def __init__(
        self,
        stream: CudaStream,
        specs: Sequence[TensorSpec],
        weights: Mapping[str, np.ndarray],
        blocks: Mapping[Role, int],
        written: Collection[str],
        flush: Callable[[], None],
    ) -> None:
        """`blocks` sizes the pooled tensors, and `written` names the tensors that any entry point writes.

        `flush` starts the calls that were held back, which no copy may overtake.
        """
        state = [spec for spec in specs if spec.role == "state"]
        settings = [spec for spec in state if spec.name not in written and tensor_bytes(spec) <= _LARGEST_SETTING]
        reports = [spec for spec in state if spec.name in written and spec.name in REPORTED]
        per_slot = [spec for spec in settings if spec.name in _PER_SLOT]
        per_step = [spec for spec in settings if spec.name not in _PER_SLOT]
        self.settings = Settings(stream, seldom=per_slot, often=[*per_step, _SIZES])
        self.reports = Reports(stream, reports, flush)
        self._logprobs = EntryDownloads(stream, [spec for spec in state if spec.name in _LOGPROB_RESULTS])
        self.sizes = self.settings.arrays[_SIZES.name]
        self.addresses = self.settings.addresses | self.reports.addresses
        sizes_address = self.addresses.pop(_SIZES.name)
        self.addresses |= {size: sizes_address + self.sizes.itemsize * index for index, size in enumerate(SIZES)}
        self.arrays: dict[str, HostArray] = {spec.name: self.settings.arrays[spec.name] for spec in settings}
        self.arrays |= {spec.name: _Report(self.reports, spec) for spec in reports}

        for spec in [spec for spec in specs if spec.name not in self.addresses]:
            count = blocks.get(spec.role, 1) if spec.role in POOLED else 1
            address = stream.allocate(count * tensor_bytes(spec), zeroed=spec.role != "weight")
            self.addresses[spec.name] = address
            if spec.role == "weight":
                stream.upload(address, checked_weight(spec, weights))
            elif spec.role == "state":
                self.arrays[spec.name] = _DeviceArray(stream, flush, address, spec, spec.name in written)

    def fetch_results(self, entries: int, logprobs: bool) -> Callable[[], StateView]:
        fetches = dict.fromkeys(_TOKEN_RESULTS, self.reports.fetch())
        if logprobs:
            fetches |= dict.fromkeys(_LOGPROB_RESULTS, self._logprobs.fetch(self.addresses, entries))
        view = StateView()

        def results() -> StateView:
            while fetches:
                name, fetch = fetches.popitem()
                setattr(view, name, fetch[name])
            return view

        return results
