"""The paged K/V cache: its layout, rotary embedding on the way in, and the moves that commit a draft.

A pool is [page][layer][head][keys, values]. Within a page keys are [element][cell] and values [cell][element], so both
of attention's products run along memory and neither needs a sum across lanes.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from gorgon.tir_kernels.builder import Array, Builder, Expr, Kernel, cast
from gorgon.tir_kernels.packing import each_row
from gorgon.tir_kernels.state import PAGE, Capacity, Place, State
from gorgon.tir_kernels.vector import ceil_div, copy, fma, like, vectors

_FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int  # of queries
    kv_heads: int
    head_size: int
    dtype: str

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def page_shape(self) -> tuple[int, ...]:
        return self.layers, self.kv_heads, 2, PAGE * self.head_size


class Pages:
    """One head's keys and values in one layer of one sequence."""

    def __init__(self, pool: Array, s: State, shape: CacheShape, slot: Expr, layer: Expr, head: Expr) -> None:
        self._pool, self._table = pool, s.page_table.window(slot)
        self._where, self._size = (layer, head), shape.head_size

    def keys(self, page: Expr) -> Array:
        return self._pool.window(self._table[page], *self._where, 0, shape=(self._size, PAGE))

    def values(self, page: Expr) -> Array:
        return self._pool.window(self._table[page], *self._where, 1, shape=(PAGE, self._size))


def page_pool(k: Builder, shape: CacheShape) -> Array:
    return k.tensor("pool", shape.dtype, (1, *shape.page_shape))  # the host chooses the number of pages


def rotation(capacity: Capacity, head_size: int, magnitude: float) -> Kernel:
    """The cosines and sines of each row's position, once for all layers."""
    k = Builder(f"rotation_{head_size}")
    s, rows, half = State(k, capacity), k.scalar("rows"), head_size // 2
    frequencies = k.tensor("frequencies", "float32", (half,))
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


def rotate_and_store(capacity: Capacity, shape: CacheShape) -> Kernel:
    """Writes rotated keys and plain values to each row's cell; yields the queries, rotated and scaled."""
    k = Builder(f"rotate_and_store_{shape.heads}x{shape.head_size}")
    s, rows, layer, size = State(k, capacity), k.scalar("rows"), k.scalar("layer"), shape.head_size
    projected = k.tensor("projected", "float32", (rows, shape.heads + 2 * shape.kv_heads, size))
    turn = k.tensor("turn", "float32", (rows, 2, size // 2))
    pool = page_pool(k, shape)
    queries = k.tensor("queries", "float32", (rows, shape.heads, size), output=True)

    def rotate(row: Expr, head: Expr, target: Array, scale: float) -> None:
        for start, lanes in vectors(k, size // 2):
            cos, sin = (k.let(turn.load((row, odd, start), lanes)) for odd in (0, 1))
            low, high = (k.let(projected.load((row, head, start + half), lanes)) for half in (0, size // 2))
            target[start] = _narrow(fma(low, cos, high * sin * -1.0) * scale, target.dtype)
            target[start + size // 2] = _narrow(fma(high, cos, low * sin) * scale, target.dtype)

    with k.parallel(ceil_div(rows, PAGE) * shape.kv_heads) as task:
        head, first = k.let(task % shape.kv_heads), k.let(task // shape.kv_heads * PAGE)
        key = k.scratch(shape.dtype, size)
        with k.loop(first, tirx.min(rows, first + PAGE)) as row:
            with k.loop(head * shape.group, (head + 1) * shape.group) as query:
                rotate(row, query, queries.window(row, query), size**-0.5)
            cell = k.let(s.row_place[row, Place.CELL])
            with k.when(cell >= 0):
                pages = Pages(pool, s, shape, s.row_place[row, Place.SLOT], layer, head)
                keys, values = pages.keys(cell // PAGE), pages.values(cell // PAGE)
                rotate(row, shape.heads + head, key, 1.0)
                with k.loop(size) as element:
                    keys[element, cell % PAGE] = key[element]
                for start, lanes in vectors(k, size):
                    value = projected.load((row, shape.heads + shape.kv_heads + head, start), lanes)
                    values[cell % PAGE, start] = _narrow(value, shape.dtype)
    return k.finish()


def _narrow(value: Expr, dtype: str) -> Expr:
    if dtype == "float16":
        value = tirx.min(tirx.max(value, like(-_FLOAT16_MAX, value)), like(_FLOAT16_MAX, value))
    return cast(value, dtype)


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
