"""The steps of RWKV's recurrences, and the launch of its per-head kernels. `ops/rwkv_rules.py` has the formulas."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import block_threads
from gorgon.tir_kernels.gpu.maths import sum_in_order
from gorgon.tir_kernels.gpu.record_scan import RecordScan
from gorgon.tir_kernels.ops.rwkv_rules import Wkv6, Wkv7
from gorgon.tir_kernels.portable.records import Arrays


@contextmanager
def block_for_each_head(k: GpuBuilder, heads: int, size: int) -> Iterator[tuple[Expr, Expr]]:
    """A block takes one head of one row, so that even a single row keeps several multiprocessors busy."""
    rows = k.scalar("rows")
    with k.launch(["rows"], lambda bound: Grid(bound, heads), block_threads(size)), k.when(k.block_x < rows):
        yield k.block_x, k.block_y


class _WkvScan(RecordScan[Wkv6 | Wkv7]):
    def __init__(self, k: GpuBuilder, rule: Wkv6 | Wkv7, thread: Expr, weights: Arrays) -> None:
        super().__init__(k, rule, thread, weights)
        self._head_start = k.let(tirx.truncdiv(self.state.first_column, rule.width) * rule.d_state)

    def _load(self, record: Arrays, *fields: str) -> list[list[Expr]]:
        """Returns this lane's part of its head's vector in each of those fields."""
        return [self.state.load_along_d_state(record[field], self._head_start) for field in fields]

    def _sum_over_lanes(self, part: Expr) -> Expr:
        return self._k.warp_reduce(part, operator.add, self.state.partition.lanes)


class Wkv6Scan(_WkvScan):
    def advance(self, record: Arrays) -> None:
        decay, key = self._load(record, "decay", "key")
        self.state.add_outer(key, self.state.load_along_columns(record["value"]), lambda column, index: decay[index])

    def run(self, record: Arrays, inputs: Arrays) -> Expr:
        receptance, own = self._load(record, "receptance", "own")
        value = self._k.let(record["value"][self.state.output_column])
        recalled = self.state.output_dot(receptance)
        self.advance(record)
        return fma(value, self._sum_over_lanes(sum_in_order(own)), recalled)


class Wkv7Scan(_WkvScan):
    def advance(self, record: Arrays) -> None:
        decay, key, a, b = self._load(record, "decay", "key", "a", "b")
        values = self.state.load_along_columns(record["value"])
        recalled = [self._sum_over_lanes(dot) for dot in self.state.partial_dots(a)]
        self.state.add_outer(key, values, lambda column, index: decay[index])
        self.state.add_outer(b, recalled)

    def run(self, record: Arrays, inputs: Arrays) -> Expr:
        [receptance] = self._load(record, "receptance")
        self.advance(record)
        return self.state.output_dot(receptance)
