"""Mamba-1's selective update, in which each element of the state has a decay of its own.

S = S * exp(A * step) + outer(B, step * x)
y = (C @ S + D * x) * silu(z)
"""

from tvm import tirx

from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.vector import copy
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.commits import commit_threads, own_layer
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import block_threads
from gorgon.tir_kernels.gpu.maths import fast_exp, fast_silu
from gorgon.tir_kernels.gpu.register_state import RegisterState, StatePartition, StateStack
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate, Visit
from gorgon.tir_kernels.ops.rules import SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays, TokenInputs, declare_weights, record_at, write_record

_THREADS = 128  # small blocks spread even one sequence over many multiprocessors


def state_update(k: GpuBuilder, op: StateUpdate, rule: SelectiveUpdate) -> None:
    """From each token's inputs to result [rows, columns], in two launches.

    1. A block for each row writes the token's record, which holds all that does not depend on the state.
    2. Threads divide each sequence's state by columns, which never mix. Each takes its part through the chain, stores
       it at the root, and goes on through the tree depth first.
    """
    s = k.state
    sequences = k.scalar("sequences")
    inputs = TokenInputs(k, op)
    weights = declare_weights(k, rule)
    visits = k.operand("visits")
    lines = k.operand("lines")
    states = k.operand("states")
    journal = k.operand("journal")
    result = k.operand("result")
    records = k.workspace("records", "float32", k.capacity.rows, rule.record_size)

    with k.block_for_each("rows", block_threads(rule.columns), lockstep=True) as row:
        write_record(k, rule, inputs[row], weights, record_at(rule, records, row))
        with k.when(lines[row] >= 0):
            copy(k, records.view(row), journal.view(lines[row]), rule.update_size)

    blocks = ceil_div(StatePartition(rule).threads(rule.columns), _THREADS)
    with k.launch(["sequences"], lambda bound: Grid(blocks, bound), _THREADS), k.when(k.block_y < sequences):
        entry = k.block_y
        scan = _Scan(k, rule, k.let(k.block_x * _THREADS + k.thread), weights["A"])
        state = scan.state
        column = state.output_column
        stored = states.view(s.state_table[s.batch_slot[entry]])
        root = k.let(s.root_row[entry])

        def run_token(row: Expr) -> None:
            # All loads come before any arithmetic, so that they are in flight together.
            record = record_at(rule, records, row)
            query = state.load_along_d_state(record["C"], scan.group_start)
            skipped = k.let(record["x"][column] * weights["D"][column]) if rule.skip else 0.0
            gate = fast_silu(k, inputs[row]["z"][column]) if rule.gated else 1.0
            scan.advance(record)
            y = k.let((state.output_dot(query) + skipped) * gate)
            with k.when(state.writes_output):
                result[row, column] = y

        with k.when(s.batch_start[entry] > 0):
            state.load(stored)
        with k.loop(root + 1 - s.batch_chain[entry], root + 1) as row:
            run_token(row)
        state.store(stored)
        with k.when(s.tree_size[entry] > 1):
            stack = StateStack(k, state.registers)
            with k.loop(1, s.tree_size[entry]) as turn:
                node, old, new = (k.let(visits[root + turn, field]) for field in Visit)
                stack.visit(old, new)
                run_token(k.let(root + node))


def commit_state(k: GpuBuilder, op: CommitState, rule: SelectiveUpdate) -> None:
    """Takes each state through the journal's records of the accepted nodes, with the arithmetic of the scan."""
    s = k.state
    lines = k.operand("lines")
    layers = [[k.operand(names[name]) for name in ("A", "states", "journal")] for names in op.layer_names]
    threads = StatePartition(rule).threads(rule.columns)
    with commit_threads(k, op, threads) as (entry, thread), k.when(s.accepted_count[entry] > 1):
        for rates, states, journal in own_layer(k, layers):
            scan = _Scan(k, rule, thread, rates)
            stored = states.view(s.state_table[s.batch_slot[entry]])
            scan.state.load(stored)
            with k.loop(1, s.accepted_count[entry]) as depth:
                scan.advance(record_at(rule, journal, lines[s.accepted_rows[entry, depth]]))
            scan.state.store(stored)


class _Scan:
    """One thread's part of a state, and of A."""

    def __init__(self, k: GpuBuilder, rule: SelectiveUpdate, thread: Expr, rates: Array) -> None:
        self._k = k
        self.state = RegisterState(k, StatePartition(rule), thread, 0, rule.columns)
        group_columns = rule.columns // rule.groups
        self.group_start = k.let(tirx.truncdiv(self.state.first_column, group_columns) * rule.d_state)  # in B and C
        self._rates = [  # by state index and then by column
            self.state.load_along_columns(rates, tirx.min(index, rule.d_state - 1) * rule.columns)
            for index in self.state.state_indices
        ]

    def advance(self, record: Arrays) -> None:
        k = self._k
        steps = self.state.load_along_columns(record["step"])
        xs = self.state.load_along_columns(record["x"])
        key = self.state.load_along_d_state(record["B"], self.group_start)
        values = [k.let(x * step) for x, step in zip(xs, steps, strict=True)]
        self.state.add_outer(key, values, lambda column, index: fast_exp(k, steps[column] * self._rates[index][column]))
