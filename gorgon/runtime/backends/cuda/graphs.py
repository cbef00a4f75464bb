"""CUDA graphs, built node by node. Capturing a stream instead would break when another thread waits for the GPU."""

import ctypes
from array import array
from collections.abc import Callable, Hashable, Sequence
from ctypes import byref, c_uint, c_uint8, c_void_p
from dataclasses import dataclass

from gorgon.runtime.backends.cuda.driver import CudaError, Driver

_MAX_GRAPHS = 96  # beyond those built at load; each takes some of the GPU's memory
_MAX_PREPARED_NODES = 12_000  # in the graphs built at load, whose time they bound: about 30 passes over 32 layers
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


_OVERLAPPING_EDGE = _EdgeData(from_port=_PORT_PROGRAMMATIC, type=_DEPENDENCY_PROGRAMMATIC)


class KernelArguments:
    """The values of a kernel's parameters, and the table of pointers to them. A node copies the values."""

    def __init__(self, values: Sequence[int]) -> None:
        self.values = array("Q", [value % 2**64 for value in values])
        start, count = self.values.buffer_info()
        self._pointers = array("Q", range(start, start + count * self.values.itemsize, self.values.itemsize))
        self.address = self._pointers.buffer_info()[0]


class NodeChain:
    """Adds nodes to a graph, each of which depends on the one before it."""

    def __init__(self, driver: Driver, graph: int) -> None:
        self.events: list[int] = []
        self.length = 0
        self._driver = driver
        self._graph = graph
        self._last = c_void_p()
        self._fenced = False

    def fence(self) -> None:
        """Keeps the next kernel from starting before all earlier ones have ended."""
        self._fenced = True

    def add_kernel(
        self,
        function: int,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        arguments: KernelArguments,
        overlap: bool,
    ) -> None:
        """With `overlap` the kernel starts as soon as the one before it allows: a programmatic dependent launch."""
        parameters = _KernelNode(function, tuple(grid), (threads, 1, 1), shared_bytes, arguments.address)
        self._add("cuGraphAddKernelNode", byref(parameters), overlap and not self._fenced)

    def add_event(self) -> None:
        event = self._driver.create("cuEventCreate", 0)
        self.events.append(event)
        self._add("cuGraphAddEventRecordNode", event, overlap=False)

    def _add(self, call: str, parameters: object, overlap: bool) -> None:
        previous = byref(self._last)
        plain_edges = 1 if self._last and not overlap else 0
        node = c_void_p(self._driver.create(call, self._graph, previous, plain_edges, parameters))
        if self._last and overlap:
            self._driver.cuGraphAddDependencies(self._graph, previous, byref(node), byref(_OVERLAPPING_EDGE), 1)
        self._last = node
        self._fenced = False
        self.length += 1


@dataclass(frozen=True)
class CudaGraph:
    """An executable graph, and the events that it records."""

    handle: int
    events: list[int]
    nodes: int


class GraphCache:
    """Keeps the graphs that were built at load, and of the others those used last. The context must be current."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._prepared: dict[Hashable, CudaGraph] = {}
        self._recent: dict[Hashable, CudaGraph] = {}  # least recently used first

    def get(self, key: Hashable, fill: Callable[[NodeChain], None]) -> CudaGraph:
        """Returns the graph of that key. If there is none, `fill` adds the nodes of a new one."""
        if graph := self._prepared.get(key):
            return graph
        graph = self._recent.pop(key, None)
        if graph is None:
            self._evict(self._recent, keep=_MAX_GRAPHS - 1)
            try:
                graph = self._build(fill)
            except CudaError as error:
                if not error.out_of_memory:
                    raise
                self.clear()
                graph = self._build(fill)
        self._recent[key] = graph
        return graph

    def prepare(self, key: Hashable, fill: Callable[[NodeChain], None], stream: int) -> None:
        """Builds a graph ahead of its use and sends it to the GPU, unless enough are built or memory is short."""
        if key in self._prepared or sum(graph.nodes for graph in self._prepared.values()) >= _MAX_PREPARED_NODES:
            return
        try:
            self._prepared[key] = self._build(fill)
            if self._driver.has("cuGraphUpload"):  # without it, the first launch uploads the graph
                self._driver.cuGraphUpload(self._prepared[key].handle, stream)
        except CudaError as error:
            if not error.out_of_memory:
                raise

    def clear(self) -> None:
        self._evict(self._recent, keep=0)
        self._evict(self._prepared, keep=0)

    def _evict(self, graphs: dict[Hashable, CudaGraph], keep: int) -> None:
        """Destroys all but the last `keep` graphs. The driver frees one that is still running once it ends."""
        while len(graphs) > keep:
            graph = graphs.pop(next(iter(graphs)))
            self._driver.cuGraphExecDestroy(graph.handle)
            for event in graph.events:
                self._driver.cuEventDestroy(event)

    def _build(self, fill: Callable[[NodeChain], None]) -> CudaGraph:
        template = self._driver.create("cuGraphCreate", 0)
        try:
            chain = NodeChain(self._driver, template)
            fill(chain)
            handle = self._driver.create("cuGraphInstantiateWithFlags", template, 0)
            return CudaGraph(handle, chain.events, chain.length)
        finally:
            self._driver.cuGraphDestroy(template)
