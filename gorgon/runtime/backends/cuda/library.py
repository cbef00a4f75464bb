"""A model library on a GPU. Each entry point runs as a CUDA graph, built once for each bucket of its sizes."""

import functools
import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import SIZES, Role
from gorgon.runtime.backends.base import KernelTime, Library
from gorgon.runtime.backends.cuda.driver import Gpu
from gorgon.runtime.backends.cuda.graphs import Chain
from gorgon.runtime.backends.cuda.kernels import Kernels
from gorgon.runtime.backends.cuda.stream import Stream
from gorgon.runtime.backends.cuda.tensors import DeviceTensors
from gorgon.runtime.host_array import HostArray
from gorgon.runtime.tensors import map_weights, tensor_bytes

_COUNTS = {"rows": "row_count", "outputs": "output_count"}
_TIMED_CALLS = 64  # more than a step makes


class _Entry:
    def __init__(self, plan: Mapping[str, Any], name: str) -> None:
        self.calls, self.writes = plan["entries"][name]["calls"], frozenset(plan["entries"][name]["writes"])
        in_grids = {
            call["sizes"].get(size, size)
            for call in self.calls
            for launch in call["launches"]
            for size in plan["launches"][launch]["sizes"]
        }
        self.buckets = {size: plan["buckets"][size] for size in sorted(in_grids)}
        self.read = {size for call in self.calls for size in call["sizes"].values()}  # by its kernels
        self.counted = (in_grids | self.read) & set(_COUNTS)  # by the entry point before it


class CudaLibrary(Library):
    """Calls return at once. Reading what one wrote waits for it."""

    device = "cuda"

    def __init__(self, gpu: Gpu, files: ModelFiles, blocks: Mapping[Role, int]) -> None:
        self.manifest, self.gpu = files.manifest, gpu
        offered = [variant.isa for variant in self.manifest.variants]
        if not (isa := gpu.best_variant(offered)):
            built = ", ".join(offered)
            raise GorgonError(f"{files.library} is for {built}, not for {gpu.name}; compile it with `--target cuda`")
        self.isa = isa
        weights = map_weights(files.weights)
        with gpu.current():
            self._stream = stream = Stream(gpu)
            try:
                self._kernels = Kernels(stream, files.library, isa)
                self._entries = {name: _Entry(self._kernels.plan, name) for name in self.manifest.entries}
                written = {name for entry in self._entries.values() for name in entry.writes}
                self._tensors = DeviceTensors(stream, self.manifest.tensors, weights, blocks, written)
                self.bind_state()
                self._sizes, self._sizes_address = dict.fromkeys(SIZES, 0), stream.allocate(4 * len(SIZES))
                self._timers = itertools.cycle([(stream.event(), stream.event()) for _ in range(_TIMED_CALLS)])
                stream.wait()
            except BaseException:
                stream.close()
                raise
        self._profile: dict[str, np.ndarray] | None = None

    def __getitem__(self, name: str) -> HostArray:
        return self._tensors.arrays[name]

    def call(self, entry_point: str, sequences: int, level: int = 0) -> Callable[[], float]:
        own = self._entries[entry_point]
        stream = self._stream
        sizes = {**self._sizes, "sequences": sequences, "level": level}
        for size in own.counted:
            sizes[size] = int(self[_COUNTS[size]][0])
        bounds = tuple([buckets[bisect_left(buckets, sizes[size])] for size, buckets in own.buckets.items()])
        key, (start, end) = (entry_point, bounds, self._profile is None), next(self._timers)
        with self.gpu.current():
            graph = stream.graphs.get(key, functools.partial(self._fill, own, bounds))
            if any(sizes[size] != self._sizes[size] for size in own.read):
                self._sizes = sizes
                stream.upload(self._sizes_address, np.array(list(sizes.values()), np.int32))
            self._tensors.prepare_call(own.writes)
            stream.record(start)
            stream.driver.cuGraphLaunch(graph.handle, stream.handle)
            stream.record(end)
            if self._profile is not None:
                for call, marks in zip(own.calls, itertools.pairwise(graph.events), strict=True):
                    self._profile[call["label"]] += 1, sizes.get(call["sizes"].get("rows"), 0), stream.seconds(*marks)
        return functools.partial(self._seconds, start, end)

    def _seconds(self, start: int, end: int) -> float:
        with self.gpu.current():
            return self._stream.seconds(start, end)

    def _fill(self, entry: _Entry, bounds: tuple[int, ...], chain: Chain) -> None:
        """When kernels are timed, there is an event before each and after the last."""
        timed, named = self._profile is not None, dict(zip(entry.buckets, bounds, strict=True))
        addresses = self._tensors.addresses | {size: self._sizes_address + 4 * at for at, size in enumerate(SIZES)}
        for call in entry.calls:
            if timed:
                chain.mark()
            self._kernels.add_call(chain, call, named, addresses, overlap=not timed)
        if timed:
            chain.mark()

    def time_kernels(self, on: bool) -> list[KernelTime]:
        """While they are timed, kernels do not overlap and each call is waited for."""
        times = [
            KernelTime(name.encode(), int(calls), int(rows), seconds)
            for name, (calls, rows, seconds) in (self._profile or {}).items()
        ]
        self._profile = defaultdict(lambda: np.zeros(3)) if on else None
        return times

    def copy_state(self, source: int, target: int) -> None:
        with self.gpu.current():
            for spec in (spec for spec in self.manifest.tensors if spec.role == "recurrent"):
                start, size = self._tensors.addresses[spec.name], tensor_bytes(spec)
                self.gpu.driver.cuMemcpyDtoDAsync(
                    start + target * size, start + source * size, size, self._stream.handle
                )

    def close(self) -> None:
        if hasattr(self, "_tensors"):
            self.unbind_state()  # some of the arrays are about to lose their memory
            del self._tensors
        with self.gpu.current():
            self._stream.close()
