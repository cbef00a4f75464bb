"""State updates over draft trees. The convolution and Mamba-2 have kernels of their own; the other rules share one."""

from collections.abc import Iterator
from contextlib import contextmanager

from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.vector import copy
from gorgon.tir_kernels.gpu import convolution, mamba2
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import block_threads
from gorgon.tir_kernels.gpu.recurrence_rules import load_step
from gorgon.tir_kernels.gpu.register_state import RegisterState, StatePartition, StateStack
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate, Visit
from gorgon.tir_kernels.ops.rules import CausalConvolution, Rule, SelectiveUpdate
from gorgon.tir_kernels.portable.records import TokenInputs, declare_weights, record_at, write_record

_THREADS = 128  # small blocks spread even one sequence over many multiprocessors


def state_update(k: GpuBuilder, op: StateUpdate) -> None:
    match op.rule:
        case CausalConvolution():
            convolution.state_update(k, op, op.rule)
        case SelectiveUpdate(per_head=True):
            mamba2.state_update(k, op, op.rule)
        case _:
            _scan(k, op)


def commit_state(k: GpuBuilder, op: CommitState) -> None:
    match op.rule:
        case CausalConvolution():
            convolution.commit_state(k, op.rule)
        case SelectiveUpdate(per_head=True):
            mamba2.commit_state(k, op.rule)
        case _:
            _replay(k, op.rule)


def _scan(k: GpuBuilder, op: StateUpdate) -> None:
    """A fused recurrent scan: from each token's inputs to result [rows, columns], in two launches.

    1. A block for each row writes the token's record, which holds all that does not depend on the state.
    2. Threads divide each sequence's state by columns, which never mix. Each takes its part through the chain, stores
       it at the root, and goes on through the tree depth first.
    """
    s = k.state
    rule = op.rule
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

    with _each_sequence(k, rule) as entry:
        state = _register_state(k, rule)
        stored = states.view(s.state_table[s.batch_slot[entry]])
        root = k.let(s.root_row[entry])

        def run_token(row: Expr) -> None:
            step = load_step(k, rule, state, record_at(rule, records, row), weights, inputs[row])
            step.advance()
            y = step.output()
            with k.when(state.writes_output):
                result[row, state.output_column] = y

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


def _replay(k: GpuBuilder, rule: Rule) -> None:
    """Takes each state through the journal's records of the accepted nodes, divided among threads as in the scan."""
    s = k.state
    weights = declare_weights(k, rule)
    lines = k.operand("lines")
    states = k.operand("states")
    journal = k.operand("journal")
    with _each_sequence(k, rule) as entry, k.when(s.accepted_count[entry] > 1):
        state = _register_state(k, rule)
        stored = states.view(s.state_table[s.batch_slot[entry]])
        state.load(stored)
        with k.loop(1, s.accepted_count[entry]) as depth:
            record = record_at(rule, journal, lines[s.accepted_rows[entry, depth]])
            load_step(k, rule, state, record, weights, inputs=None).advance()
        state.store(stored)


@contextmanager
def _each_sequence(k: GpuBuilder, rule: Rule) -> Iterator[Expr]:
    """Launches, for each sequence, enough threads to hold its state."""
    sequences = k.scalar("sequences")
    blocks = ceil_div(StatePartition(rule).threads(rule.columns), _THREADS)
    with k.launch(["sequences"], lambda sequences: Grid(blocks, sequences), _THREADS), k.when(k.block_y < sequences):
        yield k.block_y


def _register_state(k: GpuBuilder, rule: Rule) -> RegisterState:
    thread = k.let(k.block_x * _THREADS + k.thread)
    return RegisterState(k, rule, thread, 0, rule.columns)
