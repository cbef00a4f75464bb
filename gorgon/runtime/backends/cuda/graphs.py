"""CUDA graphs, built node by node. Capturing a stream instead would break when another thread waits for the GPU."""

import ctypes
from collections.abc import Callable, Hashable, Sequence
from ctypes import byref, c_uint, c_uint8, c_uint64, c_void_p
from dataclasses import dataclass

from gorgon.runtime.backends.cuda.driver import CudaError, Driver

_MAX_GRAPHS = 96  # each takes some of the GPU's memory
_PORT_PROGRAMMATIC = 1  # CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
_DEPENDENCY_PROGRAMMATIC = 1  # CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC


class _KernelNode(ctypes.Structure):
    """Has the layout of CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("unused", c_void_p * 3),
    )


class _EdgeData(ctypes.Structure):
    """Has the layout of CUgraphEdgeData."""

    _fields_ = (
        ("from_port", c_uint8),
        ("to_port", c_uint8),
        ("type", c_uint8),
        ("reserved", c_uint8 * 5),
    )


class NodeChain:
    """Adds nodes to a graph, each of which depends on the one before it."""

    def __init__(self, driver: Driver, graph: int) -> None:
        self.events: list[int] = []
        self._driver = driver
        self._graph = graph
        self._last = c_void_p()

    def add_kernel(
        self,
        function: int,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        arguments: Sequence[int],
        overlap: bool,
    ) -> None:
        """With `overlap` the kernel starts as soon as the one before it allows: a programmatic dependent launch."""
        values = (c_uint64 * len(arguments))(*arguments)
        start = ctypes.addressof(values)
        addresses = range(start, start + ctypes.sizeof(values), ctypes.sizeof(c_uint64))
        pointers = (c_void_p * len(values))(*addresses)
        parameters = _KernelNode(function, tuple(grid), (threads, 1, 1), shared_bytes, ctypes.addressof(pointers))
        self._add("cuGraphAddKernelNode", byref(parameters), overlap)

    def add_event(self) -> None:
        event = self._driver.create("cuEventCreate", 0)
        self.events.append(event)
        self._add("cuGraphAddEventRecordNode", event, overlap=False)

    def _add(self, call: str, parameters: object, overlap: bool) -> None:
        previous = byref(self._last)
        plain_edges = 1 if self._last and not overlap else 0
        node = c_void_p(self._driver.create(call, self._graph, previous, plain_edges, parameters))
        if self._last and overlap:
            edge = _EdgeData(from_port=_PORT_PROGRAMMATIC, type=_DEPENDENCY_PROGRAMMATIC)
            self._driver.cuGraphAddDependencies(self._graph, previous, byref(node), byref(edge), 1)
        self._last = node


@dataclass(frozen=True)
class CudaGraph:
    """An executable graph, and the events that it records."""

    handle: int
    events: list[int]


class GraphCache:
    """Keeps the graphs that were used last. The GPU's context must be current."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._graphs: dict[Hashable, CudaGraph] = {}  # least recently used first

    def get(self, key: Hashable, fill: Callable[[NodeChain], None]) -> CudaGraph:
        """Returns the graph of that key. If there is none, `fill` adds the nodes of a new one."""
        graph = self._graphs.pop(key, None)
        if graph is None:
            self.evict(keep=_MAX_GRAPHS - 1)
            try:
                graph = self._build(fill)
            except CudaError as error:
                if not error.out_of_memory:
                    raise
                self.evict(keep=0)
                graph = self._build(fill)
        self._graphs[key] = graph
        return graph

    def evict(self, keep: int) -> None:
        """Destroys all but the last `keep` graphs. The driver frees one that is still running once it ends."""
        while len(self._graphs) > keep:
            oldest = next(iter(self._graphs))
            graph = self._graphs.pop(oldest)
            self._driver.cuGraphExecDestroy(graph.handle)
            for event in graph.events:
                self._driver.cuEventDestroy(event)

    def _build(self, fill: Callable[[NodeChain], None]) -> CudaGraph:
        template = self._driver.create("cuGraphCreate", 0)
        try:
            chain = NodeChain(self._driver, template)
            fill(chain)
            return CudaGraph(self._driver.create("cuGraphInstantiateWithFlags", template, 0), chain.events)
        finally:
            self._driver.cuGraphDestroy(template)
