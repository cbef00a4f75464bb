"""A model's library on a GPU. Each entry point runs as a CUDA graph, built once for each bucket of its sizes.

A graph fixes its kernels' grids, which are large enough for the bucket's upper bounds. The kernels read the exact
sizes from the GPU's memory.
"""

import functools
import itertools
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import SIZES, Role
from gorgon.runtime.backends.base import KernelTime, Library
from gorgon.runtime.backends.cuda.driver import GpuContext
from gorgon.runtime.backends.cuda.graphs import CudaGraph, NodeChain
from gorgon.runtime.backends.cuda.kernels import LoadedKernels, step_size
from gorgon.runtime.backends.cuda.stream import CudaStream
from gorgon.runtime.backends.cuda.tensors import DeviceTensors
from gorgon.runtime.host_array import HostArray
from gorgon.runtime.tensors import map_weights, tensor_bytes

_TIMERS = 64  # pairs of events, used in turn; a step makes fewer calls than this before it reads their times
_SIZE_BYTES = 4  # the sizes are int32


class _EntryPoint:
    """An entry point's part of the launch plan."""

    def __init__(self, plan: Mapping[str, Any], name: str) -> None:
        self.calls = plan["entries"][name]["calls"]
        self.writes = frozenset(plan["entries"][name]["writes"])
        self.sizes_read: set[str] = set()  # by its kernels
        in_grids: set[str] = set()
        for call in self.calls:
            self.sizes_read.update(call["sizes"].values())
            for launch in call["launches"]:
                in_grids.update(step_size(call, size) for size in plan["launches"][launch]["sizes"])
        self.sizes_needed = self.sizes_read | in_grids
        self._buckets = {size: plan["buckets"][size] for size in sorted(in_grids)}

    def bucket(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Rounds each size that a grid depends on up to the next of its bounds."""
        return {size: bounds[bisect_left(bounds, sizes[size])] for size, bounds in self._buckets.items()}


class CudaLibrary(Library):
    """Calls return at once. Reading what one wrote waits for it."""

    device = "cuda"

    def __init__(self, gpu: GpuContext, files: ModelFiles, blocks: Mapping[Role, int]) -> None:
        self.manifest = files.manifest
        self.isa = _best_variant(gpu, files)
        self._gpu = gpu
        self._profile: dict[str, KernelTime] | None = None  # by label, while kernels are timed
        weights = map_weights(files.weights)
        with gpu.current():
            stream = CudaStream(gpu)
            try:
                self._kernels = LoadedKernels(stream, files.library, self.isa)
                self._entry_points = {name: _EntryPoint(self._kernels.plan, name) for name in self.manifest.entries}
                written = {name for entry_point in self._entry_points.values() for name in entry_point.writes}
                self._tensors = DeviceTensors(stream, self.manifest.tensors, weights, blocks, written)
                self.bind_state()
                self._sizes = dict.fromkeys(SIZES, 0)  # as the GPU has them
                self._sizes_address = stream.allocate(_SIZE_BYTES * len(SIZES))
                self._timers = itertools.cycle([(stream.event(), stream.event()) for _ in range(_TIMERS)])
                stream.wait()
            except BaseException:
                stream.close()
                raise
        self._stream = stream

    def __getitem__(self, name: str) -> HostArray:
        return self._tensors.arrays[name]

    def call(self, entry_point: str, sequences: int, level: int = 0) -> Callable[[], float]:
        called = self._entry_points[entry_point]
        sizes = self._sizes_of_call(called, sequences, level)
        bucket = called.bucket(sizes)
        key = (entry_point, *bucket.values(), self._profile is None)
        start, end = next(self._timers)
        stream = self._stream
        with self._gpu.current():
            graph = stream.graphs.get(key, functools.partial(self._fill_graph, called, bucket))
            if any(sizes[size] != self._sizes[size] for size in called.sizes_read):
                self._sizes = sizes
                stream.upload(self._sizes_address, np.array(list(sizes.values()), np.int32))
            self._tensors.prepare_call(called.writes)
            stream.record(start)
            stream.driver.cuGraphLaunch(graph.handle, stream.handle)
            stream.record(end)
            if self._profile is not None:
                self._add_times(self._profile, called, graph, sizes)
        return functools.partial(self._seconds, start, end)

    def time_kernels(self, on: bool) -> list[KernelTime]:
        """While they are timed, kernels do not overlap and each call is waited for."""
        times = list(self._profile.values()) if self._profile else []
        self._profile = {} if on else None
        return times

    def copy_state(self, source: int, target: int) -> None:
        with self._gpu.current():
            for spec in self.manifest.tensors:
                if spec.role == "recurrent":
                    start = self._tensors.addresses[spec.name]
                    size = tensor_bytes(spec)
                    self._stream.copy(start + target * size, start + source * size, size)

    def close(self) -> None:
        # Some of the arrays are about to lose their memory.
        self.unbind_state()
        self._tensors.arrays.clear()
        with self._gpu.current():
            self._stream.close()

    def _sizes_of_call(self, called: _EntryPoint, sequences: int, level: int) -> dict[str, int]:
        """Reading a count waits for the call that laid out the rows, so only those that are needed are read."""
        sizes = {**self._sizes, "sequences": sequences, "level": level}
        if "rows" in called.sizes_needed:
            sizes["rows"] = int(self.state.row_count[0])
        if "outputs" in called.sizes_needed:
            sizes["outputs"] = int(self.state.output_count[0])
        return sizes

    def _fill_graph(self, called: _EntryPoint, bucket: Mapping[str, int], chain: NodeChain) -> None:
        """When kernels are timed, there is an event before each call and after the last."""
        timed = self._profile is not None
        size_addresses = {size: self._sizes_address + _SIZE_BYTES * index for index, size in enumerate(SIZES)}
        addresses = self._tensors.addresses | size_addresses
        for call in called.calls:
            if timed:
                chain.add_event()
            self._kernels.add_call(chain, call, bucket, addresses, overlap=not timed)
        if timed:
            chain.add_event()

    def _add_times(
        self, profile: dict[str, KernelTime], called: _EntryPoint, graph: CudaGraph, sizes: Mapping[str, int]
    ) -> None:
        for call, (start, end) in zip(called.calls, itertools.pairwise(graph.events), strict=True):
            time = profile.setdefault(call["label"], KernelTime(call["label"].encode()))
            time.calls += 1
            time.rows += sizes.get(call["sizes"].get("rows"), 0)
            time.seconds += self._stream.seconds(start, end)

    def _seconds(self, start: int, end: int) -> float:
        with self._gpu.current():
            return self._stream.seconds(start, end)


def _best_variant(gpu: GpuContext, files: ModelFiles) -> str:
    offered = [variant.isa for variant in files.manifest.variants]
    variant = gpu.best_variant(offered)
    if variant is None:
        raise GorgonError(
            f"{files.library} is for {', '.join(offered)}, not for {gpu.name}; compile it with `--target cuda`"
        )
    return variant
