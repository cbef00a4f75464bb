"""One row of floats in the registers of a block, so that a kernel reads it from memory only once."""

from collections.abc import Sequence

from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import MAX_BLOCK_THREADS, block_threads
from gorgon.tir_kernels.gpu.vectors import VECTOR, load_vector, store_vector

GROUP = 32  # inputs that a matmul takes at a time; a row is padded with zeros to whole groups
RUN = 8  # consecutive values that one thread holds, which make one vector as float16


def row_threads(width: int) -> int:
    """Returns the size of the block for a row: each thread gets as few runs as possible, and all get equally many."""
    runs_per_thread = ceil_div(_run_count(width), MAX_BLOCK_THREADS)
    return block_threads(ceil_div(_run_count(width), runs_per_thread))


class BlockRow:
    """Deals a row's runs out to the block's threads in turn. A thread's values are those of its runs, in order."""

    def __init__(self, k: GpuBuilder, width: int) -> None:
        self._k = k
        self.width = width
        runs_per_thread = ceil_div(_run_count(width), k.thread_count)
        self.run_starts = [k.let((k.thread + run * k.thread_count) * RUN) for run in range(runs_per_thread)]
        self.columns = [start + offset for start in self.run_starts for offset in range(RUN)]

    def load(self, row: Array) -> list[Expr]:
        """Returns this thread's values, with zeros past the row's end."""
        values = []
        for start in self.columns[::VECTOR]:
            values += load_vector(self._k, row, start)
        return values

    def store(self, row: Array, values: Sequence[Expr]) -> None:
        for first in range(0, len(values), VECTOR):
            store_vector(self._k, row, self.columns[first], values[first : first + VECTOR])


def _run_count(width: int) -> int:
    return round_up(width, GROUP) // RUN
