"""The paged K/V cache: its layout, rotary embedding on the way in, and the moves that commit a draft.

A pool is [page][layer][head][keys, values]. Within a page keys are [element][cell] and values [cell][element], so both
of attention's products run along memory and neither needs a sum across lanes.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.state import PAGE, Capacity, Place
from gorgon.tir_kernels.cpu.packing import each_row
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel, Make, cast
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import ceil_div, copy, fma, like, padded, select, sigmoid, splat, sum_lanes, vectors

_FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int  # of queries
    kv_heads: int
    head_size: int
    dtype: str
    window: int = 0  # how many positions a row sees, its own included; 0 for all
    table: str = "page_table"  # the state tensor that lists a sequence's pages

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def page_shape(self) -> tuple[int, ...]:
        return self.layers, self.kv_heads, 2, PAGE * self.head_size


@dataclass(frozen=True)
class HeadSteps:
    """What happens to the heads of queries and keys between their projection and attention."""

    rotated: int | None = None  # elements from the start of each head; all by default
    scale: float | None = None  # of the scores; by default one over the root of the head size
    norm_epsilon: float | None = None  # of an RMSNorm over each head
    gated: bool = False  # whether each query is followed by the gate for its result


PLAIN_HEADS = HeadSteps()


class Pages:
    """One head's keys and values in one layer of one sequence."""

    def __init__(self, pool: Array, s: State, shape: CacheShape, slot: Expr, layer: Expr, head: Expr) -> None:
        self._pool, self._table = pool, getattr(s, shape.table).window(slot)
        self._where, self._size = (layer, head), shape.head_size

    def keys(self, page: Expr) -> Array:
        return self._pool.window(self._table[page], *self._where, 0, shape=(self._size, PAGE))

    def values(self, page: Expr) -> Array:
        return self._pool.window(self._table[page], *self._where, 1, shape=(PAGE, self._size))


def page_pool(k: Builder, shape: CacheShape) -> Array:
    return k.tensor("pool", shape.dtype, (1, *shape.page_shape))  # the host chooses the number of pages


def rotation(
    capacity: Capacity, rotated: int, magnitude: float, long_after: int = 0, builder: Make = Builder
) -> Kernel:
    """The cosines and sines of each row's position, once for all layers.

    With `long_after`, a second set of frequencies follows the first and serves contexts larger than that.
    """
    k = builder(f"rotation_{rotated}")
    s, rows, half = State(k, capacity), k.scalar("rows"), rotated // 2
    frequencies = k.tensor("frequencies", "float32", (2 * half if long_after else half,))
    if long_after:
        frequencies = frequencies.window(select(s.context_size[0] > long_after, half, 0), shape=(half,))
    result = k.tensor("result", "float32", (rows, 2, half), output=True)
    with each_row(k, rows) as row:
        position = k.let(cast(s.row_place[row, Place.POSITION], "float32"))
        for start, lanes in vectors(k, half):
            # The angle is rounded to float32 as in training, then reduced without further loss.
            angle = k.let(cast(frequencies.load(start, lanes) * position, "float64"))
            turns = cast(cast(fma(angle, 1 / math.tau, like(0.5, angle)), "int32"), "float64")
            angle = k.let(fma(turns, -math.tau, angle))
            square = k.let(angle * angle)
            for odd in (0, 1):
                series = like(0.0, angle)
                for term in reversed(range(11)):
                    coefficient = (-1) ** term * magnitude / math.factorial(2 * term + odd)
                    series = fma(series, square, like(coefficient, angle))
                result[row, odd, start] = cast(series * angle if odd else series, "float32")
    return k.finish()


def rotate_and_store(capacity: Capacity, shape: CacheShape, steps: HeadSteps = PLAIN_HEADS) -> Kernel:
    """Writes rotated keys and plain values to each row's cell; yields the queries, rotated and scaled."""
    k = Builder(f"rotate_and_store_{shape.heads}x{shape.head_size}")
    s, rows, layer, size = State(k, capacity), k.scalar("rows"), k.scalar("layer"), shape.head_size
    half, stride = (size if steps.rotated is None else steps.rotated) // 2, 1 + steps.gated
    first_key = stride * shape.heads
    projected = k.tensor("projected", "float32", (rows, first_key + 2 * shape.kv_heads, size))
    turn = k.tensor("turn", "float32", (rows, 2, half)) if half else None
    query_norm, key_norm = (
        None if steps.norm_epsilon is None else k.tensor(name, "float32", (size,))
        for name in ("query_norm", "key_norm")
    )
    pool = page_pool(k, shape)
    queries = k.tensor("queries", "float32", (rows, shape.heads, size), output=True)

    def rotate(row: Expr, head: Expr, norm: Array | None, target: Array, scale: float) -> None:
        source = projected.window(row, head)
        if norm:
            source = _normed(k, source, norm, steps.norm_epsilon or 0.0)
        if turn:
            for start, lanes in vectors(k, half):
                cos, sin = (k.let(turn.load((row, odd, start), lanes)) for odd in (0, 1))
                low, high = (k.let(source.load(start + offset, lanes)) for offset in (0, half))
                target[start] = _narrow(fma(low, cos, high * sin * -1.0) * scale, target.dtype)
                target[start + half] = _narrow(fma(high, cos, low * sin) * scale, target.dtype)
        for start, lanes in vectors(k, size - 2 * half):
            target[2 * half + start] = _narrow(source.load(2 * half + start, lanes) * scale, target.dtype)

    with k.parallel(ceil_div(rows, PAGE) * shape.kv_heads) as task:
        head, first = k.let(task % shape.kv_heads), k.let(task // shape.kv_heads * PAGE)
        key = k.scratch(shape.dtype, size)
        with k.loop(first, tirx.min(rows, first + PAGE)) as row:
            with k.loop(head * shape.group, (head + 1) * shape.group) as query:
                scale = size**-0.5 if steps.scale is None else float(steps.scale)
                rotate(row, query * stride, query_norm, queries.window(row, query), scale)
            cell = k.let(s.row_place[row, Place.CELL])
            with k.when(cell >= 0):
                pages = Pages(pool, s, shape, s.row_place[row, Place.SLOT], layer, head)
                keys, values = pages.keys(cell // PAGE), pages.values(cell // PAGE)
                rotate(row, first_key + head, key_norm, key, 1.0)
                with k.loop(size) as element:
                    keys[element, cell % PAGE] = key[element]
                for start, lanes in vectors(k, size):
                    value = projected.load((row, first_key + shape.kv_heads + head, start), lanes)
                    values[cell % PAGE, start] = _narrow(value, shape.dtype)
    return k.finish()


def gate_heads(shape: CacheShape, builder: Make = Builder) -> Kernel:
    """Scales attention's result by the sigmoid of the gates that follow the queries in `projected`."""
    k = builder(f"gate_heads_{shape.heads}x{shape.head_size}")
    rows, size = k.scalar("rows"), shape.head_size
    x = k.tensor("x", "float32", (rows, shape.heads * size))
    projected = k.tensor("projected", "float32", (rows, shape.heads + shape.kv_heads, 2, size))
    result = k.tensor("result", "float32", (rows, shape.heads * size), output=True)
    with each_row(k, rows) as row, k.loop(shape.heads) as head:
        for start, lanes in vectors(k, size):
            gate = sigmoid(k, projected.load((row, head, 1, start), lanes))
            result[row, head * size + start] = x.load((row, head * size + start), lanes) * gate
    return k.finish()


def _normed(k: Builder, head: Array, weight: Array, epsilon: float) -> Array:
    [size] = head.shape
    squares, result = k.register(splat(0.0)), k.scratch("float32", size)
    for start, lanes in vectors(k, size):
        value = k.let(padded(k, head.load(start, lanes), 0.0))
        squares.value = fma(value, value, squares.value)
    factor = k.let(1.0 / tirx.sqrt(sum_lanes(k, squares.value) / float(size) + epsilon))
    for start, lanes in vectors(k, size):
        result[start] = head.load(start, lanes) * factor * weight.load(start, lanes)
    return result


def within_float16(value: Expr) -> Expr:
    return tirx.min(tirx.max(value, like(-_FLOAT16_MAX, value)), like(_FLOAT16_MAX, value))


def _narrow(value: Expr, dtype: str) -> Expr:
    return cast(within_float16(value) if dtype == "float16" else value, dtype)


def keep_accepted(capacity: Capacity, shape: CacheShape) -> Kernel:
    """Moves the K/V of accepted nodes from their cells to their positions. A cell is never before its position."""
    k = Builder("keep_accepted")
    s, sequences = State(k, capacity), k.scalar("sequences")
    pool = page_pool(k, shape)
    with k.parallel(shape.layers) as layer, k.loop(sequences) as entry, k.loop(shape.kv_heads) as head:
        pages = Pages(pool, s, shape, s.batch_slot[entry], layer, head)
        with k.loop(1, s.accepted_count[entry]) as depth:
            place = s.row_place.window(s.accepted_rows[entry, depth])
            cell, position = k.let(place[Place.CELL]), k.let(place[Place.POSITION])
            with k.when(cell > position):
                source, target = pages.keys(cell // PAGE), pages.keys(position // PAGE)
                with k.loop(shape.head_size) as element:
                    target[element, position % PAGE] = source[element, cell % PAGE]
                source, target = pages.values(cell // PAGE), pages.values(position // PAGE)
                copy(k, source.window(cell % PAGE), target.window(position % PAGE), shape.head_size)
    return k.finish()
