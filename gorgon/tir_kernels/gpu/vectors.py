"""A thread computes with scalars, but loads and stores vectors of up to 16 bytes. These go between the two."""

from collections.abc import Sequence

from tvm import tirx

from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, Index, constant, lanes_of, vector_type
from gorgon.tir_kernels.dsl.vector import take_lanes

VECTOR = 4  # words in the widest load or store


def unpack_vector(k: Builder, vector: Expr) -> list[Expr]:
    """Evaluates a vector once, and returns its elements."""
    vector = k.let(vector)
    if lanes_of(vector) == 1:
        return [vector]
    return [take_lanes(vector, range(index, index + 1)) for index in range(lanes_of(vector))]


def pack_vector(values: Sequence[Expr]) -> Expr:
    if len(values) == 1:
        return values[0]
    return tirx.Shuffle(list(values), [tirx.const(index, "int32") for index in range(len(values))])


def load_vector(k: Builder, row: Array, start: Index, fill: float = 0.0) -> list[Expr]:
    """Loads four values from a multiple of four on, with `fill` past the row's end.

    A row whose length is a multiple of four must be aligned. Any other is read a word at a time.
    """
    size = row.extent()
    start = k.let(start)
    if size % VECTOR:
        filler = constant(fill, row.dtype)
        indices = [start + offset for offset in range(VECTOR)]
        return [k.let(tirx.if_then_else(index < size, row[index], filler)) for index in indices]
    vector = k.register(fill, vector_type(row.dtype, VECTOR))
    with k.when(start < size):
        vector.value = row.load(start, VECTOR)
    return unpack_vector(k, vector.value)


def store_vector(k: Builder, row: Array, start: Index, values: Sequence[Expr]) -> None:
    """Stores four values as `load_vector` would load them, and drops those past the row's end."""
    size = row.extent()
    start = k.let(start)
    words = 1 if size % VECTOR else VECTOR
    for offset in range(0, VECTOR, words):
        with k.when(start + offset < size):
            row[start + offset] = pack_vector(values[offset : offset + words])
