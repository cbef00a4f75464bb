"""Writes to the K/V pages, which hold pairs of float16 elements as [page][layer][head][keys, values][cell][word]."""

import operator

from tvm import tirx

from gorgon.formats.state import PAGE, Place
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder, block_size
from gorgon.tir_kernels.cuda.layout import cell_size
from gorgon.tir_kernels.cuda.scalars import saturated_halves
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.ops.attention import CacheShape, CommitKv, RopeAndStore
from gorgon.tir_kernels.ops.base import UNITS

_WARPS = 4


def page_pool(k: Builder, shape: CacheShape) -> Array:
    return k.tensor("pages", "int32", (UNITS, shape.layers, shape.kv_heads, 2, PAGE, cell_size(shape) // 2))


def rope_and_store(k: GpuBuilder, op: RopeAndStore) -> None:
    """A warp takes one head of one row's queries, keys or values."""
    shape = op.cache
    steps = op
    s, rows, layer, size = k.state, k.scalar("rows"), k.scalar("layer"), shape.head_size
    half, stride = op.pairs, 1 + steps.gated
    heads = shape.heads + 2 * shape.kv_heads
    projected = k.tensor("projected", "float32", ("rows", heads + steps.gated * shape.heads, size))
    turn = k.tensor("cos_sin", "float32", ("rows", 2, half)) if half else None
    norms = [
        k.tensor(name, "float32", (size,)) for name in ("query_norm", "key_norm") if steps.norm_epsilon is not None
    ]
    pool = page_pool(k, shape)
    queries = k.tensor("queries", "float32", ("rows", shape.heads, size), output=True)

    with k.launch(lambda rows: (ceil_div(heads, _WARPS), rows), _WARPS * WARP):
        row, head = k.block[1], k.let(k.block[0] * _WARPS + k.warp)
        with k.when(row < rows, head < heads):
            is_query, is_value = k.let(head < shape.heads), k.let(head >= shape.heads + shape.kv_heads)
            source = projected.view(row, select(is_query, head * stride, head + steps.gated * shape.heads))
            words = [k.let(k.lane + first) for first in range(0, cell_size(shape) // 2, WARP)]
            elements = [k.let(2 * word + odd) for word in words for odd in (0, 1)]
            inside = [k.let(tirx.min(element, size - 1)) for element in elements]
            cell = k.let(s.row_place[row, Place.CELL])
            page = k.let(getattr(s, shape.table)[s.row_place[row, Place.SLOT], tirx.max(cell, 0) // PAGE])
            plain = [k.let(select(e < size, source[at], 0.0)) for e, at in zip(elements, inside, strict=True)]
            if norms:
                squares = k.across_lanes(sum(value * value for value in plain), operator.add)
                factor = k.let(1.0 / tirx.sqrt(squares / float(size) + (steps.norm_epsilon or 0.0)))

            def normed(at: Expr) -> Expr:
                return source[at] * factor * select(is_query, norms[0][at], norms[1][at]) if norms else source[at]

            values = []
            for element, at, original in zip(elements, inside, plain, strict=True):
                value = k.let(select(element < size, normed(at), 0.0))
                if turn:
                    low = k.let(at < half)
                    index = k.let(select(low, at, tirx.min(at - half, half - 1)))
                    partner = normed(k.let(select(low, index + half, index))) * select(low, -1.0, 1.0)
                    value = select(
                        element < 2 * half, value * turn[row, 0, index] + partner * turn[row, 1, index], value
                    )
                values.append(k.let(select(is_value, original, value)))

            with k.when(is_query):
                for element, value in zip(elements, values, strict=True):
                    with k.when(element < size):
                        queries[row, head, element] = value * op.scale
            with k.otherwise(), k.when(cell >= 0):
                side = k.let(select(is_value, 1, 0))
                target = pool.view(page, layer, head - shape.heads - side * shape.kv_heads, side, cell % PAGE)
                for index, word in enumerate(words):
                    with k.when(word < target.shape[0]):
                        target[word] = saturated_halves(k, *values[2 * index : 2 * index + 2])


def commit_kv(k: GpuBuilder, op: CommitKv) -> None:
    """A thread moves the same word of every accepted cell, so the moves need no barrier between them."""
    shape = op.cache
    s, sequences, pool, words = k.state, k.scalar("sequences"), page_pool(k, shape), cell_size(shape) // 2
    with k.launch(lambda sequences: (shape.kv_heads, shape.layers, sequences), block_size(2 * words)):
        head, layer, entry = k.block
        with k.when(entry < sequences), k.loop(1, s.accepted_count[entry]) as depth:
            place, table = s.row_place.view(s.accepted_rows[entry, depth]), getattr(s, shape.table)
            cell, position = k.let(place[Place.CELL]), k.let(place[Place.POSITION])
            with k.when(cell > position), k.thread_loop(2 * words) as index:
                source, target = (
                    pool.view(table[place[Place.SLOT], at // PAGE], layer, head, index // words, at % PAGE)
                    for at in (cell, position)
                )
                target[index % words] = source[index % words]
