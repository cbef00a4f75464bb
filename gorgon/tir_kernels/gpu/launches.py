"""A GPU kernel is one or more launches. This is how its PrimFunc describes them, and how a back end takes them out.

The host rounds each of the step's sizes up to the bound of a bucket, and records the launches once for each bucket.
A grid therefore depends only on those bounds, and a launch reads the true sizes from memory.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

import tvm
from tvm import tirx

from gorgon.tir_kernels.dsl.builder import KERNEL_ATTRIBUTES, Builder, sequence
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.limits import WARP

_DESCRIPTION_ATTRIBUTE = "gorgon.launches"
_PARAMETERS_ATTRIBUTE = "gorgon.device_parameters"
_BUCKET_STEP = 128  # bounds double up to this one, and then grow by it, so that few blocks of a long prompt idle


@dataclass(frozen=True)
class Grid:
    """The number of blocks along each axis, in one bucket."""

    x: int = 1
    y: int = 1
    z: int = 1
    split_count: int = 0  # an argument of the launch, which tells it how this bucket's work is split


# Takes a bucket's bound of each size that it depends on. It returns None for the buckets that the launch sits out.
GridRule: TypeAlias = Callable[..., Grid | None]


@dataclass(frozen=True)
class Launch:
    """One launch, with the fields that a launch plan stores."""

    threads: int  # of a block
    resident: int  # blocks that must fit one multiprocessor at once, which rations their registers
    shared: int  # bytes of shared memory
    sizes: list[str]  # that the grid depends on
    grids: dict[str, tuple[int, ...]]  # the fields of a `Grid`, by the bounds of those sizes, joined with spaces


@dataclass(frozen=True)
class KernelLaunches:
    """A kernel's launches in order, and the workspace that carries results from one to the next."""

    launches: list[Launch]
    workspace_offsets: list[int]  # of its arrays, in bytes
    workspace_bytes: int


def bucket_bounds(largest: int) -> list[int]:
    """Returns the bounds of the buckets for a size that goes up to `largest`."""
    doubling = [2**power for power in range(_BUCKET_STEP.bit_length() - 1)]
    stepping = range(_BUCKET_STEP, largest, _BUCKET_STEP)
    return [bound for bound in (*doubling, *stepping) if bound < largest] + [largest]


class ThreadIndices:
    """The variables that TIR binds to a thread's index in its block, and to the block's index in the grid."""

    def __init__(self) -> None:
        self._thread = tirx.Var("thread_index", "int32")
        self._block = [tirx.Var(f"block_index_{axis}", "int32") for axis in "xyz"]

    def of_thread(self, k: Builder) -> tuple[Expr, Expr, Expr]:
        """Evaluates the thread's index in its block, its lane and its warp."""
        thread = k.let(self._thread)
        lane = k.let(thread & (WARP - 1))
        warp = k.let(thread >> 5)
        return thread, lane, warp

    def of_block(self, k: Builder) -> tuple[Expr, Expr, Expr]:
        """Evaluates the block's index along each axis."""
        block_x = k.let(self._block[0])
        block_y = k.let(self._block[1])
        block_z = k.let(self._block[2])
        return block_x, block_y, block_z

    def bind(self, launch: Launch, body: Any) -> Any:
        """Returns the statement that runs `body` in each thread. A block axis gets its largest extent in any bucket."""
        body = _thread_extent(self._thread, "threadIdx.x", launch.threads, body)
        for index, axis in reversed(list(enumerate("xyz"))):
            blocks = max(grid[index] for grid in launch.grids.values())
            body = _thread_extent(self._block[index], f"blockIdx.{axis}", blocks, body)
        return body


def _thread_extent(variable: Any, tag: str, extent: int, body: Any) -> Any:
    axis = tirx.IterVar(tvm.ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, tag)
    return tirx.AttrStmt(axis, "thread_extent", extent, body)


def kernel_function(
    parameters: Sequence[Any], device_parameters: Sequence[Any], bodies: list[Any], description: KernelLaunches
) -> Any:
    """Returns the PrimFunc that Relax calls. Its body has one statement for each launch."""
    attributes = {
        **KERNEL_ATTRIBUTES,
        _DESCRIPTION_ATTRIBUTE: json.dumps(asdict(description)),
        _PARAMETERS_ATTRIBUTE: list(device_parameters),
    }
    return tirx.PrimFunc(parameters, sequence(bodies)).with_attr(attributes)


def read_launches(function: Any) -> KernelLaunches:
    fields = json.loads(str(function.attrs[_DESCRIPTION_ATTRIBUTE]))
    fields["launches"] = [Launch(**launch) for launch in fields["launches"]]
    return KernelLaunches(**fields)


def device_functions(function: Any) -> list[Any]:
    """Returns a PrimFunc for each launch of a kernel.

    All take the same parameters, with the pointers first, as some generators demand: the kernel's tensors and a
    pointer to an int32 for each of the step's sizes, in the kernel's order; the arrays of the workspace; the kernel's
    other scalars; and the grid's `split_count`.
    """
    bodies = function.body.seq if isinstance(function.body, tirx.SeqStmt) else [function.body]
    return [tirx.PrimFunc(list(function.attrs[_PARAMETERS_ATTRIBUTE]), body) for body in bodies]
