"""The kernel builder for GPUs. A kernel is one or more launches, whose grids follow from the step's bucket.

One CUDA graph serves a whole bucket of sizes, so a launch reads its true sizes from memory. A kernel that opens no
launch, such as those shared with the CPU, runs as one block.
"""

import inspect
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from gorgon.errors import GorgonError
from gorgon.formats.state import Capacity
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.architectures import Architecture
from gorgon.tir_kernels.dsl.arrays import Array, flat_buffer
from gorgon.tir_kernels.dsl.builder import KERNEL_ATTRIBUTES, Builder, Kernel, sequence
from gorgon.tir_kernels.dsl.expressions import Expr, cast, constant, equal, select
from gorgon.tir_kernels.ops.base import Operator

# Takes the bounds of some sizes, by name. Gives the blocks along x, y and z and then a `setting`, or None to stay out.
Grid: TypeAlias = Callable[..., Sequence[int] | None]

WARP = 32
LAUNCHES_ATTRIBUTE = "gorgon.launches"
_SIZES = ("sequences", "rows", "outputs", "level")
_ALIGNMENT = 128
_ALL_LANES = tirx.const(0xFFFFFFFF, "uint32")


def buckets(most: int) -> list[int]:
    """Powers of two up to 128, then multiples of that."""
    return [size for size in (*(2**power for power in range(7)), *range(128, most, 128)) if size < most] + [most]


def block_size(work: int) -> int:
    """Enough whole warps for that many threads, as far as a block has them."""
    return min(round_up(work, WARP), 1024)


class GpuBuilder(Builder):
    def __init__(self, name: str, architecture: Architecture, capacity: Capacity, operator: Operator | None) -> None:
        super().__init__(name, capacity, operator)
        self.architecture, self.thread_count = architecture, 256
        self._launches: list[dict[str, Any]] = []
        self._bodies: list[Any] = []
        self._workspace, self._setting = tirx.Var("workspace", "int64"), tirx.Var("setting", "int64")
        self._workspace_bytes = self._shared_bytes = 0
        self._in_unison = True  # all members are at the same place, with the same values
        self.thread = self.let(_special("threadIdx", "x"))
        self.lane, self.warp = self.let(self.thread & (WARP - 1)), self.let(self.thread >> 5)
        self.block = [self.let(_special("blockIdx", axis)) for axis in "xyz"]
        self.setting = self.let(cast(self._setting, "int32"))

    def _scalar_value(self, name: str, variable: Any) -> Expr:
        """The step's sizes arrive as addresses."""
        if name not in _SIZES:
            return super()._scalar_value(name, variable)
        return self.let(self._array_at(variable, "int32", (1,))[0])

    def bounds(self, name: str) -> list[int]:
        return buckets(self.capacity.sequences if name == "sequences" else self.capacity.rows)

    @contextmanager
    def launch(
        self, grid: Grid, threads: int, team: bool = False, waits: bool = True, resident: int = 1
    ) -> Iterator[None]:
        """In a `team`, all threads run the body in unison. Unless it `waits`, the body must call `await_inputs`.

        Registers are rationed so that `resident` blocks fit one processor.
        """
        names = list(inspect.signature(grid).parameters)
        bounds = itertools.product(*map(self.bounds, names))
        grids = {" ".join(map(str, sizes)): _padded(blocks) for sizes in bounds if (blocks := grid(*sizes))}
        self.thread_count, self._in_unison, self._shared_bytes = threads, team, 0
        with self._scope() as body:
            if waits:
                self.await_inputs()
            yield
        if self._shared_bytes > self.architecture.shared_bytes:
            raise GorgonError(
                f"the model is too wide for {self.architecture.name}, where {self.name} needs "
                f"{self._shared_bytes} bytes of shared memory; use the CPU"
            )
        if grids:
            self._add_launch(names, grids, resident)
            self._bodies.append(sequence(body))

    def _add_launch(self, sizes: list[str], grids: dict[str, list[int]], resident: int = 1) -> None:
        block = {"threads": self.thread_count, "resident": resident, "shared": self._shared_bytes}
        self._launches.append({**block, "sizes": sizes, "grids": grids})

    @contextmanager
    def each_row(self, tasks: Expr) -> Iterator[Expr]:
        """A team for each of `tasks`, which is one of the step's sizes."""
        [name] = [name for name, size in self._scalars.items() if size.same_as(tasks)]

        def grid(size: int) -> tuple[int]:
            return (size,)

        grid.__signature__ = inspect.Signature([inspect.Parameter(name, 1)])  # type: ignore[attr-defined, arg-type]
        with self.launch(grid, self.thread_count, team=True), self.when(self.block[0] < tasks):
            yield self.block[0]

    @contextmanager
    def each_element(self, shape: Sequence[Expr]) -> Iterator[list[Expr]]:
        """A grid-stride loop, so that the grid need not depend on the shape."""
        blocks = self.architecture.processors
        with self.launch(lambda: (blocks,), self.thread_count):
            first = self.block[0] * self.thread_count + self.thread
            with self.loop(first, math.prod(shape), blocks * self.thread_count) as index:
                yield self.unravel(index, shape)

    def await_inputs(self) -> None:
        """Before this, the launch before may still be running. All those before that one have ended."""
        if self.architecture.overlaps:
            ptx.await_inputs(self)

    def shared(self, dtype: str, *shape: int) -> Array:
        array = self._array_at(tirx.call_extern("handle", "shared_memory", self._shared_bytes), dtype, shape)
        self._shared_bytes += round_up(4 * math.prod(shape), _ALIGNMENT)
        return array

    def workspace(self, dtype: str, *shape: int) -> Array:
        """Memory that lasts from this kernel's first launch to its last."""
        array = self._array_at(self._workspace + self._workspace_bytes, dtype, shape)
        self._workspace_bytes += round_up(4 * math.prod(shape), _ALIGNMENT)
        return array

    def alias(self, array: Array, dtype: str, *shape: int) -> Array:
        return self._array_at(array.address(0), dtype, shape)

    def _array_at(self, address: Expr, dtype: str, shape: Sequence[Expr]) -> Array:
        return Array(self, self._buffer_at(address, dtype, math.prod(shape)), dtype, shape)

    def access(self, buffer: Any, start: Expr, lanes: int) -> tuple[Any, Expr]:
        """Vectors must be aligned. TVM would move their lanes one by one, since it cannot prove that."""
        if lanes == 1:
            return buffer, start
        first = tirx.BufferLoad(buffer, [start])
        return self._buffer_at(tirx.address_of(first), f"{first.ty.dtype}x{lanes}", 1), 0

    def _buffer_at(self, address: Expr, dtype: str, size: Expr) -> Any:
        buffer = flat_buffer("memory", dtype, cast(size, "int64"), "global")
        pointer = tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"), address)
        self.emit(tirx.DeclBuffer(buffer, data=self.bind(pointer)))
        return buffer

    def scratch(self, dtype: str, *shape: int) -> Array:
        return self.shared(dtype, *shape) if self._in_unison else super().scratch(dtype, *shape)

    def store(self, buffer: Any, index: Expr, value: Expr) -> None:
        if not self._in_unison:
            super().store(buffer, index, value)
            return
        self.barrier()  # all have read the old value
        with self.when(equal(self.thread, 0)):
            super().store(buffer, index, value)
        self.barrier()

    def barrier(self) -> None:
        self.evaluate(tirx.call_extern("void", "__syncthreads" if self.thread_count > WARP else "__syncwarp"))

    def warp_barrier(self) -> None:
        self.evaluate(tirx.call_extern("void", "__syncwarp"))

    @contextmanager
    def thread_loop(self, start: Expr, stop: Expr | None = None) -> Iterator[Expr]:
        start, stop = (0, start) if stop is None else (start, stop)
        stop, in_unison = self.let(stop), self._in_unison
        if in_unison:
            self.barrier()
        self._in_unison = False
        with self.loop(start + self.thread, stop, self.thread_count) as index:
            yield index
        self._in_unison = in_unison
        if in_unison:
            self.barrier()

    def exchange(self, value: Expr, mask: int) -> Expr:
        """The value of the lane whose number differs in those bits."""
        return self.let(tirx.call_extern(str(value.ty.dtype), "__shfl_xor_sync", _ALL_LANES, value, mask))

    def from_lane(self, value: Expr, lane: Expr) -> Expr:
        return self.let(tirx.call_extern(str(value.ty.dtype), "__shfl_sync", _ALL_LANES, value, lane))

    def across_lanes(self, value: Expr, combine: Callable[[Expr, Expr], Expr], lanes: int = WARP) -> Expr:
        """Folds each run of that many lanes."""
        value = self.let(value)
        while lanes := lanes // 2:
            value = self.let(combine(value, self.exchange(value, lanes)))
        return value

    def all_reduce(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        value, warps = self.across_lanes(value, combine), self.thread_count // WARP
        if warps == 1:
            return value
        in_unison, self._in_unison = self._in_unison, False
        parts = self.shared(str(value.ty.dtype), warps)
        self.barrier()
        with self.when(equal(self.lane, 0)):
            parts[self.warp] = value
        self.barrier()
        self._in_unison = in_unison
        if warps & (warps - 1) == 0:
            return self.across_lanes(parts[self.lane & (warps - 1)], combine, warps)
        value = parts[0]
        for warp in range(1, warps):
            value = self.let(combine(value, parts[warp]))
        return value

    def all_argmax(self, index: Expr, score: Expr) -> tuple[Expr, Expr]:
        best = self.all_reduce(score, tirx.max)
        return self.all_reduce(select(score >= best, constant(index, "int32"), 2**31 - 1), tirx.min), best

    def atomic(self, operation: str, array: Array, index: Expr, value: Expr) -> Expr:
        """CUDA's atomicAdd or atomicExch. Returns the old value."""
        return self.let(tirx.call_extern(array.dtype, f"atomic{operation}", array.address(index), value))

    def copy_async(self, target: Expr, source: Expr, wanted: Expr | bool = True) -> None:
        """16 bytes between those addresses, or zeros."""
        ptx.copy_async(self, target, source, 16 if wanted is True else select(wanted, 16, 0))

    def finish(self) -> Kernel:
        """The function's body is the part that all launches share, then the body of each."""
        common = self._scopes[0]
        if not self._launches:
            self._add_launch([], {"": _padded(())})
            with self._scope() as waiting:
                self.await_inputs()
            common, self._bodies = waiting, [sequence(common)]
        parameters, variables = self._signature()
        bodies = [tirx.AttrStmt(0, LAUNCHES_ATTRIBUTE, index, body) for index, body in enumerate(self._bodies)]
        hidden = [tirx.Bind(each, tirx.const(0, "int64")) for each in (self._workspace, self._setting)]
        function = tirx.PrimFunc(variables, sequence([*hidden, *self._declarations, *common, *bodies]))
        description = json.dumps({"launches": self._launches, "workspace": self._workspace_bytes})
        function = function.with_attr({**KERNEL_ATTRIBUTES, LAUNCHES_ATTRIBUTE: description})
        return Kernel(self.name, function, parameters)


def device_functions(function: Any) -> list[Any]:
    """One for each launch of a finished kernel. They take its parameters, the workspace and the setting."""
    statements = list(function.body.seq)
    hidden, statements = [bound.var for bound in statements[:2]], statements[2:]
    common = [each for each in statements if not isinstance(each, tirx.AttrStmt)]
    bodies = [each.body for each in statements if isinstance(each, tirx.AttrStmt)]
    return [tirx.PrimFunc([*function.params, *hidden], sequence([*common, body])) for body in bodies]


def _special(register: str, axis: str) -> Expr:
    return tirx.call_extern("int32", f"{register}_{axis}")


def _padded(blocks: Sequence[int]) -> list[int]:
    return [*blocks, *(1, 1, 1, 0)[len(blocks) :]]
