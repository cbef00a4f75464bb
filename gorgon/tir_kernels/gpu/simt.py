"""The SIMT model as a kernel builder: launches, the threads that run them, their memory and their barriers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from gorgon.errors import GorgonError
from gorgon.formats.manifest import SIZES
from gorgon.formats.state import Capacity
from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.dsl.arrays import Array, flat_buffer
from gorgon.tir_kernels.dsl.builder import Builder, Kernel, sequence
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast, equal
from gorgon.tir_kernels.dsl.names import mark_as_plumbing, receiver_name
from gorgon.tir_kernels.gpu.launches import (
    Grid,
    GridRule,
    KernelLaunches,
    Launch,
    ThreadIndices,
    bucket_bounds,
    kernel_function,
)
from gorgon.tir_kernels.gpu.limits import WARP, GpuLimits
from gorgon.tir_kernels.ops.base import Operator

mark_as_plumbing(__name__)

DEFAULT_THREADS = 256  # of a block whose kernel has no reason for another size
ALIGNMENT = 128  # bytes, a cache line; each array of shared memory and of the workspace starts on one


class SimtBuilder(Builder):
    """Statements outside all launches run at the start of each, so they may only read what the host has written.

    A kernel that opens no launch, as many portable ones do, runs as one block in lockstep.
    """

    thread: Expr

    def __init__(self, name: str, limits: GpuLimits, capacity: Capacity, operator: Operator | None = None) -> None:
        super().__init__(name, capacity, operator)
        self.limits = limits
        self.thread_count = DEFAULT_THREADS
        self._lockstep = True  # whether all threads of the block are at the same place, with the same values
        self._launches: list[tuple[Launch, list[Any]]] = []  # each with its statements
        self._shared_allocations: list[Any] = []  # of the current launch
        self._shared_bytes = 0
        self._size_pointers: dict[str, Any] = {}
        self._workspace_pointers: list[Any] = []
        self._workspace_offsets: list[int] = []
        self._workspace_bytes = 0

        self._indices = ThreadIndices()
        self._split_count = tirx.Var("split_count", "int64")  # as wide as every other argument
        with self._scope() as self._coordinates:
            self.thread, self.lane, self.warp = self._indices.of_thread(self)
            self.block_x, self.block_y, self.block_z = self._indices.of_block(self)
            self.split_count = self.bind(cast(self._split_count, "int32"), "split_count")

    # Launches

    def bounds(self, size: str) -> list[int]:
        """Returns the bounds of the buckets of one of the step's sizes."""
        return bucket_bounds(self.capacity.sequences if size == "sequences" else self.capacity.rows)

    @contextmanager
    def launch(
        self,
        sizes: Sequence[str],
        grid: GridRule,
        threads: int,
        lockstep: bool = False,
        starts_early: bool = False,
        resident_blocks: int = 1,
        brief: bool = False,
    ) -> Iterator[None]:
        """Runs the body in every thread of a grid, which `grid` gives for each bucket of `sizes`.

        In `lockstep` the body is written as if for one thread, as a portable kernel is. Registers are rationed so that
        `resident_blocks` fit one multiprocessor.

        A body that `starts_early` calls `await_inputs` itself, and writes nothing before that. Until then, it may run
        beside any `brief` launches just before it and beside the launch before those, but all earlier ones have ended.
        """
        grids = {}
        for bounds in itertools.product(*map(self.bounds, sizes)):
            if blocks := grid(*bounds):
                grids[" ".join(map(str, bounds))] = astuple(blocks)
        self.thread_count = threads
        self._lockstep = lockstep
        self._shared_allocations = []
        self._shared_bytes = 0
        with self._scope() as body:
            if brief:
                self.release_next_launch()
            if not starts_early:
                self.await_inputs()
            yield
        if grids:
            self._add_launch(Launch(threads, resident_blocks, self._shared_bytes, list(sizes), grids), body)

    @contextmanager
    def block_for_each(self, size: str, threads: int, lockstep: bool = False, brief: bool = False) -> Iterator[Expr]:
        """Launches a block for each index below one of the step's sizes."""
        count = self.scalar(size)
        with self.launch([size], Grid, threads, lockstep, brief=brief), self.when(self.block_x < count):
            yield self.block_x

    @contextmanager
    def thread_for_each(self, size: str, columns: int, brief: bool = False) -> Iterator[tuple[Expr, Expr]]:
        """Launches a thread for each pair of an index below one of the step's sizes and a column."""
        count = self.scalar(size)
        blocks = ceil_div(columns, DEFAULT_THREADS)
        with self.launch([size], lambda bound: Grid(blocks, bound), DEFAULT_THREADS, brief=brief):
            column = self.let(self.block_x * DEFAULT_THREADS + self.thread)
            with self.when(self.block_y < count, column < columns):
                yield self.block_y, column

    @contextmanager
    def each_row(self, rows: Expr) -> Iterator[Expr]:
        [size] = [name for name, value in self._scalars.items() if value is rows]
        with self.block_for_each(size, self.thread_count, lockstep=True) as row:
            yield row

    @contextmanager
    def each_element(self, shape: Sequence[Index]) -> Iterator[list[Expr]]:
        """This is a grid-stride loop, so that the grid need not depend on the shape."""
        blocks = self.limits.multiprocessors
        with self.launch([], lambda: Grid(blocks), self.thread_count):
            first = self.block_x * self.thread_count + self.thread
            with self.loop(first, math.prod(shape), blocks * self.thread_count) as index:
                yield self.unravel(index, shape)

    def await_inputs(self) -> None:
        """Waits until all earlier launches have ended, on a GPU that lets them overlap. The next one may then start."""

    def release_next_launch(self) -> None:
        """Lets the next launch start before this one has its inputs."""

    def _add_launch(self, launch: Launch, body: list[Any]) -> None:
        if launch.shared > self.limits.shared_bytes:
            raise GorgonError(
                f"the model is too wide for {self.limits.name}, where {self.name} needs "
                f"{launch.shared} bytes of shared memory; use the CPU"
            )
        self._launches.append((launch, [*self._shared_allocations, *body]))

    # Memory

    def shared(self, dtype: str, *shape: int) -> Array:
        """Returns an uninitialised array that the threads of a block share, until their launch ends."""
        buffer = self._shared_buffer(self._value_name(receiver_name()), dtype, math.prod(shape))
        self._shared_bytes += _aligned_bytes(dtype, shape)
        return Array(self, buffer, dtype, shape)

    def workspace(self, name: str, dtype: str, *shape: int) -> Array:
        """Returns an uninitialised array in global memory, which lasts from this kernel's first launch to its last."""
        pointer, array = self._device_array(name, dtype, shape)
        self._workspace_pointers.append(pointer)
        self._workspace_offsets.append(self._workspace_bytes)
        self._workspace_bytes += _aligned_bytes(dtype, shape)
        return array

    def scratch(self, dtype: str, *shape: int) -> Array:
        return self.shared(dtype, *shape) if self._lockstep else super().scratch(dtype, *shape)

    def access(self, buffer: Any, start: Expr, lanes: int) -> tuple[Any, Index]:
        """A vector must be aligned. The index shows TVM that it is, or TVM would move the lanes one by one."""
        return super().access(buffer, start if lanes == 1 else tirx.truncdiv(start, lanes) * lanes, lanes)

    def _shared_buffer(self, name: str, dtype: str, size: int) -> Any:
        buffer = flat_buffer(name, dtype, size, "shared")
        self._shared_allocations.append(tirx.AllocBuffer(buffer))
        return buffer

    def _scalar_value(self, name: str, variable: Any) -> Expr:
        if name not in SIZES:
            return super()._scalar_value(name, variable)
        self._size_pointers[name], size = self._device_array(f"{name}_pointer", "int32", (1,))
        with self._scope() as load:
            value = self.bind(size[0], name)
        self._declarations += load  # so that every launch has it
        return value

    def _device_array(self, name: str, dtype: str, shape: Sequence[int]) -> tuple[Any, Array]:
        """Declares an array that only the device functions take, and returns its pointer too."""
        pointer = tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))
        buffer = flat_buffer(name, dtype, cast(math.prod(shape), "int64"), "global")
        self._declarations.append(tirx.DeclBuffer(buffer, data=pointer))
        return pointer, Array(self, buffer, dtype, shape)

    # Barriers and lockstep

    def barrier(self) -> None:
        """Waits for the block's threads, and shows each of them what the others have written."""
        if self.thread_count > WARP:
            self.evaluate(tirx.op.tvm_storage_sync("shared"))
        else:
            self.warp_barrier()

    def warp_barrier(self) -> None:
        """Does as `barrier`, for the lanes of one warp."""
        self.evaluate(tirx.op.tvm_storage_sync("warp"))

    def store(self, buffer: Any, index: Expr, value: Expr) -> None:
        """In lockstep all threads have the same value, so one of them stores it."""
        if not self._lockstep:
            super().store(buffer, index, value)
            return
        self.barrier()  # all have read the old value
        with self.when(equal(self.thread, 0)):
            super().store(buffer, index, value)
        self.barrier()

    @contextmanager
    def thread_loop(self, start: Index, stop: Index | None = None) -> Iterator[Expr]:
        if stop is None:
            stop = start
            start = 0
        stop = self.let(stop)
        if self._lockstep:
            self.barrier()
        with self._out_of_lockstep(), self.loop(start + self.thread, stop, self.thread_count) as index:
            yield index
        if self._lockstep:
            self.barrier()

    @contextmanager
    def _out_of_lockstep(self) -> Iterator[None]:
        lockstep = self._lockstep
        self._lockstep = False
        yield
        self._lockstep = lockstep

    # The result

    def finish(self) -> Kernel:
        prologue = self._scopes[0]
        if not self._launches:
            with self._scope() as waiting:
                self.await_inputs()
            one_block = Launch(self.thread_count, 1, self._shared_bytes, [], {"": astuple(Grid())})
            self._add_launch(one_block, [*waiting, *prologue])
            prologue = []
        bodies = []
        for launch, body in self._launches:
            statements = [*self._coordinates, *self._declarations, *prologue, *body]
            bodies.append(self._indices.bind(launch, sequence(statements)))

        parameters, variables = self._signature()
        passed = [self._size_pointers.get(variable.name, variable) for variable in variables]
        pointers = [each for each in passed if isinstance(each.ty, tvm.ir.PointerType)]
        scalars = [each for each in passed if not isinstance(each.ty, tvm.ir.PointerType)]
        device_parameters = [*pointers, *self._workspace_pointers, *scalars, self._split_count]
        launches = [launch for launch, _ in self._launches]
        description = KernelLaunches(launches, self._workspace_offsets, self._workspace_bytes)
        return Kernel(self.name, kernel_function(variables, device_parameters, bodies, description), parameters)


def _aligned_bytes(dtype: str, shape: Sequence[int]) -> int:
    return round_up(np.dtype(dtype).itemsize * math.prod(shape), ALIGNMENT)
