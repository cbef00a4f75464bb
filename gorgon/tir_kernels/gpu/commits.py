"""How one launch commits the states of several recurrent layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.expressions import Expr, equal
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.ops.recurrent import CommitState

_THREADS = 256

Layer = TypeVar("Layer")


@contextmanager
def commit_threads(k: GpuBuilder, op: CommitState, count: int) -> Iterator[tuple[Expr, Expr]]:
    """Launches at least `count` threads for each sequence and layer. Yields the entry and the thread's number."""
    sequences = k.scalar("sequences")
    blocks = ceil_div(count, _THREADS)
    with k.launch(["sequences"], lambda bound: Grid(blocks, bound, op.layers), _THREADS), k.when(k.block_y < sequences):
        yield k.block_y, k.let(k.block_x * _THREADS + k.thread)


def own_layer(k: GpuBuilder, layers: Sequence[Layer]) -> Iterator[Layer]:
    """Yields each layer's tensors, in a branch that only the blocks of that layer take."""
    for index, layer in enumerate(layers):
        with k.when(equal(k.block_z, index)):
            yield layer
