"""What every recurrence shares: tiles of state, a token's record, and the walk over a tree of tokens.

A state is [heads, depth, width], and its columns never mix. A tile is all the depth of one vector of columns, so it
fits the first-level cache while tokens pass over it, and no sum crosses lanes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, NamedTuple, TypeAlias

from tvm import tirx

from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, cast
from gorgon.tir_kernels.dsl.vector import LANES, ceil_div, equal, round_up, select, splat

Arrays: TypeAlias = Mapping[str, Array]

MAX_STATE_DEPTH = 512  # so that a stack of tiles fits any thread's stack
_VECTORS_PER_TASK = 512
_MOST_TILES_PER_TASK = 16


class Tile(NamedTuple):
    head: Expr
    column: Expr  # the first, counted across all heads


@dataclass(frozen=True)
class Rule(ABC):
    """One recurrence. Inputs, weights and the fields of a record are flat float32 vectors, given by name and size."""

    name: ClassVar[str]
    heads: int
    width: int
    depth: int

    @property
    def columns(self) -> int:
        return self.heads * self.width

    @property
    def lanes(self) -> int:
        return math.gcd(self.width, LANES)

    @property
    def tiles(self) -> int:
        return self.columns // self.lanes

    @property
    @abstractmethod
    def inputs(self) -> dict[str, int]:
        """Of each token."""

    @property
    @abstractmethod
    def weights(self) -> dict[str, int]: ...

    @property
    @abstractmethod
    def kept(self) -> dict[str, int]:
        """The fields of a record that advance the state, and so all that a replay needs."""

    @property
    def passing(self) -> dict[str, int]:
        """The fields that serve only the output."""
        return {}

    @abstractmethod
    def prepare(self, k: Builder, inputs: Arrays, weights: Arrays, record: Arrays) -> None:
        """Fills a token's record: the work that all tiles would otherwise repeat."""

    @abstractmethod
    def advance(
        self, k: Builder, tile: Tile, record: Arrays, weights: Arrays, old: Array, new: Array, inputs: Arrays | None
    ) -> Expr:
        """Steps a tile [depth, lanes]; `new` may be `old`. Given the token's `inputs`, returns its output too."""

    def tile(self, k: Builder, index: Expr) -> Tile:
        return Tile(k.let(index // (self.width // self.lanes)), k.let(index * self.lanes))

    @property
    def kept_size(self) -> int:
        return sum(map(round_up, self.kept.values()))

    @property
    def record_size(self) -> int:
        return self.kept_size + sum(map(round_up, self.passing.values()))

    def record(self, records: Array, row: Expr) -> Arrays:
        """The kept fields come first, so a record may be cut short after them."""
        fields, start = {}, 0
        for name, size in {**self.kept, **self.passing}.items():
            if start < records.shape[1]:
                fields[name] = records.window(row, start, shape=(size,))
            start += round_up(size)
        return fields


def declare_weights(k: Builder, rule: Rule) -> Arrays:
    return {name: k.tensor(name, "float32", (size,)) for name, size in rule.weights.items()}


@contextmanager
def each_tile(k: Builder, rule: Rule, sequences: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Spreads every (sequence, tile) over the threads."""
    run = min(max(_VECTORS_PER_TASK // rule.depth, 1), _MOST_TILES_PER_TASK)
    runs = ceil_div(rule.tiles, run)
    with k.parallel(sequences * runs) as task:
        sequence, first = k.let(task // runs), k.let(task % runs * run)
        with k.loop(first, tirx.min(first + run, rule.tiles)) as index:
            yield sequence, index


def clear(k: Builder, tile: Array) -> None:
    with k.loop(tile.shape[0]) as level:
        tile[level, 0] = splat(0.0, tile.shape[1])


class Visit(IntEnum):
    """One step of a walk over a tree, whose states lie on a stack of tiles. The root's starts at the bottom."""

    NODE = 0
    OLD = 1  # where on the stack the parent's state is
    NEW = 2  # and where the node's goes


def tile_stack(k: Builder, rule: Rule, nodes: int) -> Array:
    """For a tree of that many nodes, root included. A node climbs only if a sibling's subtree is at least as large."""
    shape = (nodes.bit_length(), rule.depth, rule.lanes)
    room = k.scratch("float32", math.prod(shape) + LANES)
    # TVM aligns scratch to 16 bytes, where every vector would straddle two cache lines.
    misplaced = cast(tirx.reinterpret("uint64", room.address(0)), "int64") >> 2
    return room.window((LANES - misplaced) & (LANES - 1), shape=shape)


def plan_walk(k: Builder, parents: Array, root: Expr, size: Expr, visits: Array, work: Array) -> None:
    """Orders the nodes below the root depth first, as `visits[1:size]`. `work` is [5, size or more].

    Node i's parent is node `parents[i] - root`, an earlier one. The largest child comes last and overwrites its
    parent's state, so a chain stays in one tile and a tree needs a logarithmic number.
    """
    subtree, largest, height, following, end = (work.window(index) for index in range(5))
    with k.loop(size) as node:
        subtree[node], largest[node] = 1, 0
    with k.loop(1, size) as step:
        node = k.let(size - step)
        parent = k.let(parents[node] - root)
        with k.when(tirx.any(largest[parent] < 1, subtree[node] > subtree[largest[parent]])):
            largest[parent] = node
        subtree[parent] = subtree[parent] + subtree[node]
    height[0], following[0], end[0] = 0, 1, size
    with k.loop(1, size) as node:
        parent = k.let(parents[node] - root)
        last = k.let(equal(largest[parent], node))
        turn = k.let(select(last, end[parent] - subtree[node], following[parent]))
        following[parent] = following[parent] + select(last, 0, subtree[node])
        height[node], following[node], end[node] = height[parent] + select(last, 0, 1), turn + 1, turn + subtree[node]
        for field, value in zip(Visit, (node, height[parent], height[node]), strict=True):
            visits[turn, field] = value


@contextmanager
def walk(k: Builder, visits: Array, size: Expr, stack: Array) -> Iterator[tuple[Expr, Array, Array]]:
    """Yields each node below the root, with its parent's tile and its own."""
    with k.loop(1, size) as turn:
        old, new = (stack.window(visits[turn, field]) for field in (Visit.OLD, Visit.NEW))
        yield k.let(visits[turn, Visit.NODE]), old, new
