"""How a CPU cuts a recurrent state [heads, d_state, width] into tiles, and walks a tree of tokens over one.

A tile is one vector of columns, along all of d_state. It fits the first-level cache while a step's tokens pass over it,
and since columns never mix, no sum crosses lanes.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, cast
from gorgon.tir_kernels.dsl.vector import LANES, splat
from gorgon.tir_kernels.ops.recurrent import Visit
from gorgon.tir_kernels.ops.rules import Rule

# A task is large enough to be worth handing out, and small enough to leave work for other threads.
_VECTORS_PER_TASK = 512
_MOST_TILES_PER_TASK = 16


class Tile(NamedTuple):
    number: Expr
    head: Expr
    column: Expr  # the first, counted across all heads


def tile_lanes(rule: Rule) -> int:
    return math.gcd(rule.width, LANES)


def tile_count(rule: Rule) -> int:
    return rule.columns // tile_lanes(rule)


@contextmanager
def each_tile(k: CpuBuilder, rule: Rule, sequences: Expr) -> Iterator[tuple[Expr, Tile]]:
    """Spreads every tile of every sequence over the threads."""
    lanes = tile_lanes(rule)
    tiles_per_task = min(max(_VECTORS_PER_TASK // rule.d_state, 1), _MOST_TILES_PER_TASK)
    tasks_per_sequence = ceil_div(tile_count(rule), tiles_per_task)
    with k.parallel(sequences * tasks_per_sequence) as task:
        sequence = k.let(task // tasks_per_sequence)
        first = k.let(task % tasks_per_sequence * tiles_per_task)
        with k.loop(first, tirx.min(first + tiles_per_task, tile_count(rule))) as number:
            head = k.let(number // (rule.width // lanes))
            column = k.let(number * lanes)
            yield sequence, Tile(number, head, column)


def clear(k: CpuBuilder, tile: Array) -> None:
    with k.loop(tile.extent()) as index:
        tile[index, 0] = splat(0.0, tile.extent(1))


def tile_stack(k: CpuBuilder, rule: Rule, nodes: int) -> Array:
    """Returns the stack for a walk over a tree of that many nodes, root included.

    A node climbs only if a sibling's subtree is at least as large, so the height is logarithmic.
    """
    shape = (nodes.bit_length(), rule.d_state, tile_lanes(rule))
    room = k.scratch("float32", math.prod(shape) + LANES)
    # TVM aligns scratch to 16 bytes, where every vector would straddle two cache lines.
    address_in_floats = cast(tirx.reinterpret("uint64", room.address(0)), "int64") >> 2
    return room.view((LANES - address_in_floats) & (LANES - 1), shape=shape)


@contextmanager
def walk(k: CpuBuilder, visits: Array, size: Expr, stack: Array) -> Iterator[tuple[Expr, Array, Array]]:
    """Loops over the nodes below the root, and yields each with its parent's tile and its own."""
    with k.loop(1, size) as turn:
        node = k.let(visits[turn, Visit.NODE])
        old = stack.view(visits[turn, Visit.OLD])
        new = stack.view(visits[turn, Visit.NEW])
        yield node, old, new
