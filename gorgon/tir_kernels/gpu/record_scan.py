"""A state update and its commit for any rule, from records in global memory. A rule adds only one token's step."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, TypeVar

from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.vector import copy
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.commits import commit_threads, own_layer
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import block_threads
from gorgon.tir_kernels.gpu.register_state import RegisterState, StatePartition, StateStack
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate, Visit
from gorgon.tir_kernels.ops.rules import Rule
from gorgon.tir_kernels.portable.records import Arrays, TokenInputs, declare_weights, record_at, write_record

_THREADS = 128  # small blocks spread even one sequence over many multiprocessors

RuleType = TypeVar("RuleType", bound=Rule)


class RecordScan(ABC, Generic[RuleType]):
    """One thread's part of a state, and how a token moves it."""

    update_weights: ClassVar[tuple[str, ...]] = ()  # those that `advance` reads, and so all that a commit has

    def __init__(self, k: GpuBuilder, rule: RuleType, thread: Expr, weights: Arrays) -> None:
        self._k = k
        self._rule = rule
        self._weights = weights
        self.state = RegisterState(k, StatePartition(rule), thread, 0, rule.columns)

    @abstractmethod
    def advance(self, record: Arrays) -> None:
        """Takes the state past a token, from the update fields of its record."""

    @abstractmethod
    def run(self, record: Arrays, inputs: Arrays) -> Expr:
        """Advances the state, and returns the token's output in the state's `output_column`.

        Its own loads should come before any arithmetic, so that they are in flight together.
        """


def state_update(k: GpuBuilder, op: StateUpdate, scan_type: type[RecordScan]) -> None:
    """From each token's inputs to result [rows, columns], in two launches.

    1. A block for each row writes the token's record, which holds all that does not depend on the state.
    2. Threads divide each sequence's state by columns, which never mix. Each takes its part through the chain, stores
       it at the root, and goes on through the tree depth first.
    """
    s = k.state
    rule = op.rule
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
        scan = scan_type(k, rule, k.let(k.block_x * _THREADS + k.thread), weights)
        state = scan.state
        stored = states.view(s.state_table[s.batch_slot[entry]])
        root = k.let(s.root_row[entry])

        def run_token(row: Expr) -> None:
            y = k.let(scan.run(record_at(rule, records, row), inputs[row]))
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


def commit_state(k: GpuBuilder, op: CommitState, scan_type: type[RecordScan]) -> None:
    """Takes each state through the journal's records of the accepted nodes, with the arithmetic of the scan."""
    s = k.state
    rule = op.rule
    lines = k.operand("lines")
    needed = (*scan_type.update_weights, "states", "journal")
    layers = [{name: k.operand(names[name]) for name in needed} for names in op.layer_names]
    threads = StatePartition(rule).threads(rule.columns)
    with commit_threads(k, op, threads) as (entry, thread), k.when(s.accepted_count[entry] > 1):
        for layer in own_layer(k, layers):
            scan = scan_type(k, rule, thread, layer)
            stored = layer["states"].view(s.state_table[s.batch_slot[entry]])
            scan.state.load(stored)
            with k.loop(1, s.accepted_count[entry]) as depth:
                scan.advance(record_at(rule, layer["journal"], lines[s.accepted_rows[entry, depth]]))
            scan.state.store(stored)
