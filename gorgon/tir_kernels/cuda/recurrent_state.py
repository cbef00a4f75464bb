"""Recurrences in the engine, with the tensors and the journal of the CPU's `scan` and `replay`."""

from contextlib import AbstractContextManager

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.cpu.recurrence import Arrays, Rule, Visit, declare_weights
from gorgon.tir_kernels.cpu.recurrence_rules import CausalConvolution, SelectiveUpdate
from gorgon.tir_kernels.cpu.recurrent_state import Placement, declare_memory, declare_plan
from gorgon.tir_kernels.cuda import convolution, mamba2
from gorgon.tir_kernels.cuda.builder import GpuBuilder, block_size
from gorgon.tir_kernels.cuda.gpu import Gpu
from gorgon.tir_kernels.cuda.held_state import HeldState, Share, Stack
from gorgon.tir_kernels.cuda.recurrence_rules import advance
from gorgon.tir_kernels.dsl.builder import Expr, Kernel
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import ceil_div, copy

_THREADS = 128


def unit_shape(rule: Rule) -> tuple[int, ...]:
    return (mamba2.unit_size(rule),) if isinstance(rule, SelectiveUpdate) and rule.tied else (rule.columns, rule.depth)


def scan(gpu: Gpu, capacity: Capacity, rule: Rule, placements: tuple[Placement, ...]) -> Kernel:
    if isinstance(rule, CausalConvolution):
        return convolution.scan(gpu, capacity, rule, *placements)
    if isinstance(rule, SelectiveUpdate) and rule.tied:
        return mamba2.scan(gpu, capacity, rule, placements)
    k = gpu.builder(f"{rule.name}_{rule.columns}x{rule.depth}")
    s, sequences, rows = State(k, capacity), k.scalar("sequences"), k.scalar("rows")
    places = dict(zip(rule.inputs, placements, strict=True))
    holders = {name: k.tensor(name, "float32", (rows, width)) for name, (_, width) in places.items()}
    weights, (visits, lines) = declare_weights(k, rule), declare_plan(k, capacity)
    units, journal = declare_memory(k, s, rule)
    result = k.tensor("result", "float32", (rows, rule.columns), output=True)
    records = k.workspace("float32", capacity.rows, rule.record_size)

    def inputs(row: Expr) -> Arrays:
        return {name: holders[name].window(row, places[name][0], shape=(size,)) for name, size in rule.inputs.items()}

    with k.launch(lambda rows: (rows,), block_size(rule.columns), team=True), k.when(k.block[0] < rows):
        row = k.block[0]
        rule.prepare(k, inputs(row), weights, rule.record(records, row))
        with k.when(lines[row] >= 0):
            copy(k, records.window(row), journal.window(lines[row]), rule.kept_size)

    with _launch(k, rule), k.when(k.block[1] < sequences):
        entry, state = k.block[1], HeldState(k, rule, k.let(k.block[0] * _THREADS + k.member), 0, rule.columns)
        unit, root = units.window(s.state_table[s.batch_slot[entry]]), k.let(s.root_row[entry])

        def step(row: Expr) -> None:
            y = advance(k, rule, state, rule.record(records, row), weights, inputs(row))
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
    return k.finish()


def replay(gpu: Gpu, capacity: Capacity, rule: Rule) -> Kernel:
    if isinstance(rule, CausalConvolution):
        return convolution.replay(gpu, capacity, rule)
    if isinstance(rule, SelectiveUpdate) and rule.tied:
        return mamba2.replay(gpu, capacity, rule)
    k = gpu.builder(f"replay_{rule.name}_{rule.columns}x{rule.depth}")
    s, sequences = State(k, capacity), k.scalar("sequences")
    weights, (_, lines), (units, journal) = (
        declare_weights(k, rule),
        declare_plan(k, capacity),
        declare_memory(k, s, rule),
    )
    with _launch(k, rule), k.when(k.block[1] < sequences), k.when(s.accepted_count[k.block[1]] > 1):
        entry, state = k.block[1], HeldState(k, rule, k.let(k.block[0] * _THREADS + k.member), 0, rule.columns)
        unit = units.window(s.state_table[s.batch_slot[entry]])
        state.load(unit)
        with k.loop(1, s.accepted_count[entry]) as depth:
            advance(k, rule, state, rule.record(journal, lines[s.accepted_rows[entry, depth]]), weights, None)
        state.store(unit)
    return k.finish()


def _launch(k: GpuBuilder, rule: Rule) -> AbstractContextManager[None]:
    return k.launch(lambda sequences: (ceil_div(Share(rule).threads(rule.columns), _THREADS), sequences), _THREADS)
