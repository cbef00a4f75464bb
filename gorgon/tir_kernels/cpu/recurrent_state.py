"""Recurrences in the engine. A sequence's unit of state is [tiles, depth, lanes].

The chain of a step is always kept, so `scan` moves the unit to the root. Draft nodes branch from there on a task's own
stack, and leave only their records behind, in a journal from which `replay` applies the accepted path.
"""

from collections.abc import Callable
from typing import TypeAlias

from tvm import tirx

from gorgon.formats.state import PAGE, Capacity
from gorgon.tir_kernels.cpu.packing import each_row
from gorgon.tir_kernels.cpu.recurrence import (
    Arrays,
    Rule,
    Visit,
    clear,
    declare_weights,
    each_tile,
    plan_walk,
    tile_stack,
    walk,
)
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel, Make
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import copy, prefetch, select

Placement: TypeAlias = tuple[int, int]  # an input's first column in the tensor that holds it, and that tensor's width

_MOST_PREFETCHES = 16  # at once; a longer burst stalls


def unit_shape(rule: Rule) -> tuple[int, int, int]:
    return rule.tiles, rule.depth, rule.lanes


def plan_drafts(capacity: Capacity, builder: Make = Builder) -> Kernel:
    """For all layers: the walk over each tree, from its root's row on; and each row's line in a journal, or -1."""
    k = builder("plan_drafts")
    s, sequences = State(k, capacity), k.scalar("sequences")
    visits, lines = declare_plan(k, capacity, output=True)
    work, used = k.scratch("int32", 5, PAGE), k.register(0)
    with k.loop(sequences) as entry:
        root, size = k.let(s.root_row[entry]), k.let(s.tree_size[entry])
        plan_walk(k, s.row_parent.window(root, shape=(PAGE,)), root, size, _from_root(visits, root), work)
        with k.spread(root + 1 - s.batch_chain[entry], root + size) as row:
            lines[row] = select(row > root, used.value + row - root - 1, -1)
        used.value = used.value + size - 1
    return k.finish()


def scan(capacity: Capacity, rule: Rule, placements: tuple[Placement, ...]) -> Kernel:
    """Yields every row's output. `placements` are in the order of the rule's inputs."""
    k = Builder(f"{rule.name}_{rule.columns}x{rule.depth}")
    s, sequences, rows = State(k, capacity), k.scalar("sequences"), k.scalar("rows")
    places = dict(zip(rule.inputs, placements, strict=True))
    holders = {name: k.tensor(name, "float32", (rows, width)) for name, (_, width) in places.items()}
    weights, (visits, lines), (units, journal) = (
        declare_weights(k, rule),
        declare_plan(k, capacity),
        declare_memory(k, s, rule),
    )
    result = k.tensor("result", "float32", (rows, rule.columns), output=True)
    records = k.tensor("records", "float32", (rows, rule.record_size), output=True)

    def inputs(row: Expr) -> Arrays:
        return {name: holders[name].window(row, places[name][0], shape=(size,)) for name, size in rule.inputs.items()}

    with each_row(k, rows) as row:
        rule.prepare(k, inputs(row), weights, rule.record(records, row))
        with k.when(lines[row] >= 0):
            copy(k, records.window(row), journal.window(lines[row]), rule.kept_size)

    with each_tile(k, rule, sequences) as (entry, index):
        tile, state = rule.tile(k, index), units.window(s.state_table[s.batch_slot[entry]], index)
        root, size = k.let(s.root_row[entry]), k.let(s.tree_size[entry])
        fetch_ahead = _fetcher(k, state, s.batch_chain[entry] + size - 1)

        def step(row: Expr, old: Array, new: Array) -> None:
            fetch_ahead()
            result[row, tile.column] = rule.advance(k, tile, rule.record(records, row), weights, old, new, inputs(row))

        with k.when(s.batch_start[entry] < 1):
            clear(k, state)
        with k.loop(root + 1 - s.batch_chain[entry], root + 1) as row:
            step(row, state, state)
        with k.when(size > 1):
            stack = tile_stack(k, rule, PAGE)
            copy(k, _flat(state, rule), _flat(stack, rule), rule.depth * rule.lanes)
            with walk(k, _from_root(visits, root), size, stack) as (node, old, new):
                step(root + node, old, new)
    return k.finish()


def replay(capacity: Capacity, rule: Rule) -> Kernel:
    """Moves each unit from the root to the end of the accepted path."""
    k = Builder(f"replay_{rule.name}_{rule.columns}x{rule.depth}")
    s, sequences = State(k, capacity), k.scalar("sequences")
    weights, (_, lines), (units, journal) = (
        declare_weights(k, rule),
        declare_plan(k, capacity),
        declare_memory(k, s, rule),
    )
    accepted = k.register(0)
    with k.loop(sequences) as entry:
        accepted.value = select(s.accepted_count[entry] > 1, 1, accepted.value)
    with k.when(accepted.value > 0), each_tile(k, rule, sequences) as (entry, index):
        tile, state = rule.tile(k, index), units.window(s.state_table[s.batch_slot[entry]], index)
        with k.loop(1, s.accepted_count[entry]) as depth:
            record = rule.record(journal, lines[s.accepted_rows[entry, depth]])
            rule.advance(k, tile, record, weights, state, state, None)
    return k.finish()


def _fetcher(k: Builder, tile: Array, steps: Expr) -> Callable[[], None]:
    """Each call prefetches a share of the next tile, so that reading memory overlaps the `steps` on this one."""
    depth = tile.shape[0]
    # A single step reads one even stream, which the hardware follows better alone.
    share = k.let(select(steps > 1, tirx.min(tirx.truncdiv(depth - 1, steps) + 1, _MOST_PREFETCHES), 0))
    level = k.register(depth)

    def fetch() -> None:
        with k.loop(level.value, tirx.min(level.value + share, 2 * depth)) as ahead:
            prefetch(k, tile, ahead, 0, level=1)
        level.value = level.value + share

    return fetch


def declare_plan(k: Builder, capacity: Capacity, output: bool = False) -> tuple[Array, Array]:
    visits = k.tensor("visits", "int32", (capacity.rows, len(Visit)), output)
    return visits, k.tensor("lines", "int32", (capacity.rows,), output)


def declare_memory(k: Builder, s: State, rule: Rule) -> tuple[Array, Array]:
    units = k.tensor("units", "float32", (1, *unit_shape(rule)))  # the host chooses their number
    return units, k.tensor("journal", "float32", (s.capacity.most_outputs, rule.kept_size))


def _from_root(visits: Array, root: Expr) -> Array:
    return visits.window(root, shape=(PAGE, len(Visit)))


def _flat(tiles: Array, rule: Rule) -> Array:
    return tiles.window(0, shape=(rule.depth * rule.lanes,))
