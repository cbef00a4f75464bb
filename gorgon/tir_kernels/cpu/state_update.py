"""The recurrent scan over a batch of draft trees, and its commit. A sequence's state is [tile][d_state][lanes].

First every row's record is made. Then a task takes a few tiles of one sequence through all its rows: the chain in
place, and the draft nodes depth first on a stack, so that a step reads and writes each state once.
"""

from collections.abc import Callable

from tvm import tirx

from gorgon.formats.state import PAGE
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.recurrence_rules import TokenArrays, advance
from gorgon.tir_kernels.cpu.state_tiles import clear, each_tile, tile_count, tile_lanes, tile_stack, walk
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.dsl.vector import copy
from gorgon.tir_kernels.ops.base import UNITS
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate
from gorgon.tir_kernels.ops.rules import Rule
from gorgon.tir_kernels.portable.records import TokenInputs, declare_weights, record_at, write_record
from gorgon.tir_kernels.portable.walks import visits_from

_MOST_PREFETCHES = 16  # at once; a longer burst stalls


def state_update(k: CpuBuilder, op: StateUpdate) -> None:
    s = k.state
    rule = op.rule
    sequences = k.scalar("sequences")
    inputs = TokenInputs(k, op)
    weights = declare_weights(k, rule)
    visits = k.operand("visits")
    lines = k.operand("lines")
    states = _declare_states(k, rule)
    journal = k.operand("journal")
    result = k.operand("result")
    records = k.tensor("records", "float32", ("rows", rule.record_size), output=True)

    with k.each_row(k.scalar("rows")) as row:
        write_record(k, rule, inputs[row], weights, record_at(rule, records, row))
        with k.when(lines[row] >= 0):
            copy(k, records.view(row), journal.view(lines[row]), rule.update_size)

    with each_tile(k, rule, sequences) as (entry, tile):
        state = states.view(s.state_table[s.batch_slot[entry]], tile.number)
        root = k.let(s.root_row[entry])
        size = k.let(s.tree_size[entry])
        prefetch_share = _prefetcher(k, state, steps=s.batch_chain[entry] + size - 1)

        def step(row: Expr, old: Array, new: Array) -> None:
            prefetch_share()
            token = TokenArrays(record_at(rule, records, row), inputs[row], result.view(row))
            advance(k, rule, weights, token, tile, old, new)

        with k.when(s.batch_start[entry] < 1):
            clear(k, state)
        with k.loop(root + 1 - s.batch_chain[entry], root + 1) as row:
            step(row, state, state)
        with k.when(size > 1):
            stack = tile_stack(k, rule, PAGE)
            tile_size = rule.d_state * tile_lanes(rule)
            copy(k, state.reshape(tile_size), stack.reshape(tile_size), tile_size)
            with walk(k, visits_from(visits, root), size, stack) as (node, old, new):
                step(root + node, old, new)


def commit_state(k: CpuBuilder, op: CommitState) -> None:
    """Replays the accepted nodes' records, with the very arithmetic that plain decoding would use."""
    s = k.state
    rule = op.rule
    sequences = k.scalar("sequences")
    weights = declare_weights(k, rule)
    lines = k.operand("lines")
    states = _declare_states(k, rule)
    journal = k.operand("journal")

    any_drafts = k.register(0)  # without any, the threads need not wake
    with k.loop(sequences) as entry:
        any_drafts.value = select(s.accepted_count[entry] > 1, 1, any_drafts.value)
    with k.when(any_drafts.value > 0), each_tile(k, rule, sequences) as (entry, tile):
        state = states.view(s.state_table[s.batch_slot[entry]], tile.number)
        with k.loop(1, s.accepted_count[entry]) as depth:
            record = record_at(rule, journal, lines[s.accepted_rows[entry, depth]])
            advance(k, rule, weights, TokenArrays(record), tile, state, state)


def _declare_states(k: CpuBuilder, rule: Rule) -> Array:
    return k.operand("states", shape=(UNITS, tile_count(rule), rule.d_state, tile_lanes(rule)))


def _prefetcher(k: CpuBuilder, tile: Array, steps: Expr) -> Callable[[], None]:
    """Returns code that prefetches a share of the next tile, so that reading it overlaps the `steps` on this one."""
    d_state = tile.extent()
    # A single step reads one even stream, which the hardware follows better alone.
    share = k.let(select(steps > 1, tirx.min(tirx.truncdiv(d_state - 1, steps) + 1, _MOST_PREFETCHES), 0))
    index = k.register(d_state)  # the next tile starts where this one ends

    def prefetch_share() -> None:
        with k.loop(index.value, tirx.min(index.value + share, 2 * d_state)) as ahead:
            k.prefetch(tile, ahead, 0, level=1)
        index.value = index.value + share

    return prefetch_share
