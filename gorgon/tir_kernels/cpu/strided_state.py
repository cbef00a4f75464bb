"""The state update behind `gorgon.ops`, over a caller's own state, which may have any strides and 16-bit elements.

A tile is gathered once as float32, meets all of a sequence's tokens, and is rounded only as it is stored.
"""

from dataclasses import dataclass

from tvm import tirx

from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.recurrence_rules import TokenArrays, advance
from gorgon.tir_kernels.cpu.state_tiles import Tile, clear, each_tile, tile_stack, walk
from gorgon.tir_kernels.dsl.arrays import Array, widen
from gorgon.tir_kernels.dsl.builder import Kernel
from gorgon.tir_kernels.dsl.expressions import Expr, Index, bits, cast, equal, select
from gorgon.tir_kernels.dsl.maths import INFINITY_BITS, magnitude_bits
from gorgon.tir_kernels.ops.base import UNITS
from gorgon.tir_kernels.ops.recurrent import Visit
from gorgon.tir_kernels.ops.rules import Rule
from gorgon.tir_kernels.portable.records import Arrays, record_at, write_record
from gorgon.tir_kernels.portable.walks import WORK_ARRAYS, plan_walk

MAX_TREE_TOKENS = 255  # a chain may have any number

_QUIET_NAN_BITS = 0x7FC00000
_JUST_UNDER_HALF = 0x7FFF  # of a bfloat16's last place


@dataclass(frozen=True)
class Layout:
    """Describes one state in the caller's memory. Strides count elements."""

    dtype: str
    head_stride: int
    column_stride: int
    d_state_stride: int


def update(rule: Rule, layout: Layout, trail_layout: Layout | None) -> Kernel:
    """`sources`, `targets` and `trail_targets` say where states start in memory; a negative start means none.

    The trail receives the state after each token. In `parents`, node 0 is the source state and token t is node t + 1.
    """
    k = CpuBuilder(f"{rule.name}_update")
    sequences = k.scalar("sequences")
    tokens = k.scalar("tokens")
    nodes = k.scalar("nodes")
    rows = k.scalar("rows")
    tensors = {name: k.tensor(name, "float32", ("rows", size)) for name, size in rule.inputs.items()}
    weights = {name: k.tensor(name, "float32", (size,)) for name, size in rule.weights.items()}
    parents = k.tensor("parents", "int32", ("sequences", "nodes"))
    states = _StridedStates(k, "states", rule, layout)
    sources = k.tensor("sources", "int64", ("sequences",))
    targets = k.tensor("targets", "int64", ("sequences",))
    if trail_layout:
        trail = _StridedStates(k, "trail", rule, trail_layout)
        trail_targets = k.tensor("trail_targets", "int64", ("rows",))
    result = k.tensor("result", "float32", ("rows", rule.columns), output=True)
    records = k.tensor("records", "float32", ("rows", rule.record_size), output=True)
    visits = k.tensor("visits", "int32", ("sequences", "nodes", len(Visit)), output=True)
    work = k.tensor("work", "int32", (WORK_ARRAYS, "nodes"), output=True)

    def inputs(row: Expr) -> Arrays:
        return {name: tensor.view(row) for name, tensor in tensors.items()}

    with k.loop(sequences) as sequence:
        plan_walk(k, parents.view(sequence), 0, nodes, visits.view(sequence), work)
    with k.each_row(rows) as row:
        write_record(k, rule, inputs(row), weights, record_at(rule, records, row))
    with each_tile(k, rule, sequences) as (sequence, tile):
        stack = tile_stack(k, rule, MAX_TREE_TOKENS + 1)
        with k.when(sources[sequence] >= 0):
            states.gather(sources[sequence], tile, stack.view(0))
        with k.otherwise():
            clear(k, stack.view(0))
        with walk(k, visits.view(sequence), nodes, stack) as (node, old, new):
            row = k.let(sequence * tokens + node - 1)
            token = TokenArrays(record_at(rule, records, row), inputs(row), result.view(row))
            advance(k, rule, weights, token, tile, old, new)
            if trail_layout:
                with k.when(trail_targets[row] >= 0):
                    trail.scatter(trail_targets[row], tile, new)
            with k.when(equal(node, tokens), targets[sequence] >= 0):
                states.scatter(targets[sequence], tile, new)
    return k.finish()


class _StridedStates:
    """Moves tiles by vectors along whichever axis is contiguous. Along d_state, that takes transposing squares."""

    def __init__(self, k: CpuBuilder, name: str, rule: Rule, layout: Layout) -> None:
        self._k = k
        self._rule = rule
        self._layout = layout
        self._memory = k.tensor(name, "uint16" if layout.dtype == "bfloat16" else layout.dtype, (UNITS,))

    def gather(self, start: Expr, tile: Tile, values: Array) -> None:
        """Reads one tile of the state at `start` into `values` [d_state, lanes]."""
        k = self._k
        lanes = values.extent(1)
        corner = self._corner(start, tile)
        in_squares, run = self._plan(lanes)
        if in_squares:
            with k.loop(0, in_squares, lanes) as first:
                square = [self._load(self._index(corner, first, lane), lanes) for lane in range(lanes)]
                for offset, vector in enumerate(_transposed(k, square)):
                    values[first + offset, 0] = vector
        with k.loop(in_squares, self._rule.d_state) as index, k.loop(0, lanes, run) as lane:
            values[index, lane] = self._load(self._index(corner, index, lane), run)

    def scatter(self, start: Expr, tile: Tile, values: Array) -> None:
        """Writes `values` [d_state, lanes] to one tile of the state at `start`."""
        k = self._k
        lanes = values.extent(1)
        corner = self._corner(start, tile)
        in_squares, run = self._plan(lanes)
        if in_squares:
            with k.loop(0, in_squares, lanes) as first:
                square = [values.load((first + index, 0), lanes) for index in range(lanes)]
                for column, vector in enumerate(_transposed(k, square)):
                    self._store(self._index(corner, first, column), vector)
        with k.loop(in_squares, self._rule.d_state) as index, k.loop(0, lanes, run) as lane:
            self._store(self._index(corner, index, lane), values.load((index, lane), run))

    def _plan(self, lanes: int) -> tuple[int, int]:
        """Returns how much of d_state moves in squares, and how many lanes of the rest move at once."""
        if self._layout.column_stride == 1:
            return 0, lanes
        d_state = self._rule.d_state
        return (d_state - d_state % lanes if self._layout.d_state_stride == 1 else 0), 1

    def _corner(self, start: Expr, tile: Tile) -> Expr:
        column = tile.column - tile.head * self._rule.width
        layout = self._layout
        return self._k.let(start + widen(tile.head) * layout.head_stride + widen(column) * layout.column_stride)

    def _index(self, corner: Expr, index: Index, lane: Index) -> Expr:
        state_offset = cast(index, "int64") * self._layout.d_state_stride
        return corner + state_offset + cast(lane, "int64") * self._layout.column_stride

    def _load(self, index: Expr, lanes: int) -> Expr:
        value = self._memory.load(index, lanes)
        if self._layout.dtype == "bfloat16":
            return bits(cast(value, "int32") << 16, "float32")
        return cast(value, "float32")

    def _store(self, index: Expr, value: Expr) -> None:
        if self._layout.dtype == "bfloat16":
            value = self._k.let(value)
            word = self._k.let(select(magnitude_bits(value) > INFINITY_BITS, _QUIET_NAN_BITS, bits(value, "int32")))
            value = (word + _JUST_UNDER_HALF + ((word >> 16) & 1)) >> 16  # to nearest, ties to even
        self._memory[index] = cast(value, self._memory.dtype)


def _transposed(k: CpuBuilder, square: list[Expr]) -> list[Expr]:
    """Interleaving the first half of the rows with the second, log2(size) times, transposes them."""
    size = len(square)
    half = size // 2

    def zipped(upper: Expr, lower: Expr, first: int) -> Expr:
        order = [tirx.const(first + lane // 2 + lane % 2 * size, "int32") for lane in range(size)]
        return k.let(tirx.Shuffle([upper, lower], order))

    square = [k.let(vector) for vector in square]
    for _ in range(size.bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [zipped(upper, lower, first) for upper, lower in pairs for first in (0, half)]
    return square
