"""CUDA graphs, built node by node. Capturing a stream instead would break when another thread waits for the GPU."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from ctypes import byref, c_uint, c_uint8, c_uint64, c_void_p
from dataclasses import dataclass

from gorgon.runtime.backends.cuda.driver import CudaError, Driver

_MOST_GRAPHS = 96
_OVERLAPPING_EDGE = (1, 0, 1)  # CUgraphEdgeData: from the programmatic port, to the default one, programmatic


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class Chain:
    """Nodes that run one after another."""

    def __init__(self, driver: Driver, graph: int) -> None:
        self._driver, self._graph, self._last = driver, graph, c_void_p()
        self.events: list[int] = []

    def launch(
        self, function: int, grid: Sequence[int], threads: int, shared: int, arguments: Sequence[int], overlap: bool
    ) -> None:
        """With `overlap` it starts as soon as the kernel before it allows."""
        values = (c_uint64 * len(arguments))(*arguments)
        start = ctypes.addressof(values)
        pointers = (c_void_p * len(values))(*range(start, start + ctypes.sizeof(values), 8))
        node = _KernelNode(function, tuple(grid), (threads, 1, 1), shared, ctypes.addressof(pointers))
        self._add("cuGraphAddKernelNode", byref(node), overlap)

    def mark(self) -> None:
        self.events.append(self._driver.create("cuEventCreate", 0))
        self._add("cuGraphAddEventRecordNode", self.events[-1], overlap=False)

    def _add(self, call: str, what: object, overlap: bool) -> None:
        before, count = byref(self._last), int(bool(self._last))
        node = c_void_p(self._driver.create(call, self._graph, before, 0 if overlap else count, what))
        if overlap and count:
            self._driver.cuGraphAddDependencies(self._graph, before, byref(node), (c_uint8 * 8)(*_OVERLAPPING_EDGE), 1)
        self._last = node


@dataclass(frozen=True)
class Graph:
    handle: int
    events: list[int]


class Graphs:
    """Keeps those used last, since each takes some of the GPU's memory. The GPU must be current."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._graphs = driver, dict[Hashable, Graph]()

    def get(self, key: Hashable, fill: Callable[[Chain], None]) -> Graph:
        if not (graph := self._graphs.pop(key, None)):
            self.drop(keep=_MOST_GRAPHS - 1)
            try:
                graph = self._build(fill)
            except CudaError as error:
                if not error.out_of_memory:
                    raise
                self.drop(keep=0)
                graph = self._build(fill)
        self._graphs[key] = graph
        return graph

    def drop(self, keep: int) -> None:
        """The driver frees a graph that is still running once it ends."""
        while len(self._graphs) > keep:
            graph = self._graphs.pop(next(iter(self._graphs)))
            self._driver.cuGraphExecDestroy(graph.handle)
            for event in graph.events:
                self._driver.cuEventDestroy(event)

    def _build(self, fill: Callable[[Chain], None]) -> Graph:
        template = self._driver.create("cuGraphCreate", 0)
        try:
            fill(chain := Chain(self._driver, template))
            return Graph(self._driver.create("cuGraphInstantiateWithFlags", template, 0), chain.events)
        finally:
            self._driver.cuGraphDestroy(template)
