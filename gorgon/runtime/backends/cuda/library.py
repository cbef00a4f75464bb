"""A model's library on a GPU. Calls that are queued in a row run as one CUDA graph, built once for each bucket.

A graph fixes its kernels' grids, which are large enough for the upper bounds of the bucket of its sizes. The kernels
read the exact sizes from the GPU's memory.
"""

import functools
import itertools
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import Role
from gorgon.runtime.backends.base import KernelTime, Layout, Library
from gorgon.runtime.backends.cuda.driver import GpuContext
from gorgon.runtime.backends.cuda.encoder import CudaEncoder
from gorgon.runtime.backends.cuda.graphs import CudaGraph, KernelArguments, NodeChain
from gorgon.runtime.backends.cuda.kernels import call_arguments, load_best_variant, step_size
from gorgon.runtime.backends.cuda.stream import CudaStream
from gorgon.runtime.backends.cuda.tensors import REPORTED, DeviceTensors
from gorgon.runtime.host_array import HostArray
from gorgon.runtime.state_view import StateView
from gorgon.runtime.tensors import map_weights, tensor_bytes

_TIMERS = 64  # pairs of events, used in turn; two steps make fewer calls than this before their times are read
_REMEMBERED_RECIPES = 1024  # by exact sizes, since the GPU waits while a speculative step looks up its graph


class _Sizes(NamedTuple):
    """The sizes of a call, in the order of `SIZES`."""

    sequences: int
    rows: int
    outputs: int
    level: int


class _EntryPoint:
    """An entry point's part of the launch plan."""

    def __init__(self, plan: Mapping[str, Any], name: str) -> None:
        self.calls = plan["entries"][name]["calls"]
        self.arguments: list[KernelArguments] = []  # of each call, once the tensors have their addresses
        self.writes = frozenset(plan["entries"][name]["writes"])
        self.reports = self.writes & REPORTED
        self.sizes_in_grids: set[str] = set()
        needed: set[str] = set()
        for call in self.calls:
            needed.update(call["sizes"].values())
            for launch in call["launches"]:
                self.sizes_in_grids.update(step_size(call, size) for size in plan["launches"][launch]["sizes"])
        self.needs_layout = not (needed | self.sizes_in_grids).isdisjoint(Layout._fields)
        self.needs_level = "level" in needed


class CudaLibrary(Library):
    """Calls return at once. Reading what one wrote waits for it."""

    device = "cuda"
    asynchronous = True

    def __init__(self, gpu: GpuContext, files: ModelFiles, blocks: Mapping[Role, int]) -> None:
        super().__init__(files)
        self._gpu = gpu
        self._profile: dict[str, KernelTime] | None = None  # by label, while kernels are timed
        self._graph_recipe = functools.lru_cache(_REMEMBERED_RECIPES)(self._make_graph_recipe)
        self._queued: list[str] = []  # the entry points that are held back
        self._sizes = _Sizes(0, 0, 0, 0)  # as the GPU has them, and as the queued calls need them
        weights = map_weights(files.weights)
        with gpu.current():
            stream = CudaStream(gpu)
            try:
                self._kernels = load_best_variant(stream, files.library, self.manifest)
                self.isa = self._kernels.variant
                if self.manifest.generates:
                    self._prepare_loop(stream, weights, blocks)
                stream.wait()
            except BaseException:
                stream.close()
                raise
        self._stream = stream

    def __getitem__(self, name: str) -> HostArray:
        return self._tensors.arrays[name]

    def call(self, entry_point: str, sequences: int, level: int = 0) -> Callable[[], float]:
        self.flush()
        self._hold_back(entry_point, sequences, level)
        start, end = next(self._timers)
        with self._gpu.current():
            graph = self._take_graph()
            self._stream.record(start)
            self._stream.launch(graph)
            self._stream.record(end)
            if self._profile is not None:
                self._add_times(self._profile, self._entry_points[entry_point], graph)
        return functools.partial(self._seconds, start, end)

    def queue(self, entry_point: str, sequences: int, level: int = 0) -> None:
        if self._profile is None:
            self._hold_back(entry_point, sequences, level)
        else:
            self.call(entry_point, sequences, level)

    def flush(self) -> None:
        if self._queued:
            with self._gpu.current():
                self._stream.launch(self._take_graph())

    def fetch_results(self, sequences: int, logprobs: bool) -> Callable[[], StateView]:
        return self._tensors.fetch_results(sequences, logprobs)

    def prepare(self, entry_points: Sequence[str], sequences: int, layout: Layout) -> None:
        key, fill = self._graph_recipe(tuple(entry_points), _Sizes(sequences, *layout, level=0), False)
        with self._gpu.current():
            self._stream.graphs.prepare(key, fill, self._stream.handle)

    def time_kernels(self, on: bool) -> list[KernelTime]:
        """While they are timed, kernels do not overlap and each call is waited for."""
        times = list(self._profile.values()) if self._profile else []
        self._profile = {} if on else None
        return times

    def copy_state(self, source: int, target: int) -> None:
        self.flush()
        with self._gpu.current():
            for spec in self.manifest.tensors:
                if spec.role == "recurrent":
                    start = self._tensors.addresses[spec.name]
                    size = tensor_bytes(spec)
                    self._stream.copy(start + target * size, start + source * size, size)

    def close(self) -> None:
        self.close_encoder()
        self._graph_recipe.cache_clear()
        if self.manifest.generates:  # some of the arrays are about to lose their memory
            self.unbind_state()
            self._tensors.arrays.clear()
        with self._gpu.current():
            self._stream.close()

    def _prepare_loop(self, stream: CudaStream, weights: Mapping[str, np.ndarray], blocks: Mapping[Role, int]) -> None:
        self._entry_points = {name: _EntryPoint(self._kernels.plan, name) for name in self.manifest.entries}
        written = {name for entry_point in self._entry_points.values() for name in entry_point.writes}
        self._tensors = DeviceTensors(stream, self.manifest.tensors, weights, blocks, written, self.flush)
        self.bind_state()
        for each in self._entry_points.values():
            each.arguments = [call_arguments(call, self._tensors.addresses) for call in each.calls]
        self._timers = itertools.cycle([(stream.event(), stream.event()) for _ in range(_TIMERS)])

    def _open_encoder(self) -> CudaEncoder:
        assert self.manifest.encoder
        files = self.files
        weights = files.vision() if files.vision else files.weights[0]
        return CudaEncoder(self._gpu, self.manifest.encoder, files.library, self.isa, weights)

    def _hold_back(self, entry_point: str, sequences: int, level: int) -> None:
        """Adds a call to the queued ones. If it needs other sizes or settings than they do, they are started first."""
        called = self._entry_points[entry_point]
        layout = self.known_layout
        if called.needs_layout and not layout:  # reading a count waits for the call that laid out the rows
            layout = Layout(int(self.state.row_count[0]), int(self.state.output_count[0]))
        held = self._sizes  # a call leaves alone what it is not told and does not need, which saves a copy
        rows, outputs = layout or (held.rows, held.outputs)
        sizes = (sequences, rows, outputs, level if layout or called.needs_level else held.level)
        tensors = self._tensors
        if sizes != held:
            tensors.sizes[:] = sizes
        if tensors.settings.changed:
            self.flush()
            tensors.settings.upload()
            self._sizes = _Sizes(*sizes)
        self._queued.append(entry_point)
        tensors.reports.outdated |= called.reports

    def _take_graph(self) -> CudaGraph:
        """Returns the graph of the queued calls, which then are queued no longer."""
        key, fill = self._graph_recipe(tuple(self._queued), self._sizes, self._profile is not None)
        self._queued = []
        return self._stream.graphs.get(key, fill)

    def _make_graph_recipe(
        self, entry_points: tuple[str, ...], sizes: _Sizes, timed: bool
    ) -> tuple[Hashable, Callable[[NodeChain], None]]:
        """Returns a graph's key, and what adds its nodes. Each size that a grid depends on is rounded up to a bound."""
        called = [self._entry_points[name] for name in entry_points]
        in_grids = set().union(*[each.sizes_in_grids for each in called])
        bounds = self._kernels.plan["buckets"]
        bucket = {size: bounds[size][bisect_left(bounds[size], getattr(sizes, size))] for size in sorted(in_grids)}
        key = (*entry_points, *bucket.values(), timed)
        return key, functools.partial(self._fill_graph, called, bucket, timed)

    def _fill_graph(self, called: list[_EntryPoint], bucket: Mapping[str, int], timed: bool, chain: NodeChain) -> None:
        """When kernels are timed, there is an event before each call and after the last."""
        for entry_point in called:
            chain.fence()  # a kernel that starts early may read what earlier entry points have written
            for call, arguments in zip(entry_point.calls, entry_point.arguments, strict=True):
                if timed:
                    chain.add_event()
                self._kernels.add_call(chain, call, bucket, arguments, overlap=not timed)
        if timed:
            chain.add_event()

    def _add_times(self, profile: dict[str, KernelTime], called: _EntryPoint, graph: CudaGraph) -> None:
        for call, (start, end) in zip(called.calls, itertools.pairwise(graph.events), strict=True):
            time = profile.setdefault(call["label"], KernelTime(call["label"].encode()))
            time.calls += 1
            time.rows += self._sizes._asdict().get(call["sizes"].get("rows"), 0)
            time.seconds += self._stream.seconds(start, end)

    def _seconds(self, start: int, end: int) -> float:
        with self._gpu.current():
            return self._stream.seconds(start, end)
