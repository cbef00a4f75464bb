"""Recurrences in the engine, with the tensors and the journal of the CPU's `scan` and `replay`."""

from contextlib import AbstractContextManager

from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda import convolution, mamba2
from gorgon.tir_kernels.cuda.builder import GpuBuilder, block_size
from gorgon.tir_kernels.cuda.held_state import HeldState, Share, Stack
from gorgon.tir_kernels.cuda.recurrence_rules import advance
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.vector import copy
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate, Visit
from gorgon.tir_kernels.ops.rules import CausalConvolution, Rule, SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays, declare_weights, record_at, write_record

_THREADS = 128


def state_update(k: GpuBuilder, op: StateUpdate) -> None:
    rule = op.rule
    placements = [(each.start, each.tensor_width) for each in op.slices]
    if isinstance(rule, CausalConvolution):
        convolution.state_update(k, op)
        return
    if isinstance(rule, SelectiveUpdate) and rule.per_head:
        mamba2.state_update(k, op)
        return
    s, sequences, rows = k.state, k.scalar("sequences"), k.scalar("rows")
    places = dict(zip(rule.inputs, placements, strict=True))
    holders = {name: k.tensor(name, "float32", ("rows", width)) for name, (_, width) in places.items()}
    weights, (visits, lines) = declare_weights(k, rule), (k.operand("visits"), k.operand("lines"))
    units, journal = (k.operand("states"), k.operand("journal"))
    result = k.tensor("result", "float32", ("rows", rule.columns), output=True)
    records = k.workspace("float32", k.capacity.rows, rule.record_size)

    def inputs(row: Expr) -> Arrays:
        return {name: holders[name].view(row, places[name][0], shape=(size,)) for name, size in rule.inputs.items()}

    with k.launch(lambda rows: (rows,), block_size(rule.columns), team=True), k.when(k.block[0] < rows):
        row = k.block[0]
        write_record(k, rule, inputs(row), weights, record_at(rule, records, row))
        with k.when(lines[row] >= 0):
            copy(k, records.view(row), journal.view(lines[row]), rule.update_size)

    with _launch(k, rule), k.when(k.block[1] < sequences):
        entry, state = k.block[1], HeldState(k, rule, k.let(k.block[0] * _THREADS + k.thread), 0, rule.columns)
        unit, root = units.view(s.state_table[s.batch_slot[entry]]), k.let(s.root_row[entry])

        def step(row: Expr) -> None:
            y = advance(k, rule, state, record_at(rule, records, row), weights, inputs(row))
            with k.when(state.writes):
                result[row, state.column] = y

        with k.when(s.batch_start[entry] > 0):
            state.load(unit)
        with k.loop(root + 1 - s.batch_chain[entry], root + 1) as row:
            step(row)
        state.store(unit)
        with k.when(s.tree_size[entry] > 1):
            stack = Stack(k, state.registers)
            with k.loop(1, s.tree_size[entry]) as turn:
                node, old, new = (k.let(visits[root + turn, field]) for field in Visit)
                stack.visit(old, new)
                step(k.let(root + node))


def commit_state(k: GpuBuilder, op: CommitState) -> None:
    rule = op.rule
    if isinstance(rule, CausalConvolution):
        convolution.commit_state(k, op)
        return
    if isinstance(rule, SelectiveUpdate) and rule.per_head:
        mamba2.commit_state(k, op)
        return
    s, sequences = k.state, k.scalar("sequences")
    weights, lines, (units, journal) = (
        declare_weights(k, rule),
        k.operand("lines"),
        (k.operand("states"), k.operand("journal")),
    )
    with _launch(k, rule), k.when(k.block[1] < sequences), k.when(s.accepted_count[k.block[1]] > 1):
        entry, state = k.block[1], HeldState(k, rule, k.let(k.block[0] * _THREADS + k.thread), 0, rule.columns)
        unit = units.view(s.state_table[s.batch_slot[entry]])
        state.load(unit)
        with k.loop(1, s.accepted_count[entry]) as depth:
            advance(k, rule, state, record_at(rule, journal, lines[s.accepted_rows[entry, depth]]), weights, None)
        state.store(unit)


def _launch(k: GpuBuilder, rule: Rule) -> AbstractContextManager[None]:
    return k.launch(lambda sequences: (ceil_div(Share(rule).threads(rule.columns), _THREADS), sequences), _THREADS)
