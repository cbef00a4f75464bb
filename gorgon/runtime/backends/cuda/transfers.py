"""The two copies of a step: the host's settings go up in one, and the library's reports come down in the other."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gorgon.formats.manifest import TensorSpec
from gorgon.runtime.backends.cuda.stream import CudaStream
from gorgon.runtime.tensors import tensor_bytes
from gorgon.support.arithmetic import round_up

_ALIGNMENT = 128  # a cache line of the GPU
_FETCHES = 2  # under way at once: a step's, and that of the step queued behind it


class _Packing:
    """Places tensors one after another."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self.offsets = {}
        self.size = 0
        for spec in specs:
            self.offsets[spec.name] = self.size
            self.size += round_up(tensor_bytes(spec), _ALIGNMENT)

    def addresses(self, start: int) -> dict[str, int]:
        return {name: start + offset for name, offset in self.offsets.items()}

    def view(self, name: str, memory: np.ndarray) -> np.ndarray:
        spec = self.specs[name]
        return np.ndarray(spec.shape, spec.dtype, memory, self.offsets[name])


class Settings:
    """The small tensors that only the host writes. It writes `arrays`, and `upload` sends them.

    Those that seldom change come first, and are left out of the copy unless one has.
    """

    def __init__(self, stream: CudaStream, seldom: Sequence[TensorSpec], often: Sequence[TensorSpec]) -> None:
        packing = _Packing([*seldom, *often])
        self._stream = stream
        self._written = bytearray(packing.size)
        self._sent = bytes(packing.size)
        self._seldom_size = _Packing(seldom).size
        self._address = stream.allocate(packing.size)
        memory = np.frombuffer(self._written, np.uint8)
        self._host_address = memory.ctypes.data
        self.addresses = packing.addresses(self._address)
        self.arrays = {name: packing.view(name, memory) for name in packing.specs}

    @property
    def changed(self) -> bool:
        return self._written != self._sent

    def upload(self) -> None:
        start = self._seldom_size if self._written.startswith(self._sent[: self._seldom_size]) else 0
        with self._stream.gpu.current():
            self._stream.upload_from(self._address + start, self._host_address + start, len(self._written) - start)
        self._sent = bytes(self._written)


class Fetch:
    """Tensors on their way to pinned memory, as they were at one point of the stream."""

    def __init__(self, stream: CudaStream, packing: _Packing, pinned: np.ndarray, event: int) -> None:
        self._stream = stream
        self._packing = packing
        self._pinned = pinned
        self._event = event
        self._arrived: np.ndarray | None = None

    def wait(self) -> np.ndarray:
        """Returns the bytes. From then on, the pinned memory and the event are free for another fetch."""
        if self._arrived is None:
            with self._stream.gpu.current():
                self._stream.driver.cuEventSynchronize(self._event)
            self._arrived = self._pinned.copy()
        return self._arrived

    def __getitem__(self, name: str) -> np.ndarray:
        return self._packing.view(name, self.wait())


class _Downloads:
    """Fetches a set of tensors without waiting, so that later work may be queued before they are read."""

    def __init__(self, stream: CudaStream, specs: Sequence[TensorSpec]) -> None:
        self._stream = stream
        self._packing = _Packing(specs)
        self._pinned = [stream.pinned(max(self._packing.size, 1)) for _ in range(_FETCHES)]
        self._pinned_addresses = [memory.ctypes.data for memory in self._pinned]
        self._events = [stream.event(timed=False) for _ in range(_FETCHES)]
        self._fetches: dict[int, Fetch] = {}  # the latest in each turn
        self._turns = itertools.cycle(range(_FETCHES))

    def _fetch(self, packing: _Packing, runs: Sequence[tuple[int, int, int]]) -> Fetch:
        """Each run is an offset in the packing, the address that fills it, and a size."""
        turn = next(self._turns)
        if turn in self._fetches:
            self._fetches[turn].wait()
        with self._stream.gpu.current():
            for offset, address, size in runs:
                self._stream.queue_download(self._pinned_addresses[turn] + offset, address, size)
            self._stream.record(self._events[turn])
        self._fetches[turn] = Fetch(self._stream, packing, self._pinned[turn][: packing.size], self._events[turn])
        return self._fetches[turn]


class Reports(_Downloads):
    """The small tensors that only the library writes, and that every step reads. They lie together on the GPU."""

    def __init__(self, stream: CudaStream, specs: Sequence[TensorSpec], flush: Callable[[], None]) -> None:
        super().__init__(stream, specs)
        self._flush = flush
        self._address = stream.allocate(self._packing.size)
        self._latest: Fetch | None = None
        self.addresses = self._packing.addresses(self._address)
        self.outdated: set[str] = set()  # the tensors that were written after the latest fetch

    def fetch(self) -> Fetch:
        """Returns them all as the calls so far leave them."""
        self._flush()
        if self.outdated or not self._latest:
            self._latest = self._fetch(self._packing, [(0, self._address, self._packing.size)])
            self.outdated.clear()
        return self._latest

    def read(self, name: str) -> np.ndarray:
        """Waits for the GPU only if a call has written this very tensor."""
        fetch = self._latest if self._latest and name not in self.outdated else self.fetch()
        return fetch[name]


class EntryDownloads(_Downloads):
    """Large tensors with a part for each batch entry, of which only those in use are fetched."""

    def fetch(self, addresses: dict[str, int], entries: int) -> Fetch:
        specs = [replace(spec, shape=(entries, *spec.shape[1:])) for spec in self._packing.specs.values()]
        packing = _Packing(specs)
        runs = [(packing.offsets[spec.name], addresses[spec.name], tensor_bytes(spec)) for spec in specs]
        return self._fetch(packing, runs)
