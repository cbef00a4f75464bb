"""Mamba-1's selective update, in which each element of the state has a decay of its own.

S = S * exp(A * step) + outer(B, step * x)
y = (C @ S + D * x) * silu(z)
"""

from tvm import tirx

from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.maths import fast_exp, fast_silu
from gorgon.tir_kernels.gpu.record_scan import RecordScan
from gorgon.tir_kernels.ops.rules import SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays


class Mamba1Scan(RecordScan[SelectiveUpdate]):
    """A thread holds its part of A too."""

    update_weights = ("A",)

    def __init__(self, k: GpuBuilder, rule: SelectiveUpdate, thread: Expr, weights: Arrays) -> None:
        super().__init__(k, rule, thread, weights)
        group_columns = rule.columns // rule.groups
        self._group_start = k.let(tirx.truncdiv(self.state.first_column, group_columns) * rule.d_state)  # in B and C
        self._rates = [  # by state index and then by column
            self.state.load_along_columns(weights["A"], tirx.min(index, rule.d_state - 1) * rule.columns)
            for index in self.state.state_indices
        ]

    def advance(self, record: Arrays) -> None:
        k = self._k
        steps = self.state.load_along_columns(record["step"])
        xs = self.state.load_along_columns(record["x"])
        key = self.state.load_along_d_state(record["B"], self._group_start)
        values = [k.let(x * step) for x, step in zip(xs, steps, strict=True)]
        self.state.add_outer(key, values, lambda column, index: fast_exp(k, steps[column] * self._rates[index][column]))

    def run(self, record: Arrays, inputs: Arrays) -> Expr:
        k = self._k
        column = self.state.output_column
        query = self.state.load_along_d_state(record["C"], self._group_start)
        skipped = k.let(record["x"][column] * self._weights["D"][column]) if self._rule.skip else 0.0
        gate = fast_silu(k, inputs["z"][column]) if self._rule.gated else 1.0
        self.advance(record)
        return (self.state.output_dot(query) + skipped) * gate
