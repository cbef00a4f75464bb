"""Recurrences over a caller's own state, which may have any strides and 16-bit elements.

A tile is gathered once as float32, meets all of a sequence's tokens, and is rounded only as it is stored.
"""

from dataclasses import dataclass

from tvm import tirx

from gorgon.tir_kernels.cpu.packing import each_row
from gorgon.tir_kernels.cpu.recurrence import (
    Arrays,
    Rule,
    Tile,
    Visit,
    clear,
    declare_weights,
    each_tile,
    plan_walk,
    tile_stack,
    walk,
)
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel, cast
from gorgon.tir_kernels.dsl.vector import bits, equal, select

MAX_TREE_TOKENS = 255  # a chain may have any number


@dataclass(frozen=True)
class Layout:
    """Of one state. Strides count elements."""

    dtype: str
    head_stride: int
    column_stride: int
    depth_stride: int


def update(rule: Rule, layout: Layout, trail_layout: Layout | None) -> Kernel:
    """`sources`, `targets` and `trail_targets` say where states start in memory; a negative start means none.

    The trail receives the state after each token. In `parents`, node 0 is the source state and token t is node t + 1.
    """
    k = Builder(f"{rule.name}_update")
    sequences, tokens, nodes, rows = (k.scalar(name) for name in ("sequences", "tokens", "nodes", "rows"))
    holders = {name: k.tensor(name, "float32", (rows, size)) for name, size in rule.inputs.items()}
    weights, parents = declare_weights(k, rule), k.tensor("parents", "int32", (sequences, nodes))
    states = _States(k, "states", rule, layout)
    sources, targets = (k.tensor(name, "int64", (sequences,)) for name in ("sources", "targets"))
    if trail_layout:
        trail, trail_targets = _States(k, "trail", rule, trail_layout), k.tensor("trail_targets", "int64", (rows,))
    result = k.tensor("result", "float32", (rows, rule.columns), output=True)
    records = k.tensor("records", "float32", (rows, rule.record_size), output=True)
    visits = k.tensor("visits", "int32", (sequences, nodes, len(Visit)), output=True)
    work = k.tensor("work", "int32", (5, nodes), output=True)

    def inputs(row: Expr) -> Arrays:
        return {name: holder.window(row) for name, holder in holders.items()}

    with k.loop(sequences) as sequence:
        plan_walk(k, parents.window(sequence), 0, nodes, visits.window(sequence), work)
    with each_row(k, rows) as row:
        rule.prepare(k, inputs(row), weights, rule.record(records, row))
    with each_tile(k, rule, sequences) as (sequence, index):
        tile = rule.tile(k, index)
        stack = tile_stack(k, rule, MAX_TREE_TOKENS + 1)
        with k.when(sources[sequence] >= 0):
            states.move(sources[sequence], tile, stack.window(0), load=True)
        with k.otherwise():
            clear(k, stack.window(0))
        with walk(k, visits.window(sequence), nodes, stack) as (node, old, new):
            row = k.let(sequence * tokens + node - 1)
            result[row, tile.column] = rule.advance(k, tile, rule.record(records, row), weights, old, new, inputs(row))
            if trail_layout:
                with k.when(trail_targets[row] >= 0):
                    trail.move(trail_targets[row], tile, new, load=False)
            with k.when(equal(node, tokens), targets[sequence] >= 0):
                states.move(targets[sequence], tile, new, load=False)
    return k.finish()


class _States:
    def __init__(self, k: Builder, name: str, rule: Rule, layout: Layout) -> None:
        self._k, self._rule, self._layout = k, rule, layout
        self._memory = k.tensor(name, "uint16" if layout.dtype == "bfloat16" else layout.dtype, (1,))

    def move(self, start: Expr, tile: Tile, values: Array, load: bool) -> None:
        """Between one tile of the state at `start` and `values`, by vectors along whichever axis is contiguous."""
        k, layout, (depth, lanes) = self._k, self._layout, values.shape
        head, column = (cast(index, "int64") for index in (tile.head, tile.column - tile.head * self._rule.width))
        corner = k.let(start + head * layout.head_stride + column * layout.column_stride)

        def place(level: Expr, lane: Expr) -> Expr:
            return corner + cast(level, "int64") * layout.depth_stride + cast(lane, "int64") * layout.column_stride

        squares = depth - depth % lanes if layout.depth_stride == 1 and layout.column_stride != 1 else 0
        if squares:
            with k.loop(0, squares, lanes) as first:
                if load:
                    square = [self._load(place(first, lane), lanes) for lane in range(lanes)]
                    for level, vector in enumerate(_transposed(k, square)):
                        values[first + level, 0] = vector
                else:
                    square = [values.load((first + level, 0), lanes) for level in range(lanes)]
                    for lane, vector in enumerate(_transposed(k, square)):
                        self._store(place(first, lane), vector)
        run = lanes if layout.column_stride == 1 else 1
        with k.loop(squares, depth) as level, k.loop(0, lanes, run) as lane:
            if load:
                values[level, lane] = self._load(place(level, lane), run)
            else:
                self._store(place(level, lane), values.load((level, lane), run))

    def _load(self, index: Expr, lanes: int) -> Expr:
        value = self._memory.load(index, lanes)
        if self._layout.dtype == "bfloat16":
            return bits(cast(value, "int32") << 16, "float32")
        return cast(value, "float32")

    def _store(self, index: Expr, value: Expr) -> None:
        if self._layout.dtype == "bfloat16":
            word = self._k.let(bits(value, "int32"))
            is_nan = (word & 0x7FFFFFFF) > 0x7F800000
            number = self._k.let(select(is_nan, 0x7FC00000, word))
            value = (number + 0x7FFF + ((number >> 16) & 1)) >> 16  # to nearest, ties to even
        self._memory[index] = cast(value, self._memory.dtype)


def _transposed(k: Builder, square: list[Expr]) -> list[Expr]:
    """Interleaving the first half of the rows with the second, log2(size) times, transposes them."""
    size, square = len(square), [k.let(vector) for vector in square]
    half = size // 2
    orders = [[tirx.const(first + lane // 2 + lane % 2 * size, "int32") for lane in range(size)] for first in (0, half)]
    for _ in range(size.bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [k.let(tirx.Shuffle(list(pair), order)) for pair in pairs for order in orders]
    return square
