"""Vectors: making them, covering an array with them, and folding their lanes."""

from collections.abc import Iterator

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder, Combine
from gorgon.tir_kernels.dsl.expressions import Expr, Index, Number, constant, element_type, lanes_of, vector_type

# A CPU's logical vector. LLVM splits it for narrower hardware, so a reduction keeps one order on every CPU.
LANES = 16


def splat(value: Number, lanes: int = LANES, dtype: str = "float32") -> Expr:
    return constant(value, vector_type(dtype, lanes))


def iota(start: Index, lanes: int = LANES) -> Expr:
    """Returns the int32 vector start, start + 1, and so on."""
    first = constant(start, "int32")
    return tirx.Ramp(first, tirx.const(1, "int32"), lanes) if lanes > 1 else first


def take_lanes(vector: Expr, lanes: range) -> Expr:
    return tirx.Shuffle([vector], [tirx.const(lane, "int32") for lane in lanes])


def vectors(k: Builder, size: int, lanes: int = LANES) -> Iterator[tuple[Index, int]]:
    """Covers `size` elements, and yields a start and a number of lanes for each piece of code that it takes.

    For one thread these are a loop over whole vectors, and then the rest. Several threads take an element each.
    """
    if k.thread_count > 1:
        with k.thread_loop(size) as index:
            yield index, 1
        return
    whole = size - size % lanes
    if whole:
        with k.loop(0, whole, lanes) as start:
            yield start, lanes
    if whole < size:
        yield whole, size - whole


def padded(k: Builder, value: Expr, fill: Number, lanes: int | None = None) -> Expr:
    """Widens a short vector with `fill`, by default to the builder's own width."""
    lanes = lanes or k.lanes
    if lanes_of(value) == lanes:
        return value
    dtype = element_type(value)
    staging = k.scratch(dtype, lanes)
    staging[0] = splat(fill, lanes, dtype)
    staging[0] = value
    return k.let(staging.load(0, lanes))


def copy(k: Builder, source: Array, target: Array, size: int) -> None:
    for start, lanes in vectors(k, size):
        target[start] = source.load(start, lanes)


def reduce_lanes(k: Builder, vector: Expr, combine: Combine) -> Expr:
    """Folds a power-of-two number of lanes by halves, and then across the task's threads."""
    folded = k.let(vector)
    while (half := lanes_of(folded) // 2) >= 1:
        low = take_lanes(folded, range(half))
        high = take_lanes(folded, range(half, 2 * half))
        folded = k.let(combine(low, high))
    return k.all_reduce(folded, combine)


def sum_lanes(k: Builder, vector: Expr) -> Expr:
    return reduce_lanes(k, vector, lambda a, b: a + b)


def max_lanes(k: Builder, vector: Expr) -> Expr:
    return reduce_lanes(k, vector, tirx.max)
